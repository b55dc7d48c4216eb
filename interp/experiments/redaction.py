"""Remove directories, which often contain a user name, from what a result saves or displays."""

import re
from collections.abc import Iterable, Mapping
from pathlib import PureWindowsPath
from typing import Any

_PATH_START = r"(?:(?:~\w*|\.\.|file://)?/|[A-Za-z]:[\\/]|\\\\\w)"
_PATH = re.compile(
    rf"""
    \A {_PATH_START} (?=.*[\\/]) (?:(?!\ *\+|,\ ).)+    # At the start, where it may have spaces.
    | (?<=['"]) {_PATH_START} [^'"\n]+ (?=['"])         # Quoted, as in a repr.
    | (?<=[\s=(+\[]) {_PATH_START} [^\s'",+)/]+ [\\/] [^\s'",+)]+
    """,
    re.VERBOSE,
)
_HUB_CACHE_DIRECTORY = re.compile(r"models--([^\\/]+)")
_TEXT_SETTINGS = frozenset({"prompt", "template", "chat_template", "suffix"})


def redact_paths(value: Any) -> Any:
    """Return a copy of JSON-like `value` with each absolute path reduced to its last component.

    A path in the Hugging Face cache becomes the repository id. Prompts and templates are unchanged.
    """
    if isinstance(value, Mapping):
        return {
            name: value[key] if key in _TEXT_SETTINGS else redact_paths(value[key])
            for key, name in redact_names(value).items()
        }
    if isinstance(value, list | tuple):
        return list(map(redact_paths, value))
    return _PATH.sub(_shorten_path, value) if isinstance(value, str) else value


def redact_names(names: Iterable[Any]) -> dict[Any, Any]:
    """Map each name to its redacted form, with a numeric suffix where two would be equal."""
    redacted = {name: redact_paths(name) if isinstance(name, str) else name for name in names}
    used_names = {name for name, new_name in redacted.items() if name == new_name}
    for name, new_name in redacted.items():
        if name != new_name:
            count = 1
            while redacted[name] in used_names:
                count += 1
                redacted[name] = f"{new_name} ({count})"
            used_names.add(redacted[name])
    return redacted


def redact_columns(
    columns: Mapping[str, Mapping[str, Any]], names: Mapping[str, str]
) -> dict[str, dict[str, Any]]:
    """Redact each condition's table columns, keeping the values of a column distinct.

    Args:
        columns: The additional columns of each condition.
        names: The redacted name of each condition, which also applies to the column `of`.
    """
    replacements: dict[str, Mapping[str, str]] = {"of": names}
    for key in {key for row in columns.values() for key in row} - {"of", *_TEXT_SETTINGS}:
        values = (row.get(key) for row in columns.values())
        replacements[key] = redact_names(value for value in values if isinstance(value, str))
    return {
        names[name]: {
            key: replacements.get(key, {}).get(value, value) if isinstance(value, str) else value
            for key, value in row.items()
        }
        for name, row in columns.items()
    }


def _shorten_path(match: re.Match[str]) -> str:
    if repository := _HUB_CACHE_DIRECTORY.search(match[0]):
        return repository[1].replace("--", "/")
    return PureWindowsPath(match[0]).name or match[0]  # Windows paths accept both separators.
