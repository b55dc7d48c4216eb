"""Print results as text or as strict JSON."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any


def print_result(result: Any, as_json: bool) -> None:
    print(result.table.to_json(orient="records") if as_json else result)


def print_rows(rows: Sequence[Mapping[str, object]]) -> None:
    """Print `rows` as aligned columns, with their keys as the header."""
    lines = [list(map(str, line)) for line in (*rows[:1], *(row.values() for row in rows))]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(
        "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines) or "nothing"
    )


def print_scores(scores: Mapping[str, float]) -> None:
    """Print one line per score, with its confidence interval if it has one."""
    for name, value in scores.items():
        if not name.endswith(("_low", "_high")):
            bounds = [
                f"{scores[key]:.1f}" for key in (f"{name}_low", f"{name}_high") if key in scores
            ]
            formatted_value = f"{value:6}" if isinstance(value, int) else f"{value:6.1f}"
            interval = f"   95% interval {' to '.join(bounds)}" if bounds else ""
            print(f"{name:<16}{formatted_value}{interval}")


def format_json(scores: Mapping[str, object]) -> str:
    """Serialize `scores` as JSON, with null in place of NaN."""

    def replace_nan(value: object) -> object:
        if isinstance(value, Mapping):
            return {name: replace_nan(item) for name, item in value.items()}
        return None if isinstance(value, float) and math.isnan(value) else value

    return json.dumps(replace_nan(scores))
