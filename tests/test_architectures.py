"""The generic adapter matches transformers on unfamiliar architectures, or names why it cannot."""

import pytest
import torch
import transformers as tf
from box_checks import SIZES_AND_MARKS, assert_changed_boxes_contain_mark
from oracle import LAST_LAYER, PROMPT, assert_close, assert_generation_matches
from PIL import Image
from tiny_architectures import SUPPORTED_BUILDERS, build_siglip_llava
from tiny_families import build_gemma3
from tiny_models import build_tiny_smolvlm

import interp
from interp.core.attention_rule import apply_softcap
from interp.interventions.randomization import randomize_edits

FAMILIES_WITHOUT_BOXES = {
    *("aya_vision", "deepseek_vl", "gemma4", "granite4_vision", "idefics2", "llama4", "ovis2")
}


@pytest.fixture(scope="module", params=SUPPORTED_BUILDERS)
def architecture(request):
    return interp.HookedVLM(*SUPPORTED_BUILDERS[request.param]())


@pytest.fixture(scope="module")
def image_pair(images):
    sizes = (130, 60), (70, 100)
    return tuple(
        Image.open(x.path).convert("RGB").resize(y) for x, y in zip(images, sizes, strict=False)
    )


@pytest.mark.slow
def test_a_batch_longer_than_any_window_equals_transformers(architecture, image_pair):
    inputs = [image_pair, image_pair[0], image_pair[0], None]
    prompts = [PROMPT, PROMPT * 3, PROMPT * 2 + " Why?", PROMPT * 3]
    for generation in architecture.generate(inputs, prompts, max_new_tokens=6, record=LAST_LAYER):
        assert_generation_matches(architecture, generation, [])


@pytest.mark.slow
@torch.no_grad()
def test_the_decomposition_sums_to_the_logit(architecture, image_pair):
    logits, cache = architecture.run_with_cache(image_pair[0], PROMPT, logits_to_keep=1)
    stack, token_id = cache.get_full_resid_decomposition(pos_slice=-1), 500
    attributed = cache.logit_attrs(stack, token_id, pos_slice=-1).sum() + architecture.b_U[token_id]
    softcap = architecture.backbone.behavior.logit_softcap
    assert_close(apply_softcap(attributed, softcap), logits[0, -1, token_id])
    terms = cache.decompose_resid(layer=2, mlp_input=True)
    is_parallel = architecture.cfg.family == "aya_vision"
    assert_close(terms.sum(0), cache["resid_pre" if is_parallel else "resid_mid", 2])


@pytest.mark.slow
@torch.no_grad()
def test_the_weights_relate_the_hook_points(architecture):
    _, cache = architecture.run_with_cache(None, PROMPT, logits_to_keep=1)
    block = architecture.blocks[0]
    if not hasattr(block.attn, "hook_k"):
        with pytest.raises(ValueError, match="no W_V: its latent attention"):
            _ = architecture.W_V
        assert_close(
            torch.einsum("bhpk,bkhd->bphd", cache["pattern", 0], cache["v", 0]), cache["z", 0]
        )
    elif hasattr(block, "ln1"):  # Differences between positions cancel the biases.
        inputs = (cache["normalized", 0, "ln1"] * block.ln1.weight).diff(dim=1)
        for hook in "qkv":
            weight = getattr(block.attn, f"W_{hook.upper()}")
            assert_close(cache[hook, 0].diff(dim=1), torch.einsum("bpm,hmd->bphd", inputs, weight))
    if not hasattr(block, "ln1_post"):
        assert_close(cache["result", 0].sum(2).diff(dim=1), cache["attn_out", 0].diff(dim=1))
    if hasattr(block.mlp, "hook_pre_linear"):
        inputs = cache["blocks.0.mlp.hook_in"]
        for hook, weight in (("pre", block.mlp.W_gate), ("pre_linear", block.mlp.W_in)):
            assert_close(
                cache[f"blocks.0.mlp.hook_{hook}"].diff(dim=1), inputs.diff(dim=1) @ weight
            )


@pytest.mark.slow
@torch.no_grad()
def test_hooks_change_only_their_own_activation(architecture):
    def run_with_zeros(name):
        with architecture.hooks([(f"blocks.1.{name}", lambda x, hook: torch.zeros_like(x))]):
            return architecture.run_with_cache(None, PROMPT, logits_to_keep=1)[1]

    _, unedited = architecture.run_with_cache(None, PROMPT, logits_to_keep=1)
    without_values = run_with_zeros("attn.hook_v")
    assert torch.equal(without_values["pattern", 1], unedited["pattern", 1])
    assert not without_values["z", 1].any()
    assert_close(run_with_zeros("attn.hook_pattern")["z", 1], without_values["z", 1])
    without_attention = run_with_zeros("hook_attn_out")
    stack = without_attention.get_full_resid_decomposition(pos_slice=-1)
    assert_close(stack.sum(0), without_attention["resid_post", -1][:, -1])


@pytest.mark.slow
def test_boxes_are_right_or_absent(architecture):
    if architecture.cfg.family in FAMILIES_WITHOUT_BOXES:
        assert not any(architecture.prepare(Image.new("RGB", (64, 64))).boxes)
    else:
        assert_changed_boxes_contain_mark(architecture, *SIZES_AND_MARKS[0])


@pytest.mark.parametrize(
    ("config_name", "reason"),
    [
        ("GPT2Config", "takes no images"),
        ("MllamaConfig", "cross-attention"),
        ("IdeficsConfig", "cross-attention"),
        ("Qwen3_5Config", "recurrent.*linear_attention"),
        ("Gemma3nConfig", "token embeddings into every block"),
        ("Gemma4Config", "token embeddings into every block"),
        ("Florence2Config", "encoder-decoder"),
    ],
)
def test_an_unsupported_config_is_rejected_before_the_weights_load(config_name, reason, tmp_path):
    config = getattr(tf, config_name)()
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"'{config.model_type}' model is not supported.*{reason}"):
        interp.HookedVLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("module_path", "reason"), [("", "the inputs of block 0"), ("layers.1", "outputs unchanged")]
)
def test_an_unknown_multiplier_is_rejected(module_path, reason):
    hf_model, processor = build_tiny_smolvlm()
    module = hf_model.get_decoder().get_submodule(module_path)
    forward = module.forward
    if module_path:
        module.forward = lambda *args, **kwargs: 2 * forward(*args, **kwargs)
    else:
        module.forward = lambda inputs_embeds, **x: forward(inputs_embeds=2 * inputs_embeds, **x)
    with pytest.raises(ValueError, match=f"'idefics3' model is not supported.*{reason}"):
        interp.HookedVLM(hf_model, processor)


def test_scaled_logits_are_rejected():
    hf_model, processor = build_tiny_smolvlm()
    hf_model.register_forward_hook(lambda _, args, output: output.logits.div_(2) is None or output)
    with pytest.raises(ValueError, match="scales or masks the output"):
        interp.HookedVLM(hf_model, processor)


def test_a_difference_in_decode_steps_alone_is_rejected():
    hf_model, processor = build_tiny_smolvlm()

    def shift_cached_keys(module, args, kwargs):
        if kwargs["inputs_embeds"].shape[1] == 1:
            for layer in kwargs["past_key_values"].layers:
                layer.keys = layer.keys.roll(1, -1)

    hf_model.get_decoder().register_forward_pre_hook(shift_cached_keys, with_kwargs=True)
    with pytest.raises(ValueError, match="other outputs than in transformers"):
        interp.HookedVLM(hf_model, processor)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_large_attention_scores_pass_the_load_check_in_16_bits(dtype):
    """Qwen2's first block has query and key biases in the hundreds."""
    hf_model, processor = build_siglip_llava(model_type="qwen2")
    attention = hf_model.get_decoder().layers[0].self_attn
    for projection in (attention.q_proj, attention.k_proj):
        projection.bias.data[3::4] = 200
    assert interp.HookedVLM(hf_model.to(dtype), processor).cfg.dtype == dtype


def test_the_load_check_leaves_the_model_unchanged():
    hf_model, processor = build_gemma3()

    def describe_state():
        attributes = [sorted(vars(module)) for module in hf_model.modules()]
        return (
            attributes,
            hf_model.config.to_dict(),
            hf_model.get_decoder().config._attn_implementation,
            torch.get_rng_state().tolist(),
        )

    expected = describe_state()
    interp.HookedVLM(hf_model, processor)
    assert describe_state() == expected


def test_the_load_check_runs_no_vision_block_and_few_tokens():
    hf_model, processor = build_tiny_smolvlm()
    token_counts = []
    for block in (hf_model.model.vision_model.encoder.layers[0], hf_model.get_decoder().layers[0]):
        block.mlp.register_forward_hook(lambda _, args, x: token_counts.append(x.shape[:2].numel()))
    interp.HookedVLM(hf_model, processor)
    assert token_counts == [7, 1, 1] * 2


def test_a_control_draws_from_the_kv_heads_of_the_edited_block():
    backbone = interp.HookedVLM(*SUPPORTED_BUILDERS["gemma4"]()).backbone
    two_head_edit, one_head_edit = (interp.Scale(0, hook="k", layer=x, units=0) for x in (0, 1))
    assert randomize_edits(backbone, 0, [two_head_edit])[0].units == (1,)
    with pytest.raises(ValueError, match="1 of 1 units"):
        randomize_edits(backbone, 0, [one_head_edit])
