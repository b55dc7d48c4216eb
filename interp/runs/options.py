"""The options of functions that support resuming and distributed execution."""

from dataclasses import dataclass, fields
from typing import Annotated, Any, TypedDict

from pydantic import Field, StrictBool, StrictStr

from interp.engine.options import DecodingKwargs, EngineKwargs, GenerateKwargs, Options
from interp.utils.storage import PathLike


@dataclass(frozen=True)
class RunOptions(Options):
    """The keyword arguments of `compare`, the sweeps and activation collection.

    It also has every field of `Options`.

    Args:
        cache_dir: The cache directory. The default is `$INTERP_CACHE`, or else `./cache`.
        store: Whether to read and write cached results.
        ray: True distributes the run over this machine's GPUs, or over the cluster if Ray is
            already connected to one. A string is a cluster's address, such as "auto".

    Raises:
        TypeError: `ray` is neither a bool nor a string.
    """

    cache_dir: PathLike | None = None
    store: bool = True
    ray: Annotated[StrictBool | StrictStr, Field(description="True or a cluster's address")] = False

    def get_output_settings(self) -> dict[str, Any]:
        """Return every option that can affect the output, including those at their defaults.

        Returns:
            The values by option name.
        """
        return {
            field.name: getattr(self, field.name)
            for field in fields(Options)
            if field.name not in EngineKwargs.__optional_keys__
        }

    def get_changed_settings(self) -> dict[str, Any]:
        """Return the output settings that differ from their defaults.

        Returns:
            The values by option name.
        """
        defaults = Options()
        return {
            name: value
            for name, value in self.get_output_settings().items()
            if repr(value) != repr(getattr(defaults, name))
        }


class StorageKwargs(TypedDict, total=False):
    """The fields that `RunOptions` adds to `Options`."""

    cache_dir: PathLike | None
    store: bool
    ray: bool | str


class RunKwargs(GenerateKwargs, StorageKwargs):
    """Every field of `RunOptions`."""


class DecodingRunKwargs(DecodingKwargs, StorageKwargs):
    """The fields of `RunOptions`, for a function that itself selects what is recorded."""
