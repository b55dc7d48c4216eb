"""Record the environment of a run."""

from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from typing import Any

_LIBRARIES = ("interp", "torch", "transformers", "transformer_lens", "sae_lens", "pillow")


def get_environment_metadata() -> dict[str, Any]:
    """Return the current time and the library versions."""
    return {
        "made": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {name: _get_version(name) for name in _LIBRARIES},
    }


def _get_version(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:  # A checkout can be imported without being installed.
        return None
