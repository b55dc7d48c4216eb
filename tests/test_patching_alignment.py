"""Patching between sequences of different lengths."""

import pytest
import torch
from oracle import SiteEdit, capture_site, run_oracle, select_positions
from PIL import Image

import interp
from interp.attribution.alignment import align_positions

SOURCE_PROMPT, TARGET_PROMPT = "Is it a very big dog?", "Is it a cat?"


@torch.no_grad()
def test_each_cell_equals_transformers_with_the_aligned_activation(smolvlm, images):
    source = smolvlm.prepare(images[0], SOURCE_PROMPT)
    target = smolvlm.prepare(images[1], TARGET_PROMPT)
    result = interp.patch_activations(
        smolvlm, source, target, lambda x: x[:, 500], by="position", roles="prompt", layers=1
    )
    source_texts, target_texts = smolvlm.to_str_tokens([source, target])
    pairs = {(target_texts[key], source_texts[value]) for key, value in result.alignment.items()}
    assert {pair for pair in pairs if pair[0] != pair[1]} == {(" cat", " dog")}
    activations = capture_site(smolvlm, images[0], SOURCE_PROMPT, "resid_pre", 1)
    for position in (target_texts.index(" it"), target_texts.index(" cat"), len(target) - 1):
        value = activations[result.alignment[position]]
        edit = SiteEdit("resid_pre", [1], value.expand_as, select_positions(position))
        expected = run_oracle(smolvlm, images[1], TARGET_PROMPT, edits=[edit]).logits[0, 500]
        assert result.table.loc[1, position] == pytest.approx(float(expected), abs=1e-3)


def test_positions_outside_a_given_alignment_are_not_patched(smolvlm):
    source, target = smolvlm.prepare(None, SOURCE_PROMPT), smolvlm.prepare(None, TARGET_PROMPT)
    result = interp.patch_activations(
        smolvlm, source, target, (" dog", " cat"), by="position", layers=2, alignment={-1: -1}
    )
    assert result.table.columns[result.table.loc[2] != result.target].tolist() == [len(target) - 1]


def test_patches_of_different_grids_match_by_relative_location(get_tiny_model):
    sizes = (112, 112), (224, 112)
    source, target = (get_tiny_model("qwen").prepare(Image.new("RGB", x), "Hi") for x in sizes)
    alignment = align_positions(source, target)
    assert len(source) != len(target) == len(alignment)
    for target_position, source_position in alignment.items():
        if box := target.boxes[target_position]:
            left, top, right, bottom = source.boxes[source_position]
            assert left <= (box[0] + box[2]) / 4 <= right
            assert top <= (box[1] + box[3]) / 2 <= bottom
