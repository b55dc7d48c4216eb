"""Transcoders in edits, evaluation and the index, and the layout of Gemma Scope 2."""

import json
from contextlib import ExitStack

import pytest
import torch
from oracle import (
    SiteEdit,
    assert_close,
    assert_generation_matches,
    assert_replay_matches,
    generate_cases,
    run_oracle,
    select_roles,
)
from sae_lens import SAE, SkipTranscoder, SkipTranscoderConfig
from sae_lens.loading import pretrained_sae_loaders
from safetensors.torch import save_file
from tiny_models import D_MODEL
from torch.utils._python_dispatch import TorchDispatchMode

import interp
from interp.attention.cpu_paged import CPUKVCache
from interp.engine.model_runner import ModelRunner

INPUT_NAME, OUTPUT_NAME = "blocks.1.mlp.hook_in", "blocks.1.hook_mlp_out"
NON_SYSTEM_ROLES = select_roles("image", "prompt", "generated")
GEMMA_MODULES = {
    "resid_post": ["output"],
    "attn_out": ["self_attn.o_proj.input"],
    "mlp_out": ["post_feedforward_layernorm.output"],
    "transcoder": ["pre_feedforward_layernorm.output", "post_feedforward_layernorm.output"],
}

pytestmark = pytest.mark.usefixtures("disable_gradients")


def build_transcoder(input_name=INPUT_NAME, output_name=OUTPUT_NAME):
    torch.manual_seed(0)
    sizes = {"d_in": D_MODEL, "d_sae": 16, "d_out": D_MODEL}
    transcoder = SkipTranscoder(SkipTranscoderConfig(**sizes, apply_b_dec_to_input=False))
    for parameter in transcoder.parameters():
        parameter.data.normal_(std=0.2)
    transcoder.cfg.metadata.hook_name = input_name
    transcoder.cfg.metadata.hook_name_out = output_name
    return transcoder


def build_cases(transcoder):
    """Map a name to an intervention and to the oracle's edits for it."""

    def build_edits(function, mask=NON_SYSTEM_ROLES):
        inputs = []
        return [
            SiteEdit("mlp.in", [1], lambda x: inputs.append(x) or x),
            SiteEdit("mlp_out", [1], lambda x: function(inputs[-1], x), mask),
        ]

    def clamp(latents, value):
        directions = transcoder.W_dec[latents]
        return lambda inputs, x: x + (value - transcoder.encode(inputs)[..., latents]) @ directions

    return {
        "none": ([], []),
        "splice": ([interp.Splice(transcoder)], build_edits(lambda x, _: transcoder(x))),
        "joint": ([interp.Ablate(transcoder, [3, 5])], build_edits(clamp([3, 5], 0))),
        "batched": (
            [interp.Clamp(transcoder, [1, 2], 4.0, roles="generated")],
            build_edits(clamp([1, 2], 4), select_roles("generated")),
        ),
        "gated": (
            [interp.Gated(interp.Ablate(transcoder, 3), probe=torch.ones(D_MODEL), threshold=-1e9)],
            build_edits(clamp([3], 0)),
        ),
    }


def write_gemma_scope(root, kind, width=D_MODEL):
    """Write random weights in the files that sae_lens's `gemma_3` loader reads."""
    torch.manual_seed(0)
    is_transcoder = kind == "transcoder"
    directory = root / kind / f"layer_1_width_16k_l0_medium{'_affine' * is_transcoder}"
    directory.mkdir(parents=True)
    shapes = {"w_enc": (width, 16), "w_dec": (16, width), "b_enc": (16,), "b_dec": (width,)}
    shapes |= {"affine_skip_connection": (width, width)} if is_transcoder else {}
    weights = {name: 0.3 * torch.randn(shape) for name, shape in shapes.items()}
    save_file({**weights, "threshold": torch.rand(16) / 4}, directory / "params.safetensors")
    modules = [f"model.layers.1.{module}" for module in GEMMA_MODULES[kind]]
    config = {
        "architecture": "jump_relu",
        "model_name": "google/gemma-3-4b-it",
        "affine_connection": is_transcoder,
        "hf_hook_point_in": modules[0],
        "hf_hook_point_out": modules[-1],
    }
    (directory / "config.json").write_text(json.dumps(config))
    return directory, shapes


def test_transcoder_edits_in_one_batch_match_the_oracle(model, images):
    cases = build_cases(build_transcoder())
    for name, generation in generate_cases(model, images[0], cases).items():
        expected = assert_generation_matches(model, generation, cases[name][1])
        assert_replay_matches(model, generation, expected)


def test_a_padded_step_with_transcoder_edits_can_be_captured(smolvlm, images, monkeypatch):
    conditions = [interventions for interventions, _ in build_cases(build_transcoder()).values()][
        1:
    ]

    def generate(compile):
        outputs = smolvlm.generate(
            [images[0]] * 4, "Hi", conditions, max_new_tokens=4, compile=compile
        )
        return [output.token_ids for output in outputs]

    assert generate(True) == generate(False)
    names, decode = set(), ModelRunner._decode

    class RecordOperators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.add(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    def record_decode(*arguments):
        with RecordOperators():
            return decode(*arguments)

    monkeypatch.setattr(CPUKVCache, "compute_output", lambda self, attention: attention.queries)
    monkeypatch.setattr(ModelRunner, "_decode", record_decode)
    generate(True)
    assert "relu" in names
    assert not names & {"_local_scalar_dense", "lift_fresh", "nonzero", "equal"}


def test_a_saved_transcoder_edit_is_equal_after_loading(tmp_path):
    ablation = interp.Ablate(build_transcoder(), [3, 5])
    interp.save_interventions(ablation, tmp_path / "ablation")
    assert list(interp.load_interventions(tmp_path / "ablation")) == [ablation]


def test_a_transcoder_is_evaluated_against_its_output_site(smolvlm, images):
    transcoder = build_transcoder()
    [generation] = smolvlm.generate(images[0], max_new_tokens=4, record=[INPUT_NAME, OUTPUT_NAME])
    inputs, targets = (generation.at(name, "image") for name in (INPUT_NAME, OUTPUT_NAME))
    error = (transcoder(inputs) - targets).square().sum()
    expected = 100 * (1 - error / (targets - targets.mean(0)).square().sum())
    report = interp.evaluate_sae(smolvlm, transcoder, images[:1], max_new_tokens=4)
    assert report.loc["image", "explained_variance"] == pytest.approx(float(expected), rel=1e-3)


def test_a_transcoder_is_indexed_at_its_input_site(smolvlm, images):
    transcoder = build_transcoder()
    [generation] = smolvlm.generate(images[0], max_new_tokens=4, record=INPUT_NAME)
    expected = transcoder.encode(generation.at(INPUT_NAME, ["image", "prompt", "generated"]))
    index = interp.index_latents(smolvlm, transcoder, images[:1], max_new_tokens=4)
    assert_close(index.table["peak"].tolist(), expected.amax(0).tolist())


@pytest.mark.parametrize(
    ("input_name", "output_name", "message"),
    [
        (INPUT_NAME, None, "needs both hook points"),
        (INPUT_NAME, "blocks.2.hook_mlp_out", "same decoder block"),
        (OUTPUT_NAME, INPUT_NAME, "earlier site"),
        ("blocks.1.mlp.hook_post", OUTPUT_NAME, "input width"),
        (INPUT_NAME, "blocks.1.mlp.hook_post", "output width"),
    ],
)
def test_a_transcoder_that_does_not_fit_is_rejected(smolvlm, input_name, output_name, message):
    with pytest.raises(ValueError, match=message):
        smolvlm.generate(None, "Hi", interp.Splice(build_transcoder(input_name, output_name)))


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize("kind", GEMMA_MODULES)
def test_a_gemma_scope_directory_loads_as_sae_lens_loads_the_release(
    tmp_path, monkeypatch, kind, has_config
):
    directory, shapes = write_gemma_scope(tmp_path, kind)
    monkeypatch.setattr(
        pretrained_sae_loaders,
        "hf_hub_download",
        lambda repo_id, filename, subfolder="", **_: tmp_path / subfolder / filename,
    )
    monkeypatch.setattr(pretrained_sae_loaders, "get_safetensors_tensor_shapes", lambda *_: shapes)
    sae_id = directory.relative_to(tmp_path).as_posix()
    converter = pretrained_sae_loaders.gemma_3_sae_huggingface_loader
    expected = SAE.from_pretrained("local/copy", sae_id, converter=converter)
    if not has_config:
        (directory / "config.json").unlink()
    actual, inputs = interp.load_sae(tmp_path, sae_id), torch.randn(5, D_MODEL)
    assert type(actual) is type(expected)
    assert (actual.cfg.device, actual.device.type) == ("cpu", "cpu")
    for name in ("hook_name", "hook_name_out"):
        assert getattr(actual.cfg.metadata, name) == getattr(expected.cfg.metadata, name)
    expected.turn_off_forward_pass_hook_z_reshaping()
    assert_close(actual(inputs), expected(inputs))


def test_a_cross_layer_transcoder_is_rejected():
    with pytest.raises(ValueError, match="cross-layer"):
        interp.load_sae("mntss-gemma-2-2b-2.5m-clt-as-per-layer", "layer_0")


@pytest.mark.slow
@pytest.mark.parametrize("kind", GEMMA_MODULES)
def test_a_gemma_scope_sae_acts_on_the_modules_that_it_names(
    get_tiny_model, images, tmp_path, kind
):
    model = get_tiny_model("gemma3")
    width = model.cfg.n_heads * model.cfg.d_head if kind == "attn_out" else D_MODEL
    sae = interp.load_sae(write_gemma_scope(tmp_path, kind, width)[0])
    [generation] = model.generate(
        images[0],
        "Hi",
        interp.Splice(sae, tokens=interp.TokenSelector()),
        max_new_tokens=3,
        record=3,
    )
    block, inputs = model.hf_model.get_decoder().layers[1], []
    with ExitStack() as stack:
        if kind == "attn_out":
            hook = block.self_attn.o_proj.register_forward_pre_hook(lambda _, args: sae(args[0]))
        elif kind == "transcoder":
            norm = block.pre_feedforward_layernorm
            stack.enter_context(norm.register_forward_hook(lambda *x: inputs.append(x[2])))
            hook = block.post_feedforward_layernorm.register_forward_hook(lambda *_: sae(inputs[0]))
        else:
            module = block if kind == "resid_post" else block.post_feedforward_layernorm
            hook = module.register_forward_hook(lambda _, args, output: sae(output))
        stack.enter_context(hook)
        expected = run_oracle(model, images[0], "Hi", generation.token_ids)
    assert_close(generation.activations[3], expected.states)
    index = interp.index_latents(model, sae, images[:1], max_new_tokens=3)
    assert len(index.promoted(int(index.table["peak"].idxmax()))) == 10


@pytest.mark.slow
def test_an_sae_of_a_module_before_the_output_norm_is_rejected(get_tiny_model, smolvlm, tmp_path):
    (directory := tmp_path / "layers.1.mlp").mkdir()
    (directory / "cfg.json").write_text(json.dumps({"d_in": D_MODEL, "num_latents": 8, "k": 2}))
    weights = {"encoder.weight": torch.randn(8, D_MODEL), "W_dec": torch.randn(8, D_MODEL)}
    save_file(weights, directory / "sae.safetensors")
    sae = interp.load_sae(directory)
    smolvlm(None, "Hi", interventions=interp.Ablate(sae, 0))
    gemma = get_tiny_model("gemma3")
    with pytest.raises(ValueError, match="normalizes that output"):
        gemma(None, "Hi", interventions=interp.Ablate(sae, 0))
    with pytest.raises(ValueError, match="normalizes that output"), gemma.saes(sae):
        pass
