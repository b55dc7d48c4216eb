"""A user's edit and decoding classes, and Python hooks that distinguish requests."""

from dataclasses import dataclass

import pytest
import torch
from oracle import (
    LAST_LAYER,
    PROMPT,
    SiteEdit,
    assert_generation_matches,
    assert_replay_matches,
    generate_cases,
    run_oracle,
    select_roles,
)
from reference import get_token_ids

import interp

OPTIONS = {"max_new_tokens": 4, "record": LAST_LAYER}
SOURCE = """
import dataclasses
import interp

@dataclasses.dataclass(frozen=True, kw_only=True)
class Clip(interp.ActivationEdit):
    limit: float = 0.1

    def apply(self, activation):
        return activation.clamp(-self.limit, self.limit)

@dataclasses.dataclass(frozen=True)
class RankSampler(interp.Sampler):
    rank: int = 1

    def sample(self, scores, sequences):
        return scores.topk(self.rank + 1).indices[:, -1]

@dataclasses.dataclass(frozen=True)
class InvertedContrast(interp.ContrastiveDecoding):
    alpha: float = 2.0

    def perturb_pixels(self, pixel_values, generator):
        return -pixel_values

    def compute_scores(self, logits, negative_logits):
        return logits - self.alpha * negative_logits

@dataclasses.dataclass(frozen=True)
class NoRepeat(interp.Decoding):
    def advance(self, step, sequences):
        for logits, sequence in zip(step.logits, sequences):
            ranked_ids = logits.argsort(descending=True).tolist()
            sequence.tokens.append(next(x for x in ranked_ids if x not in sequence.tokens))
            sequence.done = step.stopping.is_finished(sequence.tokens)
        return range(len(sequences))
"""


def define_classes(old="", new=""):
    """Run `SOURCE` as a notebook runs a cell, with `old` replaced by `new`."""
    assert old in SOURCE
    namespace = {"__name__": "__main__"}
    exec(SOURCE.replace(old, new), namespace)
    return namespace


@pytest.fixture
def classes():
    return define_classes()


def build_clip_function(limit):
    return lambda x: x.clamp(-limit, limit)


def test_a_custom_edit_inherits_hook_layer_tokens_and_units(smolvlm, images, classes, subtests):
    clip = classes["Clip"]
    cases = {
        "heads": (
            [clip(hook="z", layer=range(2), tokens="generated", units=[1, 2], limit=0.01)],
            [SiteEdit("z", [0, 1], build_clip_function(0.01), select_roles("generated"), [1, 2])],
        ),
        "stream": ([clip(layer=1)], [SiteEdit("resid_post", [1], build_clip_function(0.1))]),
        "another limit": (
            [clip(layer=1, limit=1.0)],
            [SiteEdit("resid_post", [1], build_clip_function(1.0))],
        ),
        "vision": (
            [clip(hook="vision.resid_post", layer=0)],
            [SiteEdit("vision.resid_post", [0], build_clip_function(0.1))],
        ),
    }
    for name, generation in generate_cases(smolvlm, images[0], cases).items():
        with subtests.test(name):
            expected = assert_generation_matches(smolvlm, generation, cases[name][1])
            assert_replay_matches(smolvlm, generation, expected)


def test_a_custom_edit_sweeps_over_its_fields(smolvlm, images, classes):
    axes = {"layer": [0, 2], "limit": [0.1, 1.0]}
    result = interp.sweep_grid(smolvlm, images[:1], classes["Clip"], axes, PROMPT, **OPTIONS)
    assert len(result.table) == 5
    for row in result.table.iloc[1:].itertuples():
        edit = SiteEdit("resid_post", [int(row.layer)], build_clip_function(row.limit))
        assert_generation_matches(smolvlm, result.generations[row.condition][0], [edit])


def test_a_custom_edit_is_saved_and_loaded(classes, tmp_path):
    edit = classes["Clip"](hook="z", layer=range(2), tokens="image", units=[1], limit=0.5)
    path = interp.save_interventions(edit, tmp_path / "clip.safetensors")
    assert interp.load_interventions(path) == [edit]


def test_two_definitions_of_one_class_run_their_own_code_in_one_batch(smolvlm, images, classes):
    redefined = define_classes("activation.clamp(-self.limit, self.limit)", "-activation")
    cases = {
        "old": (
            [classes["Clip"](layer=1)],
            [SiteEdit("resid_post", [1], build_clip_function(0.1))],
        ),
        "new": ([redefined["Clip"](layer=1)], [SiteEdit("resid_post", [1], torch.neg)]),
    }
    for name, generation in generate_cases(smolvlm, images[0], cases).items():
        assert_generation_matches(smolvlm, generation, cases[name][1])


@dataclass(frozen=True, kw_only=True)
class ValidatedClip(interp.ActivationEdit):
    limit: float

    def __post_init__(self):
        if self.limit <= 0:
            raise ValueError(f"limit must be positive, got {self.limit}.")

    def apply(self, activation):
        return activation.clamp(-self.limit, self.limit)


def test_a_custom_post_init_need_not_call_the_base_class(smolvlm, images):
    edit = ValidatedClip(hook="z", layer=range(2), tokens="image", units=[1], limit=0.1)
    [generation] = smolvlm.generate(images[:1], PROMPT, edit, **OPTIONS)
    expected = SiteEdit("z", [0, 1], build_clip_function(0.1), select_roles("image"), [1])
    assert_generation_matches(smolvlm, generation, [expected])


@dataclass(frozen=True)
class ShiftedScale(interp.Scale):
    shift: float = 0.0

    def apply(self, activation):
        return activation * float(self.factor) + self.shift


def test_a_subclass_of_a_built_in_edit_receives_its_own_field_values(smolvlm, images):
    cases = {
        factor: (
            [ShiftedScale(factor, 0.5, layer=1)],
            [SiteEdit("resid_post", [1], lambda x, factor=factor: x * factor + 0.5)],
        )
        for factor in (-1.0, 2.0)
    }
    for factor, generation in generate_cases(smolvlm, images[0], cases).items():
        assert_generation_matches(smolvlm, generation, cases[factor][1])


def test_a_custom_sampler_sweeps_over_its_fields(smolvlm, images, classes):
    axes = {"rank": [1, 3]}
    result = interp.sweep_grid(smolvlm, images[:2], classes["RankSampler"], axes, PROMPT, **OPTIONS)
    assert len(result.table) == 3
    for row in result.table.iloc[1:].itertuples():
        for generation in result.generations[row.condition]:
            logits = run_oracle(smolvlm, generation.image, PROMPT, generation.token_ids).logits
            assert generation.token_ids == logits[:-1].topk(4).indices[:, int(row.rank)].tolist()


def test_a_custom_contrast_reads_its_negative_image_under_the_same_edit(smolvlm, images, classes):
    decoding = classes["InvertedContrast"](base=classes["RankSampler"]())
    edit = SiteEdit("z", [1], torch.neg, units=[0])
    scale = interp.Scale(-1.0, hook="z", layer=1, units=[0])
    for generation in smolvlm.generate(images[:2], PROMPT, scale, decoding=decoding, **OPTIONS):
        arguments = smolvlm, generation.image, PROMPT, generation.token_ids, [edit]
        logits = run_oracle(*arguments).logits
        patch_embedding = smolvlm.hf_model.model.vision_model.embeddings.patch_embedding
        with patch_embedding.register_forward_pre_hook(lambda _, args: -args[0]):
            scores = logits - 2 * run_oracle(*arguments).logits
        assert generation.token_ids == scores[:-1].topk(2).indices[:, 1].tolist()


class DefaultNegativeContrast(interp.ContrastiveDecoding):
    def compute_scores(self, logits, negative_logits):
        return negative_logits


def test_the_default_negative_image_has_the_mean_color(model, images):
    """Idefics3 discards an image whose pixels are all 0, as padding."""
    decoding = DefaultNegativeContrast()
    [generation] = model.generate(images[:1], PROMPT, decoding=decoding, max_new_tokens=3)
    modules = model.hf_model.named_modules()
    patch_embedding = next(x for name, x in modules if name.endswith("patch_embedding"))
    with patch_embedding.register_forward_pre_hook(lambda _, args: torch.zeros_like(args[0])):
        logits = run_oracle(model, images[0], PROMPT, generation.token_ids).logits
    assert generation.token_ids == logits[:-1].argmax(-1).tolist()


def test_a_custom_decoding_advances_each_sequence(smolvlm, images, classes):
    decoding = classes["NoRepeat"]()
    for generation in smolvlm.generate(images[:2], PROMPT, decoding=decoding, max_new_tokens=8):
        logits = run_oracle(smolvlm, generation.image, PROMPT, generation.token_ids).logits
        for index, token_id in enumerate(generation.token_ids):
            logits[index, generation.token_ids[:index]] = -torch.inf
            assert token_id == logits[index].argmax()


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("Clip", "clamp(-self.limit, self.limit)", "clamp(min=self.limit)"),
        ("RankSampler", "self.rank + 1", "self.rank + 2"),
        ("InvertedContrast", "logits - self.alpha", "logits + self.alpha"),
        ("NoRepeat", "descending=True", "descending=False"),
    ],
)
def test_a_custom_class_resumes_until_its_code_changes(
    smolvlm, images, count_computed, name, old, new
):
    def run_comparison(*replacement):
        conditions = {"custom": define_classes(*replacement)[name]()}
        result = interp.compare(smolvlm, images[:2], conditions, PROMPT, max_new_tokens=4)
        return get_token_ids(result.generations["custom"]), count_computed()

    first_ids, computed_count = run_comparison()
    assert computed_count == 4
    assert run_comparison() == (first_ids, 0)
    changed_ids, computed_count = run_comparison(old, new)
    assert computed_count == 2
    assert changed_ids != first_ids


def scale_by_request(activation, hook):
    factors = torch.tensor(hook.request_indices) - 1.5
    return activation * factors.view(-1, 1, 1)


def build_request_oracle(index):
    return [SiteEdit("mlp_out", [1], lambda x: x * (index - 1.5))]


@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_hook_reads_the_request_of_each_sequence(smolvlm, images, batch_size):
    batch_images = [images[0], images[1], images[0], images[0]]
    prompts = [PROMPT, PROMPT, PROMPT, "Hi"]
    hook = interp.Hook("blocks.1.hook_mlp_out", scale_by_request)
    generations = smolvlm.generate(batch_images, prompts, hook, batch_size=batch_size, **OPTIONS)
    for index, generation in enumerate(generations):
        assert_generation_matches(smolvlm, generation, build_request_oracle(index))


def test_a_hook_in_one_condition_leaves_the_other_requests_unchanged(smolvlm, images):
    hook = interp.Hook("blocks.1.hook_mlp_out", scale_by_request)
    interventions = [[], [hook], [], [hook]]
    for index, generation in enumerate(
        smolvlm.generate([images[0]] * 4, PROMPT, interventions, **OPTIONS)
    ):
        edits = build_request_oracle(index) if interventions[index] else []
        assert_generation_matches(smolvlm, generation, edits)


def test_request_indices_in_compare_count_the_images(smolvlm, images):
    conditions = {"custom": interp.Hook("blocks.1.hook_mlp_out", scale_by_request)}
    result = interp.compare(smolvlm, images[:2], conditions, PROMPT, **OPTIONS)
    for index, generation in enumerate(result.generations["custom"]):
        assert_generation_matches(smolvlm, generation, build_request_oracle(index))


@torch.no_grad()
def test_a_hook_reads_the_request_of_each_row_of_a_forward_batch(smolvlm, images):
    prompts, hooks = [PROMPT, "Hi", PROMPT], [("blocks.1.hook_mlp_out", scale_by_request)]
    logits = smolvlm.run_with_hooks(list(images[:3]), prompts, fwd_hooks=hooks)
    for index, prompt in enumerate(prompts):
        expected = run_oracle(smolvlm, images[index], prompt, edits=build_request_oracle(index))
        torch.testing.assert_close(logits[index, -1:], expected.logits, atol=3e-4, rtol=3e-4)
