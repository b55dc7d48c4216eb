"""The attention and MLP points of the vision tower, and the boxes of its patches."""

from contextlib import ExitStack

import pytest
import torch
from oracle import assert_close
from PIL import Image
from reference import build_hf_inputs

PATTERN, VALUES, HEADS = (f"vision_blocks.0.attn.hook_{name}" for name in ("pattern", "v", "z"))


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("name", ["tiled", "llava", "qwen", "instructblip"])
def test_the_pattern_and_the_values_give_transformers_head_outputs(get_tiny_model, images, name):
    model, outputs = get_tiny_model(name), []
    _, cache = model.run_with_cache(images[0], "Hi", names_filter=[PATTERN, VALUES, HEADS])
    with ExitStack() as stack:
        projection = model.vision_blocks[0].attn.module
        stack.enter_context(projection.register_forward_pre_hook(lambda _, x: outputs.append(x[0])))
        model.hf_model(**build_hf_inputs(model, images[0], "Hi"))
    values = cache[VALUES].view(len(cache[PATTERN]), -1, *cache[VALUES].shape[-2:])
    heads = torch.einsum("thpk,tkhd->tphd", cache[PATTERN], values)
    assert_close(heads.reshape(outputs[0].shape), outputs[0])
    assert_close(cache[HEADS].flatten(-2), outputs[0])


@pytest.mark.parametrize("name", ["smolvlm", "qwen"])
def test_a_pattern_hook_reaches_only_its_image_in_an_encoder_batch(
    get_tiny_model, images, monkeypatch, name
):
    model = get_tiny_model(name)
    resized = [Image.open(image.path).resize((200, 150)) for image in images[:2]]
    with model.hooks([(PATTERN, lambda pattern, hook: pattern.square())]):
        expected = model(resized, "Hi", logits_to_keep=1)
        monkeypatch.setattr(model.backbone, "_get_encoder_batch_size", lambda image: 2)
        assert_close(model(resized, "Hi", logits_to_keep=1), expected)


@pytest.mark.slow
def test_the_patches_that_a_spot_changes_contain_it(family):
    if not family.vision_blocks:
        pytest.skip("The family has no vision tower.")
    blank, (x, y) = Image.new("RGB", (420, 300), "gray"), (251, 87)
    marked = blank.copy()
    marked.paste("red", (x - 2, y - 2, x + 2, y + 2))
    _, cache = family.run_with_cache([blank, marked], "Hi", names_filter=VALUES, stop_at_layer=0)
    before, after = cache[VALUES].flatten(-2).flatten(0, -2).chunk(2)
    changes = (after - before).norm(dim=-1)
    assert len(cache.vision_boxes) == 2 * len(changes)
    for index in (changes > changes.max() / 5).nonzero()[:, 0]:
        left, top, right, bottom = cache.vision_boxes[index]
        assert left - 4 < x < right + 4
        assert top - 4 < y < bottom + 4


def test_a_predicate_selects_vision_sublayers_only_if_it_tests_for_vision(smolvlm, images):
    assert HEADS in smolvlm.hook_names(lambda name: name.startswith("vision"))
    assert HEADS in smolvlm.hook_names({HEADS, "blocks.0.attn.hook_z"}.__contains__)
    names = []
    hooks = [(lambda name: name.endswith("hook_z"), lambda _, hook: names.append(hook.name))]
    smolvlm.run_with_hooks(images[0], fwd_hooks=hooks)
    assert names == [f"blocks.{layer}.attn.hook_z" for layer in range(4)]


def test_patterns_that_exceed_free_memory_are_refused(smolvlm, images, monkeypatch):
    monkeypatch.setattr("interp.utils.memory.get_available_memory", lambda device: 0)
    with pytest.raises(MemoryError, match=r"patterns take 0\.3 GB"):
        smolvlm.run_with_cache([images[0]] * 600, "Hi", names_filter=PATTERN, logits_to_keep=1)
