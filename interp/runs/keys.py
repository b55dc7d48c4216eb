"""Cache keys: digests of everything that determines a text.

Every tensor is hashed again on each call, since a weight can be edited in memory without a trace.
"""

import json
import sys
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from torch import nn
from xxhash import xxh3_128_hexdigest

from interp.data.images import get_image_keys, load_image, split_images
from interp.engine.requests import Request
from interp.hooked_vlm.model import HookedVLM
from interp.interventions.base import Hook
from interp.interventions.hashing import ContentHasher, UncacheableError
from interp.runs.options import RunOptions
from interp.utils.storage import hash_values
from interp.utils.user_code import get_defining_packages, is_user_function

KEY_LENGTH = 32
_MODEL_LIBRARIES = {"interp", "peft", "torch", "transformers", "transformer_lens", "sae_lens"}
_PATCHABLE_PACKAGES = ("interp.interventions.", "interp.decoding.", "interp.mitigations.")
_pixel_digests_by_file_checksum: dict[str, str] = {}


class CacheKeyBuilder:
    """Builds keys for a model as it is now. It hashes each tensor once, so use it for one call."""

    def __init__(self, model: HookedVLM) -> None:
        self.model = model
        self._hasher = ContentHasher()
        # A user's code may read these, and the run key covers them.
        self._hasher.add_alias(model, "model")
        for name in ("processor", "tokenizer", "vocabulary", "cfg"):
            self._hasher.add_alias(getattr(model, name), f"model.{name}")

    def build_run_key(self, options: RunOptions, environments: Sequence[dict[str, Any]]) -> str:
        """Return the key of the model, its processor, `options` and the code that runs them.

        Call it after `build_request_keys`, which finds any user's code in the interventions.

        Raises:
            UncacheableError: The model or the decoding method has state that no key covers.
        """
        options_digest = self._hasher.compute_digest(options.get_output_settings())
        model_digest = self._model_digest
        # Ray workers lack this process's patches, and import their own copy of a user's module.
        is_code_unverified = bool(options.ray) and self._hasher.has_user_code
        parts = model_digest, options_digest, _to_json(environments), is_code_unverified
        return hash_values(*parts)[:KEY_LENGTH]

    def build_request_keys(self, requests: Sequence[Request]) -> list[str | UncacheableError]:
        """Return the key of each request's pixels, tokens and interventions, or why it has none."""

        @cache
        def hash_prompt(prompt: str, image_count: int) -> str:
            return hash_values(*self.model.backbone.tokenize(prompt, image_count))

        @cache
        def hash_condition(condition: Any) -> str | UncacheableError:
            if any(isinstance(item, Hook) for item in condition.interventions):
                return UncacheableError("a Hook is a Python function with no key")
            try:
                return self._hasher.compute_digest(condition.interventions)
            except UncacheableError as error:
                return UncacheableError(str(error))  # A traceback would keep the frames alive.

        keys: list[str | UncacheableError] = []
        for request, images in zip(requests, _hash_request_images(requests), strict=True):
            condition = hash_condition(request.condition)
            if isinstance(condition, UncacheableError):
                keys.append(condition)
            else:
                prompt = hash_prompt(request.question, len(images))
                answer = request.continuation, request.tokens and list(request.tokens)
                key = hash_values(images, prompt, answer, condition, request.repeat)
                keys.append(key[:KEY_LENGTH])
        return keys

    @cached_property
    def _model_digest(self) -> str:
        model, processor = self.model, self.model.processor
        if model.has_hooks():
            raise UncacheableError("the model has hooks")
        components = [model.backbone, processor, processor.image_processor]
        for component in components:
            _require_library_code(type(component))
        modules = list(model.hf_model.modules())
        for module in modules:
            _require_library_forward(module)
        config = model.hf_model.config.to_dict()
        return hash_values(
            self._hasher.compute_digest(model.hf_model),
            self._hasher.compute_digest(_find_patched_functions(map(type, modules))),
            [type(component).__name__ for component in components],
            repr(model.backbone.behavior),
            _to_json({**config, "_name_or_path": None, "transformers_version": None}),
            _to_json(processor.to_dict()),
            "\0".join(model.vocabulary.texts).encode(),
            sorted(model.vocabulary.eos_token_ids),
        )


def assign_repeat_indices(requests: Sequence[Request]) -> list[Request]:
    """Set each request's `repeat`, so that it samples the same tokens in any subset of `requests`.

    As in the engine, requests repeat each other if their pixels, prompt, continuation and condition
    are equal, and all the requests of one image file are numbered before those of the next.
    """
    indices_by_image: dict[Hashable, list[int]] = {}
    for index, request in enumerate(requests):
        indices_by_image.setdefault(get_image_keys(request.image), []).append(index)
    image_digests, numbered_requests = _hash_request_images(requests), list(requests)
    counts: Counter[object] = Counter()
    for indices in indices_by_image.values():
        for index in indices:
            request = requests[index]
            content = (
                image_digests[index],
                request.question,
                request.condition,
                request.continuation,
            )
            numbered_requests[index] = replace(request, repeat=counts[content])
            counts[content] += 1
    return numbered_requests


def _hash_request_images(requests: Sequence[Request]) -> list[tuple[str, ...]]:
    """Return the digests of each request's decoded images, reading each distinct image once."""
    request_keys = [get_image_keys(request.image) for request in requests]
    images = {
        key: image
        for request, keys in zip(requests, request_keys, strict=True)
        for key, image in zip(keys, split_images(request.image), strict=True)
    }
    with ThreadPoolExecutor(4) as executor:
        digests = dict(zip(images, executor.map(_hash_image, images, images.values()), strict=True))
    return [tuple(digests[key] for key in keys) for keys in request_keys]


def _hash_image(key: Hashable, image: Any) -> str:
    if not isinstance(key, Path):
        return _hash_pixels(image)
    checksum = xxh3_128_hexdigest(key.read_bytes())  # Far faster than decoding the file again.
    if checksum not in _pixel_digests_by_file_checksum:
        _pixel_digests_by_file_checksum[checksum] = _hash_pixels(image)
    return _pixel_digests_by_file_checksum[checksum]


def _hash_pixels(image: Any) -> str:
    pixels = load_image(image)
    return f"{pixels.size} {xxh3_128_hexdigest(pixels.tobytes())}"


def _find_patched_functions(model_classes: Iterable[type]) -> dict[str, Any]:
    """Return the user's functions that replace globals of the model's or the edits' modules."""
    module_names = {cls.__module__ for cls in model_classes}
    module_names.update(name for name in list(sys.modules) if name.startswith(_PATCHABLE_PACKAGES))
    return {
        f"{module_name}.{name}": value
        for module_name in sorted(module_names & sys.modules.keys())
        for name, value in vars(sys.modules[module_name]).items()
        if is_user_function(value)
    }


def _require_library_forward(module: nn.Module) -> None:
    if "forward" in vars(module) and not hasattr(module, "_hf_hook"):
        raise UncacheableError(f"a {type(module).__name__} has its forward replaced")
    _require_library_code(type(module))
    _require_library_code(type(module).forward)


def _require_library_code(code: Any) -> None:
    if not get_defining_packages(code) <= _MODEL_LIBRARIES:
        raise UncacheableError(f"{code.__qualname__} is Python code")


def _to_json(settings: Any) -> str:
    """The first pass converts keys to strings, so that the second can sort them."""
    return json.dumps(json.loads(json.dumps(settings, default=str)), sort_keys=True)
