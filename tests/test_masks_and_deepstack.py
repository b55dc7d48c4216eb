"""Windows, bidirectional attention and DeepStack, under the engine's sharing and fast paths."""

from copy import deepcopy

import pytest
import torch
from oracle import LAST_LAYER, PROMPT, assert_close, assert_generation_matches
from PIL import Image
from reference import build_hf_inputs
from tiny_families import build_gemma3
from tiny_models import get_kv_bytes
from torch.utils._python_dispatch import TorchDispatchMode

import interp
from interp.attention.paged import KVCache
from interp.attention.triton_paged import TritonKVCache
from interp.engine.model_runner import ModelRunner
from interp.engine.scheduler import Scheduler
from interp.forward.batch import HostBatch
from interp.forward.fused_block import is_plain_llama
from interp.forward.plan import InterventionPlan
from interp.forward.span import Span

pytestmark = pytest.mark.slow
aten = torch.ops.aten


@pytest.fixture(scope="module")
def image(images):
    return Image.open(images[0].path).convert("RGB").resize((120, 90))


class ForbidHostTransfers(TorchDispatchMode):
    """Fails on the operations that a CUDA graph cannot capture."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.overloadpacket not in (aten._local_scalar_dense, aten.nonzero, aten.lift_fresh)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["gemma3", "paligemma", "qwen3"])
def test_a_graph_step_reads_nothing_on_the_host(name, get_tiny_model, image, monkeypatch):
    decode, padded_sizes = ModelRunner._decode, []

    def decode_without_transfers(runner, batch, token_ids):
        padded_sizes.append(len(token_ids))
        with ForbidHostTransfers():
            return decode(runner, batch, token_ids)

    monkeypatch.setattr(ModelRunner, "_decode", decode_without_transfers)
    monkeypatch.setattr("interp.engine.model_runner.get_kv_cache_class", lambda device: KVCache)
    model, options = get_tiny_model(name), {"max_new_tokens": 4, "record": LAST_LAYER}
    for generation in model.generate([image, image, None], PROMPT, compile=True, **options):
        assert_generation_matches(model, generation, [])
    assert padded_sizes[0] == 4


@pytest.mark.skipif(torch.cuda.is_available(), reason="It needs Triton's interpreter.")
def test_gemma3_on_the_triton_kernels_equals_transformers(get_tiny_model, image, monkeypatch):
    monkeypatch.setattr("interp.attention.triton_paged.SPLIT_COUNT", 2)
    monkeypatch.setattr("interp.engine.model_runner.get_kv_cache_class", lambda _: TritonKVCache)
    model, options = get_tiny_model("gemma3"), {"max_new_tokens": 2, "record": LAST_LAYER}
    for generation in model.generate([image] * 2, ["Hi", "Why?"], compile=True, **options):
        assert_generation_matches(model, generation, [])


def test_qwen3_runs_as_the_fused_block(get_tiny_model):
    assert is_plain_llama(get_tiny_model("qwen3").backbone.decoder)


def test_experts_disable_cuda_graphs(get_tiny_model):
    assert not get_tiny_model("qwen3_moe").backbone.supports_cuda_graphs


@pytest.mark.parametrize("name", ["gemma3", "paligemma"])
def test_preempted_sequences_equal_transformers(name, get_tiny_model, image, monkeypatch):
    preempt, preemptions = Scheduler.preempt_sequences, []
    monkeypatch.setattr(Scheduler, "preempt_sequences", lambda x: preemptions.append(preempt(x)))
    model = get_tiny_model(name)
    monkeypatch.setattr(model.vocabulary, "eos_token_ids", frozenset())
    prompts = [f"{PROMPT} {number}" for number in range(3)]
    options = {"max_new_tokens": 100, "record": LAST_LAYER, "kv_bytes": get_kv_bytes(model, 4 * 5)}
    for generation in model.generate([image] * 3, prompts, **options):
        assert_generation_matches(model, generation, [])
    assert preemptions


@pytest.mark.parametrize("name", ["gemma3", "paligemma", "qwen3_moe"])
def test_bfloat16_states_do_not_depend_on_the_batch(name, get_tiny_model, image):
    source = get_tiny_model(name)
    model = interp.HookedVLM(deepcopy(source.hf_model).bfloat16(), source.processor)
    options = {"max_new_tokens": 6, "record": LAST_LAYER}
    [alone] = model.generate(image, PROMPT, **options)
    batched = model.generate([None, image, image], ["Hi", PROMPT + " Why?", PROMPT], **options)[2]
    assert torch.equal(alone.activations[LAST_LAYER], batched.activations[LAST_LAYER])


def test_an_edit_late_in_an_image_reaches_its_earlier_positions(get_tiny_model, image):
    model = get_tiny_model("gemma3")
    positions = model.prepare(image, PROMPT).bidirectional_ranges[0]
    edit = interp.Scale(-1, layer=0, tokens=interp.TokenSelector(positions=[positions[-1]]))
    outputs = model.generate([image] * 2, PROMPT, [[], [edit]], max_new_tokens=1, record=LAST_LAYER)
    is_changed = (outputs[0].activations[LAST_LAYER] != outputs[1].activations[LAST_LAYER]).any(-1)
    assert is_changed.nonzero()[0] == positions[0]


def test_a_span_that_ends_inside_a_bidirectional_range_is_rejected(get_tiny_model, image):
    model = get_tiny_model("gemma3")
    prompt, condition = model.prepare(image, PROMPT), model.condition(None)
    span = Span(prompt, (), 0, prompt.bidirectional_ranges[0][3], condition, 0)
    with pytest.raises(ValueError, match="cannot run alone"):
        HostBatch([span], InterventionPlan([condition], model.cfg.device), {})


def test_a_prompt_stays_bidirectional_without_its_image(get_tiny_model, image):
    model = get_tiny_model("paligemma")
    expected = model.prepare(None, PROMPT).bidirectional_ranges
    assert model.prepare(image, PROMPT).without_images.bidirectional_ranges == expected


def test_pan_and_scan_crops_equal_transformers():
    hf_model, processor = build_gemma3()
    processor.images_kwargs = {**processor.images_kwargs, "do_pan_and_scan": True}
    model, wide = (
        interp.HookedVLM(hf_model, processor),
        Image.effect_noise((600, 280), 60).convert("RGB"),
    )
    [generation] = model.generate(wide, PROMPT, max_new_tokens=3, record=LAST_LAYER)
    assert (
        list(generation.prompt_ids) == build_hf_inputs(model, wide, PROMPT)["input_ids"][0].tolist()
    )
    assert generation.roles.count("image") == 3 * 16
    assert_generation_matches(model, generation, [])


@torch.no_grad()
def test_without_its_embeddings_and_deepstack_an_image_has_no_effect(get_tiny_model, image):
    model = get_tiny_model("qwen3")
    edits = [
        interp.Scale(0, hook="embed", tokens="image"),
        interp.Scale(0, hook="deepstack", layer=[0, 1]),
    ]
    pair = [image, image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)]
    assert_close(*model(pair, PROMPT, interventions=edits, logits_to_keep=1))
    assert not torch.allclose(
        *model(pair, PROMPT, interventions=edits[:1], logits_to_keep=1), atol=1e-2
    )


@torch.no_grad()
def test_occlusion_replaces_a_patch_in_deepstack_too(get_tiny_model, image):
    model = get_tiny_model("qwen3")
    [generation] = model.generate(image, PROMPT, max_new_tokens=1)
    logits, cache = model.run_with_cache(generation, logits_to_keep=2)
    position, means = generation.roles.index("image"), cache.at("image")
    tokens = interp.TokenSelector(positions=[position])
    edits = [interp.Replace(means["hook_embed"][0].mean(0), hook="embed", tokens=tokens)]
    for layer in range(2):
        mean = means[f"blocks.{layer}.hook_deepstack"][0].mean(0)
        edits.append(interp.Replace(mean, hook="deepstack", layer=layer, tokens=tokens))
    expected = (logits - model(generation, interventions=edits, logits_to_keep=2))[0, 0]
    attribution = interp.attribute(model, generation, "occlusion", tokens=0)
    assert_close(attribution.scores["occlusion"][0, position], expected[generation.token_ids[0]])


def test_an_edit_at_a_site_that_the_model_lacks_is_rejected(get_tiny_model):
    with pytest.raises(ValueError, match=r"Qwen3-VL-MoE has no blocks\.1\.mlp\.hook_post"):
        get_tiny_model("qwen3_moe").condition(interp.Scale(0, hook="mlp.post", layer=1))
