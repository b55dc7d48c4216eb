"""Examples as the inputs of activation storage, latent mining and SAE training."""

from pathlib import Path

import pandas as pd
import pytest
from reference import get_token_ids
from tiny_models import build_random_sae

import interp
from interp import Example
from interp.data.images import load_image

OPTIONS = {"max_new_tokens": 4}


@pytest.fixture
def examples(images):
    rows = [
        {"image": images[0].path.read_bytes(), "question": "How many?", "gain": 0.0},
        {"image": images[1].path, "question": "What color?", "gain": 2.0},
        {"image": None, "question": "Say hello.", "gain": 3.0},
    ]
    return interp.load_examples(rows, allow_missing_images=True)


def test_store_runs_each_example_with_its_prompt_and_metadata(smolvlm, examples):
    def build_edit(example):
        return interp.Scale(example.metadata["gain"], hook="mlp_out", layer=0)

    edits = interp.PerExample(build_edit)
    store = interp.store_activations(smolvlm, examples, 1, interventions=edits, **OPTIONS)
    expected = [
        smolvlm.generate([x.image], x.prompt, build_edit(x), **OPTIONS)[0] for x in examples
    ]
    assert get_token_ids(store) == get_token_ids(expected)


def test_embedded_image_has_the_cache_key_of_its_file(smolvlm, images, examples):
    inputs = [examples[0], Example(images[0], examples[0].prompt)]
    first, second = (interp.store_activations(smolvlm, [x], 1, **OPTIONS) for x in inputs)
    assert first.get_path(0) == second.get_path(0)


def test_mentions_of_examples_equal_those_of_their_images(smolvlm, images):
    actual, expected = (
        interp.collect_mentions(smolvlm, inputs, 1, max_new_tokens=24, store=False, **options)
        for inputs, options in (
            ([Example(image, "List objects.") for image in images], {}),
            (images, {"prompt": "List objects."}),
        )
    )
    assert len(expected) and actual.activations.equal(expected.activations)


def test_text_only_examples_get_distinct_image_ids(smolvlm):
    examples = [Example(prompt="One"), Example(prompt="Two")]
    mentions = interp.collect_mentions(
        smolvlm, examples, 1, label=lambda _, tokens: [True] * len(tokens), **OPTIONS
    )
    assert mentions.image_ids.unique().tolist() == [0, 1]


def test_saved_index_finds_embedded_images(smolvlm, images, examples, tmp_path):
    sae = build_random_sae()
    path = interp.index_latents(smolvlm, sae, examples, **OPTIONS).save(tmp_path / "index")
    first, second, third = interp.load_index(path, smolvlm, sae).images
    assert load_image(first).tobytes() == load_image(images[0]).tobytes()
    assert (second, third) == (Path(images[1].path), None)


@pytest.mark.slow
def test_train_sae_holds_out_the_last_examples(smolvlm, examples):
    sae = interp.train_sae(smolvlm, examples, 1, d_sae=32, k=4, progress=False, **OPTIONS)
    assert list(sae.cfg.metadata.report) == ["generated", "all"]


def test_evaluate_sae_generates_from_examples(smolvlm, examples):
    sae, roles = build_random_sae(), ("image", "generated")
    store = interp.store_activations(smolvlm, examples, 1, roles=roles, store=False, **OPTIONS)
    pd.testing.assert_frame_equal(
        interp.evaluate_sae(smolvlm, sae, examples, **OPTIONS),
        interp.evaluate_sae(smolvlm, sae, store),
    )


def test_evaluate_sae_rejects_options_for_generations(smolvlm):
    generations = smolvlm.generate(None, "Hello", record=1, **OPTIONS)
    with pytest.raises(ValueError, match="max_new_tokens"):
        interp.evaluate_sae(smolvlm, build_random_sae(), generations, **OPTIONS)
