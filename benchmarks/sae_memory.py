"""The peak memory of `train_sae` for a number of stored positions.

The decoder has one random block with SmolVLM's tokenizer, and the SAE reads its 2,048 neurons, so
a position takes 8 KiB, as in LLaVA's residual stream in 16 bits. Run one size per process.
"""

import argparse
import random
import tempfile
import threading

import psutil
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

import interp
from interp.sae.train import train_sae

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WORDS = ["dog", "cat", "car", "table", "sky", "tree", "red", "blue"]
WORDS_PER_TEXT = 250
SAMPLING_INTERVAL_SECONDS = 0.002


def build_model():
    config = AutoConfig.from_pretrained(SMOLVLM)
    sizes = {"hidden_size": 36, "head_dim": 4, "intermediate_size": 2048}
    config.text_config.update({**sizes, "num_hidden_layers": 1})
    config.vision_config.num_hidden_layers = 1
    torch.manual_seed(0)
    hf_model = AutoModelForImageTextToText.from_config(config, dtype="float32")
    return interp.HookedVLM(hf_model, AutoProcessor.from_pretrained(SMOLVLM))


def measure_peak_increase(function):
    """Return the peak resident memory during `function`, minus that before it, in bytes."""
    process, is_finished = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def sample_memory():
        while not is_finished.wait(SAMPLING_INTERVAL_SECONDS):
            samples.append(process.memory_info().rss)

    threading.Thread(target=sample_memory, daemon=True).start()
    function()
    is_finished.set()
    return max(samples) - samples[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_count", type=int, help=f"each has {WORDS_PER_TEXT} positions")
    model, rng = build_model(), random.Random(0)
    examples = [
        interp.Example(None, " ".join(rng.choices(WORDS, k=WORDS_PER_TEXT)))
        for _ in range(parser.parse_args().text_count)
    ]
    with tempfile.TemporaryDirectory() as directory:
        options = {"hook": "mlp.post", "roles": "prompt", "max_new_tokens": 1, "progress": False}
        recipe = {"d_sae": 64, "k": 8, "epochs": 1, "held_out": 0}
        increase = measure_peak_increase(
            lambda: train_sae(
                model, examples, 0, cache_dir=directory, batch_size=16, **options, **recipe
            )
        )
    position_count = len(examples) * WORDS_PER_TEXT
    print(
        f"{position_count} positions, {position_count * 8 / 1024:.0f} MiB stored: "
        f"the peak is {increase / 2**20:.0f} MiB above the start"
    )


if __name__ == "__main__":
    main()
