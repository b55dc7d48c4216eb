"""Conversations compute their common prefix once."""

from copy import deepcopy

import pytest
import torch
from reference import get_token_ids
from tiny_models import build_direction, build_ssl, get_kv_bytes

import interp
from interp.backbones.base import Backbone
from interp.core.tokens import get_common_prefix_length
from interp.forward.decoder import Decoder

SYSTEM_TEXT = "You describe images. " * 25
OPTIONS = {"max_new_tokens": 3, "logprobs": True}


@pytest.fixture
def computed_counts(monkeypatch):
    """The number of positions of each span that a prefill embeds."""
    counts, embed = [], Decoder.embed

    def count_positions(self, spans):
        counts.extend(span.length for span in spans)
        return embed(self, spans)

    monkeypatch.setattr(Decoder, "embed", count_positions)
    return counts


def build_chat(*texts, system=SYSTEM_TEXT):
    roles = ["system", *("user", "assistant") * len(texts)]
    return [{"role": role, "content": x} for role, x in zip(roles, [system, *texts], strict=False)]


def assert_equal_to_separate_runs(model, outputs):
    expected = [model.generate([x.image], x.prompt, x.interventions, **OPTIONS)[0] for x in outputs]
    assert get_token_ids(outputs) == get_token_ids(expected)
    torch.testing.assert_close(
        [x.logprobs for x in outputs], [x.logprobs for x in expected], atol=1e-3, rtol=0
    )


def count_prefix_tree_nodes(outputs):
    """Return the number of distinct prefixes of prompts without images."""
    prompts = sorted(output.prompt_ids for output in outputs)
    pairs = zip([(), *prompts], prompts, strict=False)
    return sum(len(pair[1]) - get_common_prefix_length(pair) for pair in pairs)


@pytest.mark.parametrize("batch_size", [1, 8])
def test_different_images_share_a_system_prompt(smolvlm, images, computed_counts, batch_size):
    outputs = smolvlm.generate(images[:3], build_chat("Hi"), batch_size=batch_size, **OPTIONS)
    prefix_length = outputs[0].roles.index("image")
    assert sum(computed_counts) == 3 * len(outputs[0].prompt_ids) - 2 * prefix_length
    assert_equal_to_separate_runs(smolvlm, outputs)


def test_text_only_prompts_share_a_prefix_between_batches(smolvlm, computed_counts):
    chats = [build_chat(word) for word in ("cat", "dog", "cup", "car")]
    outputs = smolvlm.generate(None, chats, batch_size=2, **OPTIONS)
    assert sum(computed_counts) == count_prefix_tree_nodes(outputs)
    assert_equal_to_separate_runs(smolvlm, outputs)


def test_nested_conversations_share_each_turn(smolvlm, computed_counts):
    first, second = ["cat " * 40, "yes"], ["dog " * 40, "no"]
    chats = [
        build_chat("what"),
        build_chat(*first, "why"),
        build_chat(*first, *second, "who"),
        build_chat(*first, *second, "how"),
    ]
    outputs = smolvlm.generate(None, chats, **OPTIONS)
    assert sum(computed_counts) == count_prefix_tree_nodes(outputs)
    assert_equal_to_separate_runs(smolvlm, outputs)


def test_a_few_shot_image_is_encoded_and_prefilled_once(
    smolvlm, images, computed_counts, monkeypatch
):
    encoded_images, compute_features = [], Backbone._features

    def record_images(self, inputs, batch):
        encoded_images.extend(batch)
        return compute_features(self, inputs, batch)

    monkeypatch.setattr(Backbone, "_features", record_images)
    messages = [
        {"role": "user", "content": [{"type": "image", "image": images[0]}]},
        {"role": "assistant", "content": "A person."},
        {"role": "user", "content": [{"type": "image"}]},
    ]
    outputs = smolvlm.generate(images[1:4], messages, batch_size=1, **OPTIONS)
    prefix_length = smolvlm.prepare(outputs[0]).image_numbers.index(1)
    assert len(encoded_images) == 4
    assert sum(computed_counts) == 3 * len(outputs[0].prompt_ids) - 2 * prefix_length
    assert_equal_to_separate_runs(smolvlm, outputs)


def test_different_leading_images_are_not_shared(smolvlm, images):
    pairs = [(images[0], images[2]), (images[1], images[2])]
    assert_equal_to_separate_runs(smolvlm, smolvlm.generate(pairs, build_chat("Hi"), **OPTIONS))


@pytest.mark.parametrize("batch_size", [1, 8])
def test_an_edit_of_the_prefix_reaches_no_other_sequence(smolvlm, images, batch_size):
    steer = interp.Steer(build_direction(0), layer=0, tokens="system")
    conditions = [[], [steer], [steer], [build_ssl()]]
    outputs = smolvlm.generate(
        images[:4], build_chat("Hi"), conditions, batch_size=batch_size, **OPTIONS
    )
    assert_equal_to_separate_runs(smolvlm, outputs)


def test_conditions_still_share_an_image_after_an_edited_prefix(smolvlm, images, computed_counts):
    conditions = [[], [interp.Scale(0.5, hook="z", layer=3)]] * 2
    outputs = smolvlm.generate(
        [images[0]] * 2 + [images[1]] * 2, build_chat("Hi"), conditions, **OPTIONS
    )
    assert sum(computed_counts) == 2 * len(outputs[0].prompt_ids)


def test_a_cached_prefix_is_released_when_its_blocks_are_needed(smolvlm, images):
    chats = [build_chat("Hi", system=word + SYSTEM_TEXT) for word in ("A", "B", "A")]
    outputs = smolvlm.generate(images[:3], chats, kv_bytes=get_kv_bytes(smolvlm, 16), **OPTIONS)
    assert_equal_to_separate_runs(smolvlm, outputs)


def test_captures_cover_a_shared_prefix(smolvlm, images):
    outputs = smolvlm.capture(images[:2], 1, prompt=build_chat("Hi"))
    expected = smolvlm.run_with_cache(outputs[1])[1]["resid_post", 1][0]
    torch.testing.assert_close(outputs[1].activations[1], expected, atol=1e-3, rtol=1e-3)


def test_scoring_shares_the_prompt_between_answers_and_conditions(smolvlm, images, computed_counts):
    outputs = smolvlm.score_continuations(
        [images[0]] * 4, "Hi", [[], [build_ssl(layer=2)]] * 2, continuation=["Yes"] * 2 + ["No"] * 2
    )
    assert sum(computed_counts) == len(outputs[0].prompt_ids) + 4


@pytest.mark.slow
def test_sharing_and_continuing_change_no_bit_in_bfloat16(smolvlm, images):
    model = interp.HookedVLM(deepcopy(smolvlm.hf_model).bfloat16(), smolvlm.processor)
    arguments = build_chat("Hi"), build_ssl()
    options = {"max_new_tokens": 8, "logprobs": True}
    outputs = model.generate(images[:3], *arguments, batch_size=2, **options)
    for output in (x for x in outputs if len(x.token_ids) > 3):
        [rest] = model.generate(
            [output.image], *arguments, continuation=output.token_ids[:3], **options
        )
        assert rest.logprobs[: len(output.logprobs) - 3] == output.logprobs[3:]
    assert any(len(x.token_ids) > 3 for x in outputs[1:])
