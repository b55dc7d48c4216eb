"""Reuse an image's features across forward passes, while the encoder is unchanged."""

import sys
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import batched
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from interp.backbones.base import Backbone
from interp.backbones.prompts import ProcessedImage
from interp.forward.feature_cache import MAX_CACHE_BYTES, EncodeImages, FeatureCache
from interp.utils.grouping import group_by
from interp.utils.storage import hash_values
from interp.utils.tensor_files import compute_tensor_checksum, view_as_bytes
from interp.utils.user_code import has_torch_hooks, is_dense, is_user_function

_CHECKSUM_CHUNK_SIZE = 1 << 22
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_SETTING_TYPES = (int, float, str, list, tuple, dict, set)


class VerifiedFeatureCache(FeatureCache):
    """A `FeatureCache` that lasts across forward passes, for images without vision edits.

    A weight can be changed in memory without a trace, so each call verifies a digest of the
    encoder. If there is none, only the images of one call share features.
    """

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(MAX_CACHE_BYTES)
        self._backbone = backbone
        self._encoder_digest: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_features": OrderedDict()}

    def encode(self, images: Iterable[ProcessedImage], encode_images: EncodeImages) -> None:
        if not (pending := [image for image in images if image.features is None]):
            return
        digest = compute_encoder_digest(self._backbone)
        if digest is None or digest != self._encoder_digest:
            self.clear()
        self._encoder_digest = digest
        super().encode(pending, encode_images)
        if digest is None:
            self.clear()


def compute_encoder_digest(backbone: Backbone) -> str | None:
    """Return a digest of the weights and settings outside the decoder.

    Return None if they do not determine the features: with a torch hook, the user's code, training
    mode, or weights that are quantized or offloaded.
    """
    model = backbone.hf_model
    excluded = {*backbone.decoder.modules(), *model.get_output_embeddings().modules()}
    modules = [module for module in model.modules() if module not in excluded]
    attributes = [
        (name, value)
        for module in modules
        for name, value in (*vars(module).items(), *module._parameters.items())
        if name not in _MODULE_INTERNALS
    ]
    attributes += [item for module in modules for item in module._buffers.items()]
    tensors = [value for _, value in attributes if isinstance(value, Tensor)]
    classes = list(map(type, modules))
    if (
        has_torch_hooks(model)
        or any(module.training or "forward" in vars(module) for module in modules)
        or any(tensor.is_meta or not is_dense(tensor) for tensor in tensors)
        or any(is_user_function(value) for _, value in attributes if callable(value))
        or any(map(_has_user_code, {base for cls in set(classes) for base in cls.__mro__}))
    ):
        return None
    device_type = backbone.device.type
    return hash_values(
        repr(classes),
        repr([item for item in attributes if isinstance(item[1], _SETTING_TYPES)]),
        repr(model.config.to_dict()),
        repr([(tensor.device, tensor.dtype, tensor.shape) for tensor in tensors]),
        torch.is_autocast_enabled(device_type) and str(torch.get_autocast_dtype(device_type)),
        [
            list(map(compute_tensor_checksum, group))
            if group[0].is_cpu
            else compute_device_checksums(group)
            for group in group_by(tensors, lambda tensor: tensor.device)
        ],
    )


def compute_device_checksums(tensors: Sequence[Tensor]) -> list[int]:
    """Return checksums of the bytes of `tensors`, without copying those to the host.

    Each is a dot product, modulo 2**64, of a chunk's 32-bit words with fixed random numbers.
    """
    device, checksums = tensors[0].device, []
    multipliers = torch.empty(_CHECKSUM_CHUNK_SIZE, dtype=torch.int64, device=device)
    multipliers.random_(generator=torch.Generator(device).manual_seed(0))
    for group in batched(tensors, 32):
        content = torch.cat(list(map(view_as_bytes, group)))
        words = F.pad(content, (0, -len(content) % 4)).view(torch.int32)
        checksums += [(x * multipliers[: len(x)]).sum() for x in words.split(len(multipliers))]
    return torch.stack(checksums).tolist()


def _has_user_code(cls: type) -> bool:
    """Whether the user wrote a method of `cls`, or a function of the transformers file of `cls`."""
    members = list(vars(cls).values())
    if cls.__module__.startswith("transformers.models."):
        members += vars(sys.modules[cls.__module__]).values()
    return any(map(is_user_function, members))
