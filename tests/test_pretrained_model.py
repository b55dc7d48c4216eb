"""Equivalence and newline tests with SmolVLM-256M's pretrained weights."""

import re

import pytest
import torch
from reference import build_hf_inputs, get_token_ids, run_hf_generate
from tiny_models import build_ssl

import interp


@torch.no_grad()
def test_logits_equal_transformers(pretrained_model, images):
    expected = pretrained_model.hf_model(
        **build_hf_inputs(pretrained_model, images[0], "What is on the table?")
    ).logits
    logits, _ = pretrained_model.run_with_cache(images[0], "What is on the table?")
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_a_steered_batch_with_mixed_prompts_matches_a_reference_hook(pretrained_model, coco):
    steer = build_ssl(layer=15, gamma=0.4, width=pretrained_model.cfg.d_model)
    requests = [
        (coco[0], interp.CAPTION_PROMPT, None),
        (coco[0], interp.CAPTION_PROMPT, steer),
        (coco[0], "Is there a dog in the image?", steer.reverse()),
        (coco[1], "What colours do you see?", steer.replace_layer(3)),
    ]
    images, prompts, steers = zip(*requests, strict=True)
    outputs = pretrained_model.generate(
        images,
        prompts,
        [[request_steer] if request_steer else [] for request_steer in steers],
        max_new_tokens=24,
    )
    assert get_token_ids(outputs) == [
        run_hf_generate(pretrained_model, image, prompt, 24, request_steer)
        for image, prompt, request_steer in requests
    ]
    assert outputs[0].text != outputs[1].text


@pytest.fixture(scope="module")
def newline_result(pretrained_model, images):
    conditions = {"skip": interp.SkipNewline(), "break": interp.ParagraphBreak(after=1)}
    return interp.compare(pretrained_model, images[:1], conditions, max_new_tokens=130, store=False)


def test_skip_newline_removes_the_paragraph_breaks(newline_result):
    baseline, skipped, _ = newline_result.captions["caption"]
    assert "\n" in baseline
    assert "\n" not in skipped


def test_paragraph_break_follows_the_first_sentence(newline_result):
    baseline, _, forced = newline_result.captions["caption"]
    assert forced.startswith(baseline.split(".")[0] + ".\n\n")


def test_a_result_records_the_commit_of_a_hub_model(newline_result):
    assert re.fullmatch("[0-9a-f]{40}", newline_result.settings["revision"])
