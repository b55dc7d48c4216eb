"""Time scoring and indexing with an SAE of the published size, against chunked `sae.encode`.

The SAE has 131,072 latents of width 4,096 and k = 256, with random weights.
"""

from functools import partial
from types import SimpleNamespace

import torch
from floor import measure_time_and_memory
from sae_lens import TopKSAE, TopKSAEConfig

import interp
from interp.latents.examples import Examples

SEQUENCE_LENGTH = 256
sae = TopKSAE(TopKSAEConfig(d_in=4096, d_sae=131_072, k=256))


@torch.no_grad()
def encode_chunks(states):
    for chunk in states.split(128):
        sae.encode(chunk)


def score_latents(states):
    indices = torch.arange(len(states))
    interp.score_latents(sae, interp.Mentions(states, indices % 2, indices // 8))


def index_latents(states):
    """Run the per-generation step of `interp.index_latents`, without a model."""
    examples, roles = Examples.empty(sae.cfg.d_sae, 10), (interp.Role.IMAGE, interp.Role.GENERATED)
    for generation_index, sequence_states in enumerate(states.split(SEQUENCE_LENGTH)):
        generation = SimpleNamespace(
            roles=[
                interp.Role.SYSTEM,
                *[role for role in roles for _ in range(SEQUENCE_LENGTH // 2)],
            ],
            recorded_roles=roles,
            prompt_ids=[0] * (SEQUENCE_LENGTH + 1),
            token_ids=[],
            boxes=[(0, 0, 1, 1)] * (SEQUENCE_LENGTH + 1),
            states=lambda *_, sequence_states=sequence_states: sequence_states,
        )
        examples.add(sae, 0, generation_index, generation)


for token_count in (512, 5120):
    states = torch.randn(token_count, sae.cfg.d_in)
    for function in (encode_chunks, score_latents, index_latents):
        seconds, peak_bytes = measure_time_and_memory(partial(function, states))
        print(
            f"{function.__name__} {token_count}: {token_count / seconds:.0f} tokens/s, "
            f"{peak_bytes / 1e6:.0f} MB",
            flush=True,
        )
