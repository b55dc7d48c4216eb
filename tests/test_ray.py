"""The parts of distributed execution that need no cluster."""

from contextlib import nullcontext

import pytest
import torch
from tiny_models import build_tiny_smolvlm, quantize_layer

import interp

pytest.importorskip("ray")

from interp.runs.cluster import split_into_shards
from interp.runs.serialization import deserialize_object, serialize_object
from interp.runs.worker import Worker, WorkerRestartedError


@pytest.mark.slow
def test_every_family_round_trips_through_serialization(family, images):
    expected = family(images[0])
    components = family.hf_model, family.processor, family.backbone.template
    deserialized = interp.HookedVLM(*deserialize_object(serialize_object(components), "cpu"))
    assert torch.equal(deserialized(images[0]), expected)


def test_shards_keep_the_requests_of_an_image_together(smolvlm, images):
    shards = split_into_shards(smolvlm.requests([*images, *images]), worker_count=2)
    assert list(map(sorted, shards)) == [[0, 2, 4, 5, 7, 9], [1, 3, 6, 8]]


def test_restarted_worker_does_not_report_its_shard_as_complete():
    with pytest.raises(WorkerRestartedError):
        Worker(torch.get_num_threads(), "cpu").run_until_output()


@pytest.mark.parametrize(
    "modify_model",
    [
        lambda model, layer: model.hooks([("blocks.0.hook_resid_post", lambda x, hook: x)]),
        lambda model, layer: layer.register_forward_hook(lambda *_: None),
        lambda model, layer: nullcontext(quantize_layer(layer)),
    ],
    ids=["hook point", "torch hook", "quantized"],
)
def test_model_that_cannot_be_serialized_is_rejected(images, modify_model):
    model = interp.HookedVLM(*build_tiny_smolvlm())
    layer = model.backbone.decoder.layers[0].mlp.down_proj
    with modify_model(model, layer), pytest.raises(ValueError, match="cannot be sent"):
        interp.compare(model, images, {}, ray=True, store=False)
