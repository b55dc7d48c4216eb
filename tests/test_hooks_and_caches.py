"""Role-aware hooks, generation caches, SAE splicing, and agreement with TransformerBridge."""

import copy

import pytest
import torch
from reference import build_hf_inputs
from tiny_models import N_LAYERS, build_random_sae, build_ssl, get_kv_bytes
from torch.testing import assert_close

import interp

TOLERANCES = {"atol": 1e-3, "rtol": 1e-3}
SAE_LATENTS = "blocks.1.hook_resid_post.hook_sae_acts_post"
SHARED_POINTS = [
    *(f"hook_{name}" for name in ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out")),
    *(f"attn.hook_{name}" for name in ("q", "k", "v", "z", "pattern")),
    "mlp.hook_post",
    "ln1.hook_scale",
    "ln2.hook_scale",
]


pytestmark = pytest.mark.usefixtures("disable_gradients")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["smolvlm", "llava", "bakllava", "llava_next", "onevision", "qwen"]
)
def test_activations_agree_with_transformer_bridge(get_tiny_model, images, name):
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    if name == "qwen":
        pytest.importorskip("torchvision", reason="the bridge requires it for this family")
    model = get_tiny_model(name)
    hf_model = copy.deepcopy(model.hf_model)
    hf_model.set_attn_implementation("eager")
    bridge = build_bridge_from_module(hf_model, type(hf_model).__name__, hf_config=hf_model.config)
    inputs = dict(build_hf_inputs(model, images[0], "Hi"))
    logits, expected_cache = bridge.run_with_cache(inputs.pop("input_ids"), **inputs)
    actual = model.run_with_cache(images[0], "Hi")
    assert_close(actual[0], logits, **TOLERANCES)
    for point in SHARED_POINTS:
        key = f"blocks.2.{point}"
        assert_close({key: actual[1][key]}, {key: expected_cache[key]}, **TOLERANCES)


def test_a_hook_reads_the_roles_and_ids_of_each_batch_row(smolvlm, images):
    observed_rows = []

    def record_rows(x, hook):
        assert hook.at("image").shape == hook.token_ids.shape == x.shape[:2]
        observed_rows.extend(
            zip(hook.positions.tolist(), hook.token_ids.tolist(), hook.roles, strict=True)
        )

    with smolvlm.hooks([("blocks.1.hook_mlp_out", record_rows)]):
        outputs = smolvlm.generate([images[0], None], ["Hi", "Why not?"], max_new_tokens=4)
    expected = [
        triple
        for sequence in map(smolvlm.prepare, outputs)
        for triple in zip(
            range(len(sequence) - 1), sequence.token_ids, sequence.roles, strict=False
        )
    ]
    assert sorted(triple for row in observed_rows for triple in zip(*row, strict=True)) == sorted(
        expected
    )


def test_role_selection_outside_the_decoder_raises(smolvlm, images):
    hook = ("projector.hook_out", lambda x, hook: x[hook.at("image")])
    with pytest.raises(ValueError, match="decoder only"):
        smolvlm.run_with_hooks(images[0], fwd_hooks=[hook])


@pytest.mark.slow
@pytest.mark.parametrize("kv_block_count", [1000, 5 * N_LAYERS])
def test_a_generation_cache_equals_a_replay(smolvlm, images, kv_block_count, monkeypatch):
    monkeypatch.setattr(smolvlm.vocabulary, "eos_token_ids", frozenset())
    outputs, caches = smolvlm.generate_with_cache(
        images[:2],
        ["Hi", "Why not?"],
        [[build_ssl()], []],
        names_filter=lambda name: name.startswith(("blocks.2.", "ln_final", "projector")),
        roles=["image", "generated"],
        max_new_tokens=60,
        kv_bytes=get_kv_bytes(smolvlm, kv_block_count),
    )
    for output, cache in zip(outputs, caches, strict=True):
        replay = smolvlm.run_with_cache(output)[1].at(["image", "generated"])
        assert len(cache) == 22
        assert_close(dict(cache.items()), {name: replay[name] for name in cache}, **TOLERANCES)
        assert cache.at("generated").token_ids == output.token_ids
        assert cache.at("image")["pattern", 2].shape == (1, 4, 64, len(output.roles))
        assert all(cache.at("image").boxes)


def test_a_cache_without_a_batch_axis_supports_role_selection(smolvlm, images):
    batched, unbatched = (
        smolvlm.run_with_cache(images[0], remove_batch_dim=remove)[1] for remove in (False, True)
    )
    for key in (("pattern", 1), ("q", 1), "embed"):
        assert torch.equal(unbatched.at("prompt")[key], batched.at("prompt")[key][0])


def test_selecting_an_absent_role_raises(smolvlm, images):
    _, cache = smolvlm.run_with_cache(images[0], names_filter="hook_embed")
    with pytest.raises(ValueError, match="no generated position"):
        cache.at("generated")


def test_attention_caches_that_exceed_memory_are_rejected(smolvlm, images, monkeypatch):
    monkeypatch.setattr("interp.utils.memory.get_available_memory", lambda device: 0)
    with pytest.raises(MemoryError, match="names_filter"):
        smolvlm.run_with_cache(images[0], continuation=[5] * 1900)


def test_masking_every_attention_key_raises(smolvlm, images):
    hook = ("blocks.0.attn.hook_attn_scores", lambda x, hook: x - torch.inf)
    with pytest.raises(FloatingPointError, match="at least one key"):
        smolvlm.run_with_hooks(images[0], fwd_hooks=[hook])


def test_a_prepared_prompt_is_reencoded_under_vision_hooks(smolvlm, images):
    prompt, hook = smolvlm.prepare(images[0]), ("projector.hook_out", lambda x, hook: -x)
    baseline = smolvlm(prompt)
    assert not torch.allclose(smolvlm.run_with_hooks(prompt, fwd_hooks=[hook]), baseline)
    assert torch.equal(smolvlm(prompt), baseline)


def test_knockout_zeroes_only_the_selected_attention_weights(smolvlm, images):
    knockout = interp.Knockout("generated", "image", layer=[1, 2], heads=3)
    _, cache = smolvlm.run_with_cache(images[0], continuation=[5, 6], interventions=knockout)
    is_image = torch.tensor([role == "image" for role in cache.roles])
    is_masked = torch.stack(
        [cache["pattern", layer][0, :, -3:, is_image].sum(-1) == 0 for layer in range(4)]
    )
    assert is_masked.nonzero().tolist() == [[layer, 3, pos] for layer in (1, 2) for pos in (1, 2)]


def test_knockout_supports_layer_sweeps(smolvlm, images):
    knockout = interp.Knockout("generated", "image", layer=[1, 2], heads=3)
    table = interp.sweep_layers(smolvlm, images[:1], knockout, [0, 1], max_new_tokens=2).table
    assert table["layer"].tolist()[1:] == [0, 1]


def test_a_full_knockout_makes_logits_independent_of_the_image(smolvlm, images):
    knockout = interp.Knockout(queries=["system", "prompt", "generated"])
    assert_close(*(smolvlm(image, interventions=knockout)[0, -1] for image in images[:2]))
    assert not torch.allclose(*(smolvlm(image)[0, -1] for image in images[:2]), atol=1e-2)


def test_an_attached_sae_equals_the_splice_intervention(smolvlm, images):
    sae = build_random_sae()
    with smolvlm.saes(sae):
        logits = smolvlm.run_with_cache(images[0])[0]
        assert_close(smolvlm(images[0]), logits, **TOLERANCES)
    assert_close(logits, smolvlm(images[0], interventions=interp.Splice(sae)), **TOLERANCES)
    assert not torch.allclose(logits, smolvlm(images[0]), atol=1e-2)


def test_an_sae_with_an_error_term_caches_latents_and_preserves_logits(smolvlm, images):
    sae = build_random_sae()
    baseline, baseline_cache = smolvlm.run_with_cache(images[0])
    with smolvlm.saes(sae, use_error_term=True):
        logits, cache = smolvlm.run_with_cache(images[0])
    assert_close(logits, baseline, **TOLERANCES)
    assert_close(cache[SAE_LATENTS], sae.encode(baseline_cache["resid_post", 1]), **TOLERANCES)


def test_a_hook_on_sae_latents_equals_the_clamp_intervention(smolvlm, images):
    def clamp_latent(latents, hook):
        latents[..., 3] = 9

    sae = build_random_sae()
    with smolvlm.saes(sae, use_error_term=True):
        logits = smolvlm.run_with_hooks(images[0], fwd_hooks=[(SAE_LATENTS, clamp_latent)])
    assert_close(logits, smolvlm(images[0], interventions=interp.Clamp(sae, 3, 9)), **TOLERANCES)


def test_sae_hook_points_are_removed_on_exit(smolvlm):
    names = smolvlm.hook_names()
    with smolvlm.saes(build_random_sae()):
        assert SAE_LATENTS in smolvlm.hook_names()
    assert smolvlm.hook_names() == names


def test_the_lens_reads_image_positions(smolvlm, images):
    lens = interp.logit_lens(smolvlm, images[0], roles="image", layers=[1, 3], top_k=2)
    states = smolvlm.run_with_cache(images[0])[1].at("image")["resid_post", 1][0]
    assert torch.equal(lens.top_ids[0], smolvlm.backbone.unembed(states).topk(2).indices)
    assert len(lens.table) == 128
    assert lens.table["box"].notna().all()
    assert "<image>" not in lens._repr_html_()


def test_to_single_token_uses_in_sentence_text(model):
    ids = model.tokenizer.encode("A dog.", add_special_tokens=False)
    assert [model.to_single_token(text) for text in (" dog", ".")] == ids[1:]


def test_to_single_token_rejects_several_tokens(model):
    with pytest.raises(ValueError, match="not one token"):
        model.to_single_token(" hippopotamuses")
