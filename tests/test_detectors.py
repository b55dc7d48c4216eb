"""The detectors of `detect_hallucinations`, against direct computations on transformers."""

import copy
from contextlib import nullcontext

import pandas as pd
import pytest
import tiny_models
import torch
import torch.nn.functional as F
from reference import build_hf_inputs

import interp
from interp.detectors import replay
from interp.detectors.methods import DETECTORS
from interp.mitigations.internal_confidence import compute_internal_confidence

TEXT = "A dog sits at a dining table with a cat. The dog has an apple, a cup and two giraffes."
WORDS = ["dog", "dining table", "cat", "dog", "apple", "cup", "giraffes"]
CLASS_PHRASES = ["a dog", "a dining table", "a cat", "a dog", "an apple", "a cup", "a giraffe"]
NAMES = list(DETECTORS)


def build_generations(model, images, text=TEXT, interventions=None):
    return model.score_continuations(images, interventions=interventions, continuation=text)


def detect(model, generations, detectors=NAMES, **options):
    return interp.detect_hallucinations(model, generations, detectors=detectors, **options)


@pytest.fixture(scope="module")
def deep_model():
    """32 blocks, so that the papers' layer numbers apply as they are."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(tiny_models.TEXT_CONFIG, "num_hidden_layers", 32)
        return interp.HookedVLM(*tiny_models.build_tiny_smolvlm())


@torch.no_grad()
def compute_reference(model, generation, add_hook=lambda decoder: nullcontext()):
    """Return each detector's scores for `WORDS`, from one transformers pass per sequence."""
    hf_model, tokenizer = copy.deepcopy(model.hf_model), model.tokenizer
    hf_model.set_attn_implementation("eager")
    inputs = build_hf_inputs(model, generation.image, generation.prompt)
    prompt_length = inputs["input_ids"].shape[1]
    ids = torch.cat([inputs["input_ids"], torch.tensor([generation.token_ids])], 1)
    is_image, rows = ids[0] == hf_model.config.image_token_id, []
    with add_hook(hf_model.get_decoder()):
        inputs = {**inputs, "input_ids": ids, "attention_mask": torch.ones_like(ids)}
        outputs = hf_model(**inputs, output_attentions=True, output_hidden_states=True)
        answer_logits = {
            phrase: hf_model(
                **build_hf_inputs(
                    model, generation.image, f"Is there {phrase} in the image? Answer yes or no."
                ),
                logits_to_keep=1,
            ).logits[0, -1]
            for phrase in set(CLASS_PHRASES)
        }
    hidden, token_index = torch.cat(outputs.hidden_states), 0
    lens = [hf_model.lm_head(states[is_image]).topk(50) for states in hidden]
    lens_probs = torch.cat([x.values.softmax(-1) for x in lens])
    lens_ids = torch.cat([x.indices for x in lens])
    image_probs = outputs.logits[0, is_image].softmax(-1)
    for word, phrase in zip(WORDS, CLASS_PHRASES, strict=True):
        word_ids = tokenizer.encode(f" {word}")
        token_index = generation.token_ids.index(word_ids[0], token_index + 1)
        position = prompt_length + token_index - 1
        patches = hidden[32, is_image][image_probs[:, word_ids[0]].topk(32).indices]
        local = F.cosine_similarity(hidden[31, position], patches, dim=-1).mean()
        scene = F.cosine_similarity(hidden[31, position], hidden[32, prompt_length - 1], dim=-1)
        attention = [x[0, :, position, is_image].sum(-1).mean() for x in outputs.attentions[5:19]]
        yes, no = (answer_logits[phrase][x].logsumexp(0) for x in model.vocabulary.yes_and_no_ids)
        rows.append(
            {
                "position": token_index,
                "entropy": torch.distributions.Categorical(
                    logits=outputs.logits[0, position]
                ).entropy(),
                "internal_confidence": -(
                    lens_probs * torch.isin(lens_ids, torch.tensor(word_ids))
                ).max(),
                "visual_attention": -sum(attention),
                "glsim": -(0.6 * scene + 0.4 * local),
                "yes_no": no - yes,
            }
        )
    return pd.DataFrame(rows).map(float)


@pytest.fixture(scope="module")
def scores_and_reference(deep_model, images):
    generations = build_generations(deep_model, [images[0], images[3]])
    scores = detect(deep_model, generations)
    return scores[scores.generation_index == 1], compute_reference(deep_model, generations[1])


def assert_scores_close(actual, expected, names=NAMES):
    pd.testing.assert_frame_equal(
        *(x[names].reset_index(drop=True) for x in (actual, expected)), atol=1e-4, rtol=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_each_detector_matches_transformers(scores_and_reference, name):
    assert scores_and_reference[1][name].nunique() > 2
    assert_scores_close(*scores_and_reference, [name])


@pytest.mark.slow
def test_scores_match_transformers_under_an_intervention(deep_model, images, scores_and_reference):
    edit = interp.Scale(3.0, hook="mlp_out", layer=4)
    [generation] = build_generations(deep_model, images[3], interventions=[edit])
    expected = compute_reference(
        deep_model,
        generation,
        lambda decoder: decoder.layers[4].mlp.register_forward_hook(lambda _, args, x: 3 * x),
    )
    assert_scores_close(detect(deep_model, generation), expected)
    assert ((expected - scores_and_reference[1]).abs().max()[NAMES[1:]] > 2e-3).all()


def test_visual_attention_is_zero_under_a_knockout_of_the_image(smolvlm, images):
    knockout = interp.AttentionEdit(queries="generated", keys="image", bias=-torch.inf)
    generations = build_generations(smolvlm, images[0], interventions=[knockout])
    assert (detect(smolvlm, generations, "visual_attention").visual_attention == 0).all()


def test_entropy_includes_edits_of_the_logits(smolvlm, images):
    generations = build_generations(
        smolvlm, images[0], interventions=[interp.Scale(0.0, hook="logits")]
    )
    expected = torch.tensor(49280.0).log().item()
    assert detect(smolvlm, generations, "entropy").entropy.tolist() == pytest.approx(
        [expected] * len(WORDS), abs=1e-3
    )


@pytest.mark.parametrize(
    "intervention",
    [
        interp.PAI(),
        interp.VISTA(),
        interp.ProjectAway(objects=["dog"]),
        interp.Replace("mean", hook="mlp_out", layer=1),
        interp.Scale(2.0, hook="projector.out"),
        interp.Hook("blocks.1.hook_mlp_out", lambda x, hook: 2 * x),
        interp.Offset(
            torch.randn(3, 32), layer=1, tokens=interp.TokenSelector(positions=[-3, -2, -1])
        ),
    ],
    ids=lambda intervention: type(intervention).__name__,
)
def test_entropy_matches_a_forward_pass_under_each_kind_of_intervention(
    smolvlm, images, intervention
):
    [generation] = build_generations(smolvlm, images[0], interventions=[intervention])
    scores = detect(smolvlm, generation, ["entropy", "yes_no"])
    with torch.no_grad():
        logits = smolvlm(generation, logits_to_keep=len(generation.token_ids) + 1)[0]
    expected = torch.distributions.Categorical(logits=logits[scores.token_index.tolist()]).entropy()
    assert scores.entropy.tolist() == pytest.approx(expected.tolist(), abs=1e-3)
    assert scores.yes_no.notna().all()


def test_every_family_gives_the_yes_no_margin_of_a_forward_pass(family, images):
    generations = build_generations(family, images[0], "A dog and a cat.")
    scores = detect(family, generations)
    with torch.no_grad():
        question = "Is there a cat in the image? Answer yes or no."
        logits = family(images[0], question, logits_to_keep=1)[0, -1]
    yes, no = (logits[ids].logsumexp(0) for ids in family.vocabulary.yes_and_no_ids)
    assert scores.word.tolist() == ["dog", "cat"]
    assert scores.yes_no[1] == pytest.approx(float(no - yes), abs=1e-3)
    assert scores[NAMES].notna().all(axis=None)


def test_scores_do_not_depend_on_the_batch(smolvlm, images, monkeypatch):
    texts = [TEXT, "A cup.", "Nothing here.", TEXT[:30] + " and a bus"]
    edits = [[], [tiny_models.build_ssl()], [], []]
    generations = build_generations(smolvlm, [images[x] for x in (0, 1, 2, 0)], texts, edits)
    batched = detect(smolvlm, generations)
    monkeypatch.setattr(replay, "MAX_BATCH_TOKENS", 1)
    monkeypatch.setattr(replay, "MAX_BATCH_QUESTIONS", 0)
    pd.testing.assert_frame_equal(batched, detect(smolvlm, generations), atol=1e-4)
    assert batched.generation_index.unique().tolist() == [0, 1, 3]


def test_the_image_is_computed_once_for_a_text_and_its_questions(smolvlm, images):
    generations, token_counts = build_generations(smolvlm, images[0]), []
    mlp = smolvlm.hf_model.get_decoder().layers[0].mlp
    with mlp.register_forward_hook(lambda _, args, x: token_counts.append(x.shape[-2])):
        detect(smolvlm, generations, ["yes_no"])
    assert len(token_counts) == 3  # The text, the first questions, and those that share a prefix.
    assert sum(token_counts[1:]) < 6 * 30  # Six questions, and no image of 64 positions.


@pytest.mark.parametrize("scale", [0.3, 30])
def test_internal_confidence_with_bounds_equals_the_full_computation(smolvlm, scale):
    backbone, generator = smolvlm.backbone, torch.Generator().manual_seed(0)
    states = scale * torch.randn(3, 100, 32, generator=generator)
    with torch.no_grad():
        lens = smolvlm.hf_model.lm_head(torch.cat([*states[:2], backbone.final_norm(states[2])]))
    logits, top_ids = lens.topk(50)
    words = [[id_] for id_ in (*top_ids[::40, [0, 7, 49]].flatten().tolist(), 5, 6, 7)]
    expected = [(logits.softmax(-1) * (top_ids == id_)).max().item() for [id_] in words]
    actual = compute_internal_confidence(backbone, list(states), words)
    assert actual == pytest.approx(expected, rel=1e-3, abs=1e-30)


def test_each_row_describes_its_mention(smolvlm, images):
    [generation] = build_generations(smolvlm, images[3])
    scores = detect(smolvlm, generation, "position")
    assert scores.word.tolist() == WORDS
    assert scores.is_first.tolist() == [True, True, True, False, True, True, True]
    assert scores.hallucinated.tolist() == [x not in images[3].objects for x in scores.category]
    assert 0 < scores.hallucinated.sum() < len(scores)
    assert (scores.image_id == images[3].image_id).all()
    assert smolvlm.tokenizer.decode(generation.token_ids[scores.token_index[1]]) == " dining"


def test_a_continuation_shifts_the_position_and_has_no_rows(smolvlm, images):
    [prefix] = build_generations(smolvlm, images[0], "A cat sits at a table with a")
    [generation] = smolvlm.generate(images[0], continuation=prefix.token_ids, max_new_tokens=20)
    [whole] = build_generations(smolvlm, images[0], [prefix.token_ids + generation.token_ids])
    scores, expected = detect(smolvlm, generation), detect(smolvlm, whole).iloc[2:]
    assert len(scores)
    assert_scores_close(scores, expected)
    assert (scores.position - scores.token_index == len(prefix.token_ids)).all()


def test_images_without_labels_give_no_label_or_probe_column(smolvlm, images):
    scores = interp.detect_hallucinations(smolvlm, build_generations(smolvlm, images[0].path))
    assert list(scores.columns[-len(NAMES) :]) == NAMES
    assert scores.image_id.isna().all()


def test_only_the_labelled_images_of_a_mixed_list_get_labels(smolvlm, images):
    generations = build_generations(smolvlm, [images[0].path, images[0]], "A dog.")
    scores = detect(smolvlm, generations, "position")
    assert scores.hallucinated.tolist() == [pd.NA, True]
    assert scores.image_digest.nunique() == 1


def test_an_object_in_any_image_of_a_prompt_is_faithful(smolvlm, images):
    generations = build_generations(smolvlm, [(images[1], images[3])], "A person, a cat, a dog.")
    assert detect(smolvlm, generations).hallucinated.tolist() == [False, False, True]


def test_texts_without_mentions_give_an_empty_table(smolvlm, images):
    scores = detect(smolvlm, build_generations(smolvlm, images[0], "Nothing."))
    assert scores.empty
    assert {*NAMES, "hallucinated"} < set(scores.columns)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"detectors": ["svar"]}, ValueError, "must be among position"),
        ({"detectors": "probe"}, ValueError, "no image has labels"),
        ({"question": "Is it there?"}, ValueError, "exactly once"),
        ({"probe": "probe.safetensors"}, TypeError, "load_probe"),
    ],
)
def test_an_invalid_argument_is_named(smolvlm, images, options, error, message):
    generations = build_generations(smolvlm, images[0].path)
    with pytest.raises(error, match=message):
        interp.detect_hallucinations(smolvlm, generations, **options)


def test_a_text_in_place_of_a_generation_is_rejected(smolvlm):
    with pytest.raises(TypeError, match="score_continuations"):
        detect(smolvlm, ["A dog."])


def test_a_generation_without_an_image_is_rejected(smolvlm):
    with pytest.raises(ValueError, match=r"generations\[0\] has no image"):
        detect(smolvlm, smolvlm.generate(None, "Hello", max_new_tokens=1))
