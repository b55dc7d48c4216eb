"""TransformerLens's weights, token conversions and forward arguments, against transformers."""

import pytest
import torch
from oracle import HEAD_WIDTH, LAST_LAYER, PROMPT, SiteEdit, assert_close, capture_site, run_oracle
from reference import build_hf_inputs
from tiny_models import build_tiny_smolvlm

import interp

WEIGHT_NAMES = {"attn": ["W_Q", "W_K", "W_V", "W_O"], "mlp": ["W_in", "W_gate", "W_out"]}


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def frozen_model():
    hf_model, processor = build_tiny_smolvlm()
    return interp.HookedVLM(hf_model.requires_grad_(False), processor)


def test_to_string_inverts_to_tokens(model):
    tokens = model.to_tokens("A dog sleeps.")
    assert tokens.ndim == 2
    assert tokens[0, 0] == model.tokenizer.bos_token_id
    assert tokens[:, 1:].equal(model.to_tokens("A dog sleeps.", prepend_bos=False))
    assert model.to_string(tokens[0, 1:]) == "A dog sleeps."
    assert model.to_string(tokens[:, 1:]) == ["A dog sleeps."]


def test_to_tokens_pads_a_list_as_the_tokenizer_does(smolvlm):
    texts, options = ["A dog sleeps here.", "Hi"], {"padding_side": "left"}
    expected = smolvlm.tokenizer(texts, padding=True, add_special_tokens=False, **options)
    assert smolvlm.to_tokens(texts, prepend_bos=False, **options).tolist() == expected["input_ids"]


def test_to_str_tokens_takes_text_ids_and_prompts(smolvlm, images):
    assert smolvlm.to_str_tokens("A dog", prepend_bos=False) == ["A", " dog"]
    assert smolvlm.to_str_tokens(["A", " dog"], prepend_bos=False) == [["A"], [" dog"]]
    assert smolvlm.to_str_tokens([smolvlm.to_single_token(" dog")]) == [" dog"]
    texts = smolvlm.to_str_tokens(sequence := smolvlm.prepare(images[0], "A dog"))
    assert list(map(smolvlm.to_single_token, texts)) == list(sequence.token_ids)


@pytest.mark.parametrize("name", ["smolvlm", "qwen", "fuyu"])
def test_weights_map_transformers_activations_to_each_other(get_tiny_model, images, name):
    model = get_tiny_model(name)
    site = {
        hook: capture_site(model, images[0], PROMPT, hook, 1)
        for hook in ("q", "k", "v", "z", "attn_out", "mlp.in", "mlp.pre", "mlp.post", "mlp_out")
    }
    normed = model.blocks[1].ln1(capture_site(model, images[0], PROMPT, "resid_pre", 1))
    pairs = [
        (torch.einsum("pm,hmd->phd", normed, getattr(model, f"W_{x.upper()}")[1]), site[x])
        for x in "qkv"
    ]
    pairs += [
        (torch.einsum("phd,hdm->pm", site["z"], model.W_O[1]), site["attn_out"]),
        (site["mlp.in"] @ (model.W_in if name == "fuyu" else model.W_gate)[1], site["mlp.pre"]),
        (site["mlp.post"] @ model.W_out[1], site["mlp_out"]),
    ]
    for actual, expected in pairs:  # Differences between positions have no bias.
        assert_close(actual.diff(dim=0), expected.diff(dim=0))


def test_one_layer_of_stacked_weights_is_a_view(smolvlm):
    weight = smolvlm.hf_model.get_decoder().layers[2].self_attn.q_proj.weight
    assert smolvlm.W_Q.shape == (4, 4, 32, HEAD_WIDTH)
    assert smolvlm.W_Q[2].data_ptr() == smolvlm.W_Q[-2, 0].data_ptr() == weight.data_ptr()


def test_stacked_weights_behave_as_a_tensor(smolvlm):
    for module, names in WEIGHT_NAMES.items():
        for name in names:
            expected = torch.stack([getattr(getattr(x, module), name) for x in smolvlm.blocks])
            assert_close(getattr(smolvlm, name), expected)
            assert_close(getattr(smolvlm, name)[1:, 0] * 2, expected[1:, 0] * 2)
            assert_close(
                torch.einsum("l...->l", getattr(smolvlm, name)), expected.flatten(1).sum(1)
            )
            assert repr(getattr(smolvlm, name)) == repr(expected)


def test_mlp_points_equal_transformers_activations(smolvlm, images):
    _, cache = smolvlm.run_with_cache(images[0], PROMPT)
    assert_close(cache["in", 1, "mlp"][0], capture_site(smolvlm, images[0], PROMPT, "mlp.in", 1))
    assert_close(cache["pre", 1][0], capture_site(smolvlm, images[0], PROMPT, "mlp.pre", 1))
    assert_close(cache["pre_linear", 1], cache["in", 1, "mlp"] @ smolvlm.W_in[1])


def test_head_results_sum_to_the_attention_output(smolvlm, images):
    name = "blocks.1.attn.hook_result"
    results = smolvlm.run_with_cache(images[0], PROMPT, names_filter=name)[1][name]
    assert_close(results[0].sum(1), capture_site(smolvlm, images[0], PROMPT, "attn_out", 1))
    assert_close(smolvlm.run_with_cache(images[0], PROMPT)[1]["result", 1], results)


def test_a_hook_on_a_head_result_ablates_the_head(smolvlm, images):
    def zero_head(result, hook):
        result[:, :, 2] = 0

    with smolvlm.hooks([("blocks.1.attn.hook_result", zero_head)]):
        [generation] = smolvlm.generate(images[0], PROMPT, max_new_tokens=3, record=LAST_LAYER)
        logits = smolvlm(generation)
    edits = [SiteEdit("z", [1], torch.zeros_like, units=[2])]
    expected = run_oracle(smolvlm, images[0], PROMPT, generation.token_ids, edits)
    assert_close(generation.activations[LAST_LAYER], expected.states)
    assert_close(logits[0, -1], expected.logits[-1])


@pytest.mark.parametrize("layer", [0, 2, -1])
def test_stop_at_layer_returns_the_input_of_that_block(smolvlm, images, layer):
    resid, cache = smolvlm.run_with_cache(images[0], PROMPT, stop_at_layer=layer)
    assert_close(resid[0], capture_site(smolvlm, images[0], PROMPT, "resid_pre", layer))
    assert f"blocks.{layer % 4}.hook_attn_out" not in cache


def test_stop_at_layer_zero_leaves_out_deepstack_features(get_tiny_model, images):
    resid, cache = get_tiny_model("qwen3").run_with_cache(images[0], PROMPT, stop_at_layer=0)
    assert resid.shape[-1] == 32
    assert resid.equal(cache["embed"])


@pytest.mark.parametrize("edit", [[], [interp.Scale(2, hook="logits")]], ids=["none", "logits"])
def test_a_chunked_batch_keeps_the_last_logits(smolvlm, images, monkeypatch, edit):
    arguments = [images[0], None, images[1]], [PROMPT, "Hi", "Hi"]
    expected = smolvlm(*arguments, interventions=edit)[:, -12:]
    monkeypatch.setattr("interp.hooked_vlm.forward_pass.MAX_CHUNK_TOKENS", 200)
    assert_close(smolvlm(*arguments, interventions=edit, logits_to_keep=12), expected)


def compute_reference_gradients(model, image, modules, get_metric):
    outputs = []

    def keep_output(module, args, output):
        outputs.append(output.requires_grad_())

    handles = [module.register_forward_hook(keep_output) for module in modules]
    with torch.enable_grad():
        metric = get_metric(model.hf_model(**build_hf_inputs(model, image, PROMPT)).logits)
    for handle in handles:
        handle.remove()
    return torch.autograd.grad(metric, outputs)


def test_incl_bwd_caches_transformers_gradients_with_frozen_weights(frozen_model, images):
    model = frozen_model
    modules = {
        "vision_blocks.1.hook_mlp_out": model.vision_blocks[1].module.mlp,
        "blocks.1.mlp.hook_pre": model.blocks[1].module.mlp.gate_proj,
        "blocks.2.hook_resid_post": model.blocks[2].module,
    }

    def get_metric(logits):
        return logits[0, -1, 500]

    _, cache = model.run_with_cache(
        images[0], PROMPT, names_filter=list(modules), incl_bwd=True, metric=get_metric
    )
    gradients = compute_reference_gradients(model, images[0], modules.values(), get_metric)
    for name, expected in zip(modules, gradients, strict=True):
        assert expected.abs().max() > 1e-3
        assert_close(cache[f"{name}_grad"], expected, atol=1e-5)


def test_incl_bwd_defaults_to_the_loss_of_the_prompt_at_every_point(smolvlm, frozen_model, images):
    _, cache = smolvlm.run_with_cache(images[0], PROMPT, incl_bwd=True)
    is_scored = torch.tensor([role == "prompt" for role in cache.roles[1:]])
    labels = torch.tensor(cache.token_ids[1:])[is_scored]
    [expected] = compute_reference_gradients(
        frozen_model,
        images[0],
        [frozen_model.blocks[0].module.mlp],
        lambda logits: torch.nn.functional.cross_entropy(logits[0, :-1][is_scored], labels),
    )
    assert_close(cache["blocks.0.hook_mlp_out_grad"], expected, atol=1e-5)
    assert all(cache[name].any() for name in cache if name.endswith("_grad"))


def test_backward_hooks_run_with_frozen_weights(frozen_model, images):
    gradients = []
    hooks = [("blocks.1.hook_resid_post", lambda gradient, hook: gradients.append(gradient))]
    with torch.enable_grad(), frozen_model.hooks(bwd_hooks=hooks):
        frozen_model(images[0], PROMPT)[0, -1, 500].backward()
    expected = compute_reference_gradients(
        frozen_model, images[0], [frozen_model.blocks[1].module], lambda x: x[0, -1, 500]
    )
    assert_close(tuple(gradients), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop_at_layer": 5}, "stop_at_layer 5 is out of range"),
        ({"metric": torch.sum}, "Pass incl_bwd=True"),
        ({"incl_bwd": True, "metric": torch.exp}, "must return one number"),
        ({"incl_bwd": True, "stop_at_layer": 1}, "needs all logits"),
    ],
)
def test_invalid_forward_arguments_raise(smolvlm, options, message):
    with pytest.raises(ValueError, match=message):
        smolvlm.run_with_cache(None, "Hi", **options)
