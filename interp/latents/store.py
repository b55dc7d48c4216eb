"""Store generations and their activations on disk, in one safetensors file per image."""

import json
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any, Unpack, overload

import psutil
from jaxtyping import Float
from safetensors import safe_open
from torch import Tensor

from interp.backbones.prompts import Box
from interp.core.hook_sites import RecordKey, get_record_key, get_recorded_name, resolve_hook_name
from interp.core.tokens import CAPTION_PROMPT, NON_SYSTEM_ROLES, Role, normalize_roles
from interp.data.arguments import ExampleInputs
from interp.engine.options import Options
from interp.engine.requests import Generation, Request
from interp.hooked_vlm.arguments import Prompts, build_prefill_requests
from interp.hooked_vlm.model import HookedVLM
from interp.hooked_vlm.request_runner import validate_requests
from interp.interventions.base import Interventions
from interp.runs.execution import iter_generations, keep_connected
from interp.runs.keys import CacheKeyBuilder, assign_repeat_indices
from interp.runs.options import DecodingRunKwargs, RunOptions
from interp.runs.records import describe_request, deserialize_generation, serialize_generation
from interp.runs.resume import build_keys, describe_stored_run
from interp.runs.verification import verify_stored_results
from interp.utils.storage import get_cache_directory, write_atomically
from interp.utils.tensor_files import FORMAT, InvalidFileError, read_tensor_file, write_tensor_file
from interp.utils.validation import validate_integer

_HEADER_KEY = "interp"
_MAX_MEMORY_FRACTION = 0.5
"""The fraction of available memory that may hold activations when the disk cannot."""


class ActivationStore(Sequence[Generation]):
    """A sequence of recorded generations, each read from disk when it is indexed.

    Create one with `store_activations`. A slice is also an `ActivationStore`.

    Args:
        directory: The directory of the files.
        keys: The cache key of each generation, which is also the stem of its file name.
        requests: The request of each generation.
        options: The options of the run, including the recorded layer and roles.
    """

    def __init__(
        self, directory: Path, keys: list[str], requests: list[Request], options: Options
    ) -> None:
        self.directory = directory
        self.layer: RecordKey = options.record  # type: ignore[assignment]
        """The key of `Generation.activations`: a layer, or the name of another hook point."""
        self.roles = normalize_roles(options.record_roles)
        self.keys = keys
        self.requests = requests
        self._options = options
        self._file_directory = directory
        self._generations_in_memory: dict[str, Generation] = {}
        self._parent: ActivationStore | None = None
        """A slice keeps its parent, and so the parent's temporary directory, alive."""

    def __len__(self) -> int:
        return len(self.keys)

    def __repr__(self) -> str:
        site = self.layer if isinstance(self.layer, str) else f"layer {self.layer}"
        return f"ActivationStore({len(self)} texts, {site}, in {self.directory})"

    @property
    def hook_name(self) -> str:
        """The full name of the stored hook point."""
        return get_recorded_name(self.layer)

    @overload
    def __getitem__(self, index: int) -> Generation: ...
    @overload
    def __getitem__(self, index: slice) -> "ActivationStore": ...
    def __getitem__(self, index: int | slice) -> "Generation | ActivationStore":
        if isinstance(index, slice):
            subset = copy(self)
            subset.keys, subset.requests = self.keys[index], self.requests[index]
            subset._parent = self
            return subset
        if self.keys[index] in self._generations_in_memory:
            return self._generations_in_memory[self.keys[index]]
        try:
            record, tensors = read_tensor_file(self.get_path(index), _HEADER_KEY)
        except (InvalidFileError, FileNotFoundError) as error:
            raise ValueError(
                f"{self.get_path(index)} is corrupt or missing: {error}. Repeat the call that "
                "created this store, which recomputes it."
            ) from None
        activations = {self.layer: tensors["states"]}
        return deserialize_generation(record, self.requests[index], self._options, activations)

    def get_path(self, index: int) -> Path:
        """Return the path of a generation's safetensors file.

        Args:
            index: The generation's index in this store.

        Returns:
            The path. The file may not exist if writing it failed.
        """
        return self._file_directory / f"{self.keys[index]}.safetensors"

    def read_rows(
        self, index: int, row_slices: Iterable[slice]
    ) -> list[Float[Tensor, "pos width"]]:
        """Read some rows of a generation's activations, without loading or checking the rest.

        Args:
            index: The generation's index in this store.
            row_slices: The rows to read.

        Returns:
            The rows of each slice.
        """
        if generation := self._generations_in_memory.get(self.keys[index]):
            return [generation.activations[self.layer][rows] for rows in row_slices]
        with safe_open(self.get_path(index), "pt") as file:
            states = file.get_slice("states")
            return [states[rows].clone() for rows in row_slices]

    def _read_origins(self) -> dict[int, str]:
        """Read every file in full, and return the origin of each intact one by its index."""
        origins = {}
        for index, key in enumerate(self.keys):
            try:
                record, _ = read_tensor_file(self.get_path(index), _HEADER_KEY)
            except (InvalidFileError, OSError):
                continue
            if record.get("request") == key:
                origins[index] = record["origin"]
        return origins

    def _add_generation(
        self, index: int, generation: Generation, origin: str, remaining_count: int
    ) -> None:
        """Write the generation. If that fails, keep it in memory, provided that the rest fit."""
        states, key = generation.activations[self.layer], self.keys[index]
        record = {
            "request": key,
            "origin": origin,
            **describe_request(self.requests[index]),
            **serialize_generation(generation),
        }
        try:
            write_tensor_file(self.get_path(index), _HEADER_KEY, record, {"states": states})
        except OSError as error:
            if not self._generations_in_memory:
                _validate_memory(states.nbytes * remaining_count, error)
                warnings.warn(
                    f"The run continues in memory, but cannot be resumed. Cannot write to "
                    f"{self._file_directory}: {error}. Free some space, or pass a writable "
                    "cache_dir.",
                    stacklevel=1,
                )
            self._generations_in_memory[key] = generation


RecordingInputs = ExampleInputs | ActivationStore | Iterable[Generation]
"""Images or examples to generate from, or texts that are already generated."""


def store_activations(
    model: HookedVLM,
    images: ExampleInputs,
    layer: int | None = None,
    *,
    hook: str = "resid_post",
    roles: str | Iterable[str] = NON_SYSTEM_ROLES,
    prompt: Prompts = CAPTION_PROMPT,
    interventions: Interventions = None,
    **options: Unpack[DecodingRunKwargs],
) -> ActivationStore:
    """Caption the images, and keep the activations of one hook point in the cache directory.

    Images that are stored already, for the same weights, code and settings, are not run again. A
    run that has no key, or has `store=False`, is kept only while the store is referenced.

    Args:
        model: The model to run.
        images: The images or examples, as in `generate`.
        layer: The block, unless `hook` is a full name or has no layers.
        hook: The hook point: a short name, such as "mlp_out", "z", "vision.resid_post" or
            "projector.out", or a full name.
        roles: The roles of the positions that are kept. The vision tower and the projector keep
            every patch.
        prompt: The prompt of each input that has none.
        interventions: The interventions for every image.
        **options: The fields of `interp.RunOptions`.

    Returns:
        A generation for each image, read from disk on access.

    Raises:
        ValueError: `images` is empty, or the model has no such `layer` or `hook`.
        OSError: The activations do not fit on the disk.
    """
    key = resolve_record_key(model, hook, layer)
    run_options = RunOptions(record=key, record_roles=normalize_roles(roles), **options)
    return _fill_store(model, _build_requests(model, images, prompt, interventions), run_options)


def resolve_record_key(model: HookedVLM, hook: str, layer: int | None) -> RecordKey:
    """Return the value of `record=` for a hook point, or raise ValueError if the model lacks it."""
    if layer is not None and not hook.startswith("vision"):
        layer = validate_integer("layer", layer, high=model.cfg.n_layers - 1)
    if (name := resolve_hook_name(hook, layer)) not in model.backbone.hook_sites:
        raise ValueError(f"The model has no {name}. model.hook_names() lists its hook points.")
    return get_record_key(name)


def _fill_store(model: HookedVLM, requests: list[Request], options: RunOptions) -> ActivationStore:
    validate_requests(model, requests, options)
    with keep_connected(options):
        store = _open_store(model, requests, options)
        valid_indices, origin = verify_stored_results(
            model, requests, options, store._read_origins(), store.__getitem__
        )
        missing_indices = sorted(set(range(len(store))) - set(valid_indices))
        outputs = iter_generations(model, [requests[index] for index in missing_indices], options)
        for finished_count, (missing_index, generation) in enumerate(outputs, 1):
            index = missing_indices[missing_index]
            remaining_count = len(missing_indices) - finished_count
            store._add_generation(index, generation, origin, remaining_count)
            if finished_count == 1 and not store._generations_in_memory:
                _validate_disk_space(store.get_path(index), remaining_count)
    return store


def _open_store(model: HookedVLM, requests: list[Request], options: RunOptions) -> ActivationStore:
    root = get_cache_directory(options.cache_dir).absolute() / "activations"
    run_key, keys = (
        build_keys(CacheKeyBuilder(model), requests, options) if options.store else (None, [])
    )
    if not (run_key and all(keys)):
        directory = _create_temporary_directory(root)
        store = ActivationStore(directory, list(map(str, range(len(requests)))), requests, options)
    else:
        store = ActivationStore(root / run_key, list(map(str, keys)), requests, options)
        metadata = {**describe_stored_run(model, options), "format": FORMAT}
        try:
            write_atomically(store.directory / "about.json", json.dumps(metadata).encode())
        except OSError:  # The stored files stay readable, and SAE checkpoints need a directory.
            store.directory = _create_temporary_directory(None)
        else:
            return store
    weakref.finalize(store, shutil.rmtree, store.directory, ignore_errors=True)
    return store


def _create_temporary_directory(parent: Path | None) -> Path:
    """Create it in `parent` if that is writable, or else in the system's temporary directory."""
    if parent:
        with suppress(OSError):
            parent.mkdir(parents=True, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix="scratch-", dir=parent))
    return Path(tempfile.mkdtemp(prefix="interp-"))


def prepare_recorded_generations(
    model: HookedVLM,
    images: RecordingInputs,
    layer: RecordKey,
    roles: Sequence[Role],
    prompt: Prompts,
    options: Mapping[str, Any],
    store: bool,
    max_new_tokens: int = RunOptions.max_new_tokens,
) -> tuple[list[Request], Iterator[tuple[int, Generation]]]:
    """Return the requests, and an iterator of indexed generations that recorded `layer`.

    `store` and `max_new_tokens` are defaults for `options`. Generations that did not record `layer`
    are run again with their own tokens.
    """
    inputs: Any = list(images) if isinstance(images, Iterator) else images
    is_generated = isinstance(inputs, ActivationStore) or (
        isinstance(inputs, list | tuple) and any(isinstance(x, Generation) for x in inputs)
    )
    decoding_options = options.keys() & RunOptions().get_output_settings().keys()
    if is_generated and (decoding_options or prompt != CAPTION_PROMPT):
        raise ValueError(
            "images is an ActivationStore or generations, whose texts are already generated. Omit "
            f"prompt and the options; got prompt={prompt!r} and options {sorted(decoding_options)}."
        )
    if not isinstance(layer, str):
        layer = validate_integer("layer", layer, high=model.cfg.n_layers - 1)
    options = {"store": store, "max_new_tokens": max_new_tokens, **options}
    run_options = RunOptions(record=layer, record_roles=normalize_roles(roles), **options)
    if isinstance(inputs, ActivationStore):
        if inputs.layer != layer:
            raise ValueError(
                f"Layer {layer} was not recorded: the store holds {inputs.hook_name}, not "
                f"{get_recorded_name(layer)}. Pass that layer and hook to store_activations."
            )
        return inputs.requests, enumerate(inputs)
    if not is_generated:
        requests = _build_requests(model, inputs, prompt, None)
    else:
        requests = build_prefill_requests(model, inputs, None, None, None)
        if all(layer in x.activations and set(roles) <= set(x.recorded_roles) for x in inputs):
            return requests, enumerate(inputs)

    def iter_outputs() -> Iterator[tuple[int, Generation]]:  # Callers first check the requests.
        if run_options.store:
            yield from enumerate(_fill_store(model, requests, run_options))
        else:
            yield from iter_generations(model, requests, run_options)

    return requests, iter_outputs()


def _build_requests(
    model: HookedVLM, images: ExampleInputs, prompt: Prompts, interventions: Interventions
) -> list[Request]:
    if not (requests := model.requests(images, prompt, interventions)):
        raise ValueError("images is empty. Pass at least one image.")
    return assign_repeat_indices(requests)


def get_token_states(
    generation: Generation, layer: RecordKey, roles: Sequence[Role]
) -> tuple[list[int], Float[Tensor, "pos width"]]:
    """Return the positions with these roles, and their states.

    Position 0 is omitted: it is an attention sink, whose state has an outlying norm. In the vision
    tower and the projector, a position is the index of a patch, and has the role `image`.
    """
    if layer in generation.patch_boxes:
        states = generation.activations[layer][: None if Role.IMAGE in roles else 0]
        return list(range(len(states))), states
    positions = [index for index, role in enumerate(generation.roles) if index and role in roles]
    return positions, generation.get_activations(layer, positions)


def get_position_boxes(generation: Generation, layer: RecordKey) -> list[Box | None]:
    """Return the box of each position that `get_token_states` can return for the prompt."""
    return generation.patch_boxes.get(str(layer), generation.boxes)


def _validate_disk_space(first_file: Path, remaining_count: int) -> None:
    required_bytes = first_file.stat().st_size * remaining_count
    if required_bytes > (free_bytes := shutil.disk_usage(first_file.parent).free):
        raise OSError(
            f"The activations need about {required_bytes / 1e9:.1f} GB, and {first_file.parent} "
            f"has {free_bytes / 1e9:.1f} GB free. Use fewer images or roles, or another cache_dir."
        )


def _validate_memory(required_bytes: int, write_error: OSError) -> None:
    if required_bytes > _MAX_MEMORY_FRACTION * psutil.virtual_memory().available:
        raise OSError(
            f"Cannot write the activations ({write_error}), and the remaining "
            f"{required_bytes / 1e9:.1f} GB do not fit in memory. Free some space, or pass a "
            "writable cache_dir."
        ) from None
