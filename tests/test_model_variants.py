"""Transcoders, 16-bit weights and other departures from the plain float32 model."""

from copy import deepcopy

import pytest
import torch
from oracle import (
    LAST_LAYER,
    PROMPT,
    SiteEdit,
    assert_close,
    assert_generation_matches,
    run_oracle,
    select_roles,
)
from PIL import Image
from tiny_models import build_ssl, build_tiny_smolvlm

import interp

NON_SYSTEM_ROLES = select_roles("image", "prompt", "generated")
OPTIONS = {"max_new_tokens": 4, "record": LAST_LAYER}


@torch.no_grad()
def test_float16_steering_is_accurate_when_the_squared_norm_overflows(llava, images):
    """Llama's residual stream has channels in the thousands; float16 overflows above 256 ** 2."""
    hf_model = deepcopy(llava.hf_model)
    hf_model.get_decoder().embed_tokens.weight.mul_(1000)
    reference = interp.HookedVLM(hf_model, llava.processor)
    half = interp.HookedVLM(deepcopy(hf_model).half(), llava.processor)
    [output] = half.generate(images[0], interventions=build_ssl(), max_new_tokens=4, record=3)
    expected = reference.run_with_cache(output)[1]["resid_post", 3][0, -len(output.token_ids) :]
    assert expected.norm(dim=-1).min() > 256
    assert (output.holding(3) - expected).norm() < 0.01 * expected.norm()


def test_an_image_that_the_processor_rejects_is_named(get_tiny_model, tmp_path):
    Image.new("RGB", (313, 1)).save(path := tmp_path / "divider.png")
    with pytest.raises(ValueError, match=r"divider\.png"):
        get_tiny_model("qwen").generate([Image.new("RGB", (64, 64)), path], max_new_tokens=1)


def test_patching_a_bfloat16_model_scores_float32_logits(images):
    hf_model, processor = build_tiny_smolvlm()
    model, scored_logits = interp.HookedVLM(hf_model.bfloat16(), processor), []

    def read_logit(logits):
        scored_logits.append(logits)
        return logits[:, 300]

    source, target = (model.prepare(image, PROMPT) for image in images[:2])
    interp.patch_activations(model, source, target, read_logit, point="z", by="head", layers=1)
    logits = torch.cat(scored_logits)
    assert logits.dtype == torch.float32
    assert (logits != logits.bfloat16().float()).float().mean() > 0.9


def test_a_transcoder_reads_its_input_site_and_writes_its_output_site(smolvlm, images):
    from sae_lens import Transcoder, TranscoderConfig
    from sae_lens.saes.sae import SAEMetadata

    torch.manual_seed(0)
    metadata = SAEMetadata(
        hook_name="blocks.1.ln2.hook_normalized", hook_name_out="blocks.1.hook_mlp_out"
    )
    config = TranscoderConfig(
        d_in=32, d_sae=64, d_out=32, apply_b_dec_to_input=False, metadata=metadata
    )
    transcoder = Transcoder(config)
    for parameter in transcoder.parameters():
        parameter.data.normal_(std=0.2)
    inputs = []

    def capture(activation):
        inputs.append(activation)
        return activation

    edits = [
        SiteEdit("ln2.normalized", [1], capture),
        SiteEdit("mlp_out", [1], lambda _: transcoder(inputs[-1]), NON_SYSTEM_ROLES),
    ]
    with smolvlm.saes(transcoder):
        generations = smolvlm.generate(images[:2], [PROMPT, "Hi"], **OPTIONS)
        logits = smolvlm(generations[0])
    assert_generation_matches(smolvlm, generations[1], edits)
    expected = assert_generation_matches(smolvlm, generations[0], edits)
    assert_close(logits[0, -len(expected.logits) :], expected.logits)


def test_an_sae_fitted_on_mlp_out_is_ablated_at_mlp_out(smolvlm, images):
    with torch.no_grad():
        _, cache = smolvlm.run_with_cache(images[0], PROMPT, names_filter="blocks.1.hook_mlp_out")
    sae = interp.fit_sae(cache, 1, d_sae=16, k=8, epochs=2, tokens_per_step=32, progress=False)
    latents = list(range(8))
    [generation] = smolvlm.generate(images[:1], PROMPT, interp.Ablate(sae, latents), **OPTIONS)

    def ablate(activation):
        values = sae.encode(activation)
        remaining_values = values.index_fill(1, torch.tensor(latents), 0)
        return activation + sae.decode(remaining_values) - sae.decode(values)

    assert_generation_matches(
        smolvlm, generation, [SiteEdit("mlp_out", [1], ablate, NON_SYSTEM_ROLES)]
    )


@pytest.mark.parametrize("decoding", [interp.Greedy(), interp.Beam(2)], ids=["greedy", "beam"])
def test_first_logits_are_read_at_the_first_token_that_is_not_whitespace(smolvlm, images, decoding):
    [newline_id] = smolvlm.tokenizer.encode("\n", add_special_tokens=False)
    length = len(smolvlm.prepare(images[0], PROMPT))
    rows = [[]] + [
        [
            interp.Replace(
                99.0,
                hook="logits",
                units=[newline_id],
                tokens=interp.TokenSelector(positions=positions),
            )
        ]
        for positions in ([-1], [-1, length])
    ]
    candidate_ids = [300, 4000]
    generations = smolvlm.generate(
        [images[0]] * 3,
        PROMPT,
        rows,
        max_new_tokens=5,
        first_logits=candidate_ids,
        decoding=decoding,
    )
    for newline_count, generation in enumerate(generations):
        assert generation.token_ids[:newline_count] == [newline_id] * newline_count
        index = next(
            i for i, x in enumerate(generation.token_ids) if smolvlm.tokenizer.decode(x).strip()
        )
        logits = run_oracle(smolvlm, images[0], PROMPT, generation.token_ids).logits
        assert_close(torch.tensor(generation.first_logits), logits[index, candidate_ids])


def test_the_pope_margin_is_read_after_a_leading_newline(smolvlm, images):
    [newline_id] = smolvlm.tokenizer.encode("\n", add_special_tokens=False)
    last_token = interp.TokenSelector(positions=-1)
    conditions = {
        "newline": interp.Replace(99.0, hook="logits", units=newline_id, tokens=last_token)
    }
    questions = {"random": interp.pope_questions(images, "random")[:2]}
    result = interp.ask_pope(smolvlm, images, conditions, questions, max_new_tokens=3)
    yes_ids, no_ids = smolvlm.vocabulary.yes_and_no_ids
    answers = result.answers.query("condition == 'newline'")
    assert len(answers) == 2
    for row in answers.itertuples():
        logits = run_oracle(smolvlm, images[row.image_id], row.question, [newline_id]).logits[1]
        assert smolvlm.tokenizer.decode(logits.argmax()).strip()
        expected = logits[yes_ids].logsumexp(0) - logits[no_ids].logsumexp(0)
        assert row.margin == pytest.approx(float(expected), abs=1e-3)
