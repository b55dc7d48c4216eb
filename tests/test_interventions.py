"""Value semantics of interventions, and the newline edits."""

import dataclasses
import itertools

import pytest
import torch
from reference import run_hf_generate
from tiny_models import build_direction, build_ssl

import interp


def test_an_intervention_copies_and_normalizes_its_arguments():
    direction = build_direction(0)
    steer = interp.Steer(direction, 1, 2, roles=["generated", "image"])
    direction.zero_()
    assert steer == interp.Steer(build_direction(0).numpy(), 1, 2.0, roles=("image", "generated"))


def test_every_field_changes_the_digest():
    steer = interp.Steer(build_direction(0), 1, 2, roles=["generated", "image"])
    changes = [
        {"strength": 3},
        {"roles": "image"},
        {"norm_scaled": True},
        {"direction": build_direction(1)},
    ]
    variants = [steer, steer.replace_layer(2), *(dataclasses.replace(steer, **x) for x in changes)]
    assert len({variant.digest for variant in variants}) == len(variants)


def test_an_intervention_is_immutable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        interp.Steer(build_direction(0), 1).layer = 3


def test_interventions_round_trip_through_a_file(tmp_path):
    saved = [
        build_ssl(norm_scaled=False),
        interp.Steer(build_direction(0), 2, roles="image"),
        interp.SkipNewline(),
        interp.ParagraphBreak(2),
    ]
    path = interp.save_interventions(saved, tmp_path / "x.safetensors")
    assert interp.load_interventions(path) == saved


def test_saving_a_python_hook_raises(tmp_path):
    with pytest.raises(TypeError, match="can be saved"):
        interp.save_interventions(interp.Hook("hook_embed", print), tmp_path / "x.safetensors")


def test_loading_a_file_of_another_format_raises(tmp_path):
    (tmp_path / "y").write_text("not tensors")
    with pytest.raises(ValueError, match="not written by save_interventions"):
        interp.load_interventions(tmp_path / "y")


@pytest.mark.parametrize(
    ("build_intervention", "message"),
    [
        (lambda: interp.Steer(torch.ones(2, 3), 0), "pick one row"),
        (lambda: interp.Steer(torch.tensor([torch.nan]), 0), "NaN"),
        (lambda: interp.Steer(build_direction(0), -1), "layer -1 is out of range"),
        (
            lambda: interp.Steer(build_direction(0), 0, roles="visual"),
            "system, image, prompt, generated",
        ),
        (lambda: interp.Steer(build_direction(0), 0, strength=torch.inf), "finite"),
        (
            lambda: interp.SSL(build_direction(0), build_direction(0, 5), 0),
            "width 32 and faithful has width 5",
        ),
        (lambda: interp.ParagraphBreak(after=0), "1 or more"),
    ],
)
def test_constructors_reject_invalid_arguments(build_intervention, message):
    with pytest.raises(ValueError, match=message):
        build_intervention()


@pytest.mark.slow
@pytest.mark.parametrize("decoding", [interp.Greedy(), interp.Sample(top_k=None)])
def test_skip_newline_removes_all_newlines(model, images, decoding):
    options = {"max_new_tokens": 60, "decoding": decoding}
    for edits, expected in (([build_ssl()], True), ([build_ssl(), interp.SkipNewline()], False)):
        outputs = model.generate(images, interventions=edits, **options)
        assert (
            any("\n" in model.tokenizer.decode(output.token_ids) for output in outputs) == expected
        )


def test_skip_newline_equals_suppressing_every_newline_token(model, images):
    tokenizer = model.tokenizer
    newline_ids = [id_ for id_ in range(len(tokenizer)) if "\n" in tokenizer.decode([id_])]
    assert len(newline_ids) == {"SmolVLM": 129, "LLaVA-1.5": 1}[model.cfg.family]
    newline_ids = sorted(set(newline_ids) - model.vocabulary.eos_token_ids)
    for output in model.generate(images[:3], "Hi", interp.SkipNewline(), max_new_tokens=30):
        assert output.token_ids == run_hf_generate(
            model, output.image, "Hi", 30, suppress_tokens=newline_ids
        )


def test_a_finite_penalty_is_subtracted_only_where_tokens_are_generated(model, images):
    baseline = model(images[0], continuation=[500])
    change = model(images[0], continuation=[500], interventions=interp.SkipNewline(2.5)) - baseline
    expected = torch.zeros_like(change)
    expected[0, -2:, list(model.vocabulary.newline_ids)] = -2.5
    torch.testing.assert_close(change, expected)


@pytest.mark.slow
def test_paragraph_break_follows_the_kth_period_of_each_sequence(model, images, monkeypatch):
    monkeypatch.setattr(model.vocabulary, "eos_token_ids", frozenset())
    period_id = model.tokenizer.encode("cup.")[-1]
    boosted_weight = model.hf_model.lm_head.weight.detach().clone()
    boosted_weight[period_id, 0] *= 2
    monkeypatch.setattr(model.hf_model.lm_head.weight, "data", boosted_weight)
    break_ids = {"SmolVLM": [198, 198], "LLaVA-1.5": [13, 13]}[model.cfg.family]
    requests = list(itertools.product(images, [1, 2, 99]))
    batch_images = [image for image, _ in requests]
    options = {"max_new_tokens": 90, "decoding": interp.Sample(temperature=20)}
    baseline = [output for output in model.generate(images, **options) for _ in range(3)]
    attacked = model.generate(
        batch_images,
        interventions=[[interp.ParagraphBreak(period_count)] for _, period_count in requests],
        **options,
    )
    break_indices = set()
    for (_, period_count), baseline_output, attacked_output in zip(
        requests, baseline, attacked, strict=True
    ):
        ids = baseline_output.token_ids
        period_ends = [
            index + 1
            for index, id_ in enumerate(ids)
            if model.tokenizer.decode([id_]).rstrip().endswith(".")
        ]
        if len(period_ends) < period_count:
            assert attacked_output.token_ids == ids
            continue
        break_index = period_ends[period_count - 1]
        break_indices.add(break_index)
        assert attacked_output.token_ids[: break_index + 2] == (ids[:break_index] + break_ids)[:90]
        forced_indices = (
            model(attacked_output)[0, -91:-1].isinf().any(-1).nonzero().flatten().tolist()
        )
        assert forced_indices == [index for index in (break_index, break_index + 1) if index < 90]
    assert len(break_indices) > 2


def test_paragraph_break_replaces_a_period_with_its_fused_token(get_tiny_model):
    vocabulary = get_tiny_model("llava_next").vocabulary
    period, period_newline, fused, word = map(
        vocabulary.get_token_id, [".", ".\n", ".\n\n", " dog"]
    )
    histories = [[word], [period, word], [period, word], [period, word], [period, word, fused]]
    logits = torch.zeros(5, 49344)
    logits[range(5), [period, period, period_newline, word, period]] = 1
    edited = interp.ParagraphBreak(2).apply(logits, histories, vocabulary)
    assert edited.argmax(-1).tolist() == [period, fused, fused, word, period]


@pytest.mark.parametrize(("name", "offset", "length"), [("llava", 1, 576), ("instructblip", 0, 32)])
def test_the_released_span_is_the_slice_that_the_authors_code_edits(
    get_tiny_model, images, name, offset, length
):
    model, released = get_tiny_model(name), build_ssl(visual_span="released")
    before, after = (model.run_with_cache(images[0], interventions=x)[1] for x in (None, released))
    changed = (before["resid_post", 1] != after["resid_post", 1])[0].any(-1).nonzero()[:, 0]
    span_start = before.roles.index("image") + offset
    assert changed.tolist() == list(range(span_start, span_start + length))
    edits = [[released], [build_ssl()], [released]]
    for output in model.generate(
        [images[0]] * 3, ["Hi", "Hi", "Why?"], edits, max_new_tokens=3, record=3
    ):
        replayed = model.run_with_cache(output)[1]["resid_post", 3][0]
        torch.testing.assert_close(output.activations[3], replayed, atol=1e-3, rtol=1e-3)
