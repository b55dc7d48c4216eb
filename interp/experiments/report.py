"""A result as one HTML page."""

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from interp.data.examples import Example, is_chat
from interp.experiments.example_records import format_prompt
from interp.experiments.pope_result import SCORES, PopeResult
from interp.experiments.report_examples import ANSWER_KEYS, build_example_section
from interp.experiments.report_finding import describe_finding, describe_text_changes
from interp.experiments.report_table import build_table_section
from interp.experiments.result import Caption, Result
from interp.experiments.selection import resolve_score
from interp.metrics.chair_metric import ChairEvaluation
from interp.metrics.pope import PopeMetric
from interp.plots.results import plot_table
from interp.utils.validation import validate_integer
from interp.views.page import View, encode_data_url

_CSS_PIXELS_PER_INCH = 100
_PIXEL_DENSITY = 2


def report(
    result: Result | PopeResult,
    score: str | None = None,
    *,
    higher_is_better: bool | None = None,
    max_examples: int = 24,
    metadata_keys: str | Sequence[str] = ANSWER_KEYS,
) -> View:
    """Render the finding, plots, a sortable table, sample images and texts, and the settings.

    Args:
        result: The result of `compare`, a sweep, `ask_pope` or `load_result`.
        score: The score that the finding is about, as in `Result.get_best`.
        higher_is_better: As in `Result.get_best`.
        max_examples: The number of examples to show. 0 leaves out all images and texts.
        metadata_keys: The metadata to show with each example that has it.

    Returns:
        A page that works offline and has no absolute paths.

    Raises:
        TypeError: `result` is not a result.
        ValueError: The result has no such score.
    """
    if not isinstance(result, Result | PopeResult):
        raise TypeError(
            f"result must come from compare, a sweep or ask_pope, got {type(result).__name__}."
        )
    max_examples = validate_integer("max_examples", max_examples)
    keys = [metadata_keys] if isinstance(metadata_keys, str) else metadata_keys
    result = result.redact_paths()
    column: str | None = None
    if isinstance(result, PopeResult):
        subject, column = "POPE", score or "accuracy"
        scores = {column: resolve_score(SCORES, column, higher_is_better)}
        scores |= {name: x for name, x in SCORES.items() if name != column}
        table, all_rows = result.select_subset(), result.table.assign(flag="")
        figures = {"Each rate by condition": plot_table(table, {}, scores)}
        result = _convert_pope_result(result)
    else:
        if result.evaluations or score is not None:
            column, _ = result.score_table.resolve_score(score, higher_is_better)
        subject = f"Sweep of {' by '.join(result.axes)}" if result.axes else "Comparison"
        scores = result.score_table.select_scores(column, higher_is_better)
        table = all_rows = result.score_table.build_table(column, higher_is_better)
        figures = {
            "Each score by condition": result.plot(column, higher_is_better=higher_is_better)
        }
        if column and isinstance(
            evaluation := result.score_table.get_evaluation(column), ChairEvaluation
        ):
            scores = {**scores, **evaluation.scores, **scores}
            figures["Hallucination against recall"] = result.plot_tradeoff()
    finding = describe_finding(table, column, scores) if column else describe_text_changes(table)
    return View.render(
        "report.html",
        f"{subject} on {_describe_size(result)}",
        summary=summarize_settings(result.settings),
        finding=finding,
        plots=[encode_figure(figure, description) for description, figure in figures.items()],
        table=build_table_section(all_rows, scores, finding.conditions),
        examples=build_example_section(result, column, finding.conditions, max_examples, keys),
        settings=list(flatten_settings(result.settings)),
    )


def _convert_pope_result(result: PopeResult) -> Result:
    """Return the distinct questions as examples, with each condition's answers."""
    answers = result.answers.drop_duplicates(["condition", "image_id", "question"])
    texts = answers.pivot(index=["image_id", "question"], columns="condition", values="answer")
    questions = answers.drop_duplicates(["image_id", "question"]).set_index(
        ["image_id", "question"]
    )
    images = {image.image_id: image for image in result.images}
    examples = [
        Example(images.get(image_id), text, {"label": "yes" if present else "no"})
        for (image_id, text), present in questions["present"].items()
    ]
    generations = {
        name: [Caption(text, [], True) for text in texts[name].reindex(questions.index).fillna("")]
        for name in answers["condition"].unique()
    }
    image_ids = questions.index.get_level_values("image_id").tolist()
    return Result(
        examples, generations, settings=result.settings, evaluations={}, image_ids=image_ids
    ).compute_metrics(PopeMetric())


def _describe_size(result: Result) -> str:
    example_count, image_count = len(result.examples), len(set(result.image_ids))
    images = f"{image_count:,} image{'s' * (image_count != 1)}"
    if example_count > image_count:
        return f"{example_count:,} examples of {images}"
    has_images = any(example.image is not None for example in result.examples)
    return images if has_images else images.replace("image", "example")


def summarize_settings(settings: Mapping[str, Any]) -> str:
    """Return the model, the decoding method and the date on one line."""
    parts = [settings.get("model"), settings.get("decoding"), str(settings.get("made", ""))[:10]]
    return " · ".join(str(part) for part in parts if part)


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield a name and a text for each setting that has a value, with nested names joined."""
    for key, value in settings.items():
        name = f"{prefix}{key}"
        if name == "prompt" and isinstance(value, list):
            yield name, format_prompt(value) if is_chat(value) else "one for each example"
        elif isinstance(value, Mapping):
            yield from flatten_settings(value, f"{name} / ")
        elif isinstance(value, list) and value:
            yield name, format_prompt(value) if key == "prompt" else ", ".join(map(str, value))
        elif value not in (None, []):
            yield name, str(value)


def encode_figure(figure: Figure, description: str) -> dict[str, Any]:
    """Return the template's values for one plot."""
    buffer = io.BytesIO()
    figure.savefig(
        buffer, format="png", dpi=_CSS_PIXELS_PER_INCH * _PIXEL_DENSITY, facecolor="white"
    )
    return {
        "url": encode_data_url("image/png", buffer.getvalue()),
        "width": round(figure.get_figwidth() * _CSS_PIXELS_PER_INCH),
        "description": description,
    }
