"""Convert generations to and from JSON-compatible records."""

from pathlib import Path
from typing import Any

from torch import Tensor

from interp.backbones.chat import describe_prompt
from interp.core.hook_sites import RecordKey
from interp.core.tokens import Role, normalize_roles
from interp.data.images import get_image_keys
from interp.engine.options import Options
from interp.engine.requests import Generation, Request

Record = dict[str, Any]
_ROLES = {str(role): role for role in Role}
_FIELDS = ("text", "token_ids", "ended", "first_logits", "prompt_ids", "roles", "boxes", "logprobs")


def serialize_generation(generation: Generation) -> Record:
    """Return the fields that the request does not determine, except activations."""
    record = {name: getattr(generation, name) for name in _FIELDS}
    return record | {"patch_boxes": generation.patch_boxes} if generation.patch_boxes else record


def describe_request(request: Request) -> Record:
    """Return what identifies a record in an export. An image is named without its directory."""
    return {
        "images": [
            key.name if isinstance(key, Path) else None for key in get_image_keys(request.image)
        ],
        "prompt": describe_prompt(request.question),
        **({"continuation": request.continuation} if request.continuation else {}),
        "interventions": list(map(repr, request.condition.interventions)),
    }


def deserialize_generation(
    record: Record, request: Request, options: Options, activations: dict[RecordKey, Tensor]
) -> Generation:
    """Rebuild a generation from its record, request, options and activations."""
    return Generation(
        text=record["text"],
        token_ids=record["token_ids"],
        ended=record["ended"],
        image=request.image,
        prompt=request.question,
        interventions=request.condition.interventions,
        decoding=options.decoding,
        first_logits=record["first_logits"],
        prompt_ids=tuple(record["prompt_ids"]),
        roles=tuple(map(_ROLES.__getitem__, record["roles"])),
        activations=activations,
        recorded_roles=normalize_roles(options.record_roles),
        boxes=[box and tuple(box) for box in record["boxes"]],
        logprobs=record.get("logprobs"),  # Format 1 has none.
        patch_boxes={
            name: [box and tuple(box) for box in boxes]
            for name, boxes in record.get("patch_boxes", {}).items()
        },
    )
