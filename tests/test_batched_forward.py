"""Batches in a forward pass, the cache that they return, and prompts given as lists."""

import io

import pytest
import torch
from oracle import LAST_LAYER, PROMPT, assert_close, capture_site, run_oracle
from PIL import Image
from reference import get_token_ids

import interp

STATES = f"blocks.{LAST_LAYER}.hook_resid_post"
PATTERN = "blocks.1.attn.hook_pattern"


pytestmark = pytest.mark.usefixtures("disable_gradients")


@pytest.mark.parametrize("name", ["smolvlm", "qwen", "fuyu"])
@pytest.mark.parametrize(
    "prompts", [[PROMPT] * 3, [PROMPT, "Hi", PROMPT]], ids=["equal", "unequal"]
)
def test_a_list_of_images_is_a_batch_padded_on_the_left(get_tiny_model, images, name, prompts):
    model, batch_images = get_tiny_model(name), list(images[:3])
    logits, cache = model.run_with_cache(batch_images, prompts, names_filter=STATES)
    assert len(logits) == len(batch_images)
    for index, (image, prompt) in enumerate(zip(batch_images, prompts, strict=True)):
        expected = run_oracle(model, image, prompt)
        padding_length = logits.shape[1] - len(expected.states)
        assert_close(logits[index, -1:], expected.logits)
        assert_close(cache[STATES][index, padding_length:], expected.states)
        assert not cache[STATES][index, :padding_length].any()
        assert cache.roles[index].count(None) == padding_length


def test_every_site_of_a_padded_batch_equals_that_of_an_unbatched_pass(smolvlm, images):
    batch_images, prompts = [images[0], images[1]], [PROMPT, "Hi"]
    _, batch = smolvlm.run_with_cache(batch_images, prompts)
    _, unbatched = smolvlm.run_with_cache(batch_images[1], prompts[1])
    assert set(batch) == set(unbatched)
    for name, expected in unbatched.items():
        unpadded = tuple(slice(-size, None) for size in expected.shape)
        assert_close(batch[name][unpadded], expected, msg=name)


def test_a_batch_may_mix_no_image_one_image_and_two(smolvlm, images):
    batch_images = [None, images[0], (images[1], images[0])]
    for image, logits in zip(batch_images, smolvlm(batch_images, PROMPT), strict=True):
        assert_close(logits[-1:], run_oracle(smolvlm, image, PROMPT).logits)


@pytest.mark.parametrize(
    ("pos_slice", "index"), [(-1, [-1]), ((2, 5), slice(2, 5)), ([0, -2], [0, -2])], ids=str
)
def test_pos_slice_keeps_only_its_positions(smolvlm, images, pos_slice, index):
    inputs = {"image": list(images[:2]), "prompt": PROMPT, "names_filter": [STATES, PATTERN]}
    _, full = smolvlm.run_with_cache(**inputs)
    _, sliced = smolvlm.run_with_cache(**inputs, pos_slice=pos_slice)
    assert_close(sliced[STATES], full[STATES][:, index])
    assert_close(sliced[PATTERN], full[PATTERN][:, :, index])
    assert sliced.token_ids == torch.tensor(full.token_ids)[:, index].tolist()


def test_a_saved_cache_holds_its_activations_and_not_the_model(smolvlm, images):
    _, cache = smolvlm.run_with_cache(images[0], PROMPT, names_filter=STATES)
    torch.save(cache, buffer := io.BytesIO())
    assert buffer.tell() < cache[STATES].nbytes + 10_000


def test_a_cached_activation_of_a_batch_equals_the_oracles(smolvlm, images):
    _, cache = smolvlm.run_with_cache(list(images[:2]), PROMPT)
    for hook in ("q", "k", "v", "z", "resid_mid", "attn_out", "mlp_out"):
        assert_close(cache[hook, 2][1], capture_site(smolvlm, images[1], PROMPT, hook, 2), msg=hook)


RESIDUAL_SITES = [
    ("embed", None),
    ("resid_pre", 0),
    ("resid_pre", 2),
    ("resid_mid", 1),
    ("resid_post", 1),
    ("resid_post", LAST_LAYER),
    ("attn_out", 1),
    ("mlp_out", 1),
    ("z", 1),
]


@pytest.mark.parametrize("method", ["decompose_resid", "get_full_resid_decomposition"])
def test_a_decomposition_sums_to_the_logit_under_edits(smolvlm, images, method, subtests):
    cases = {site: [interp.Scale(-0.5, hook=site[0], layer=site[1])] for site in RESIDUAL_SITES}
    cases["resid_post then resid_pre"] = [*cases["resid_post", 1], *cases["resid_pre", 2]]
    for name, edits in cases.items():
        with subtests.test(str(name)):
            logits, cache = smolvlm.run_with_cache(images[0], PROMPT, interventions=edits)
            terms = getattr(cache, method)(pos_slice=-1)
            assert_close(terms.sum(0), cache[STATES][:, -1])
            token_id = int(logits[0, -1].argmax())
            attributions = cache.logit_attrs(terms, token_id, pos_slice=-1)
            assert_close(attributions.sum(), logits[0, -1, token_id], atol=2e-3)


def test_compare_takes_one_prompt_per_image(smolvlm, images):
    prompts = [PROMPT, "Hi"]
    result = interp.compare(smolvlm, images[:2], {}, prompts, max_new_tokens=3)
    for index, generation in enumerate(result.generations["baseline"]):
        logits = run_oracle(smolvlm, images[index], prompts[index], generation.token_ids).logits
        assert generation.token_ids == logits[:-1].argmax(-1).tolist()


def build_message(role, text, *, has_image=False):
    content = [{"type": "image"}] * has_image + [{"type": "text", "text": text}]
    return {"role": role, "content": content}


def test_generate_takes_chat_messages(smolvlm, images):
    messages = [
        build_message("user", "What is this?", has_image=True),
        build_message("assistant", "A cat."),
        build_message("user", PROMPT),
    ]
    [generation] = smolvlm.generate(images[:1], messages, max_new_tokens=4)
    inputs = smolvlm.processor(
        text=smolvlm.processor.apply_chat_template(messages, add_generation_prompt=True),
        images=[Image.open(images[0].path).convert("RGB")],
        return_tensors="pt",
    )
    expected = smolvlm.hf_model.generate(**inputs, max_new_tokens=4, do_sample=False)[0].tolist()
    assert [*generation.prompt_ids, *generation.token_ids] == expected


def test_one_chat_message_equals_its_text_in_compare(smolvlm, images):
    prompts = [[build_message("user", PROMPT, has_image=True)], "Hi"]
    result = interp.compare(smolvlm, images[:2], {}, prompts, max_new_tokens=4)
    expected = smolvlm.generate(images[:2], [PROMPT, "Hi"], max_new_tokens=4)
    assert get_token_ids(result.generations["baseline"]) == get_token_ids(expected)


def test_a_function_of_one_prompt_rejects_a_batch(smolvlm, images):
    for function in (smolvlm.prepare, lambda batch: interp.logit_lens(smolvlm, batch)):
        with pytest.raises(TypeError, match="is a batch"):
            function(list(images[:2]))
