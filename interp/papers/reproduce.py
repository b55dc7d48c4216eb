"""Run an experiment of either paper by name, and add the published values to its table."""

from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Unpack

import pandas as pd
from matplotlib.figure import Figure

from interp.data.coco import Coco
from interp.experiments.judge import Judge
from interp.experiments.result import BASELINE, Result
from interp.hooked_vlm.model import HookedVLM
from interp.interventions.steer import SSL
from interp.latents.validation import Validation
from interp.papers import skip, ssl
from interp.papers.context import ExperimentContext
from interp.papers.settings import MODELS, find_paper_model
from interp.plots.results import plot_table
from interp.runs.options import DecodingRunKwargs
from interp.utils.storage import PathLike
from interp.utils.validation import validate_integer

EXPERIMENTS = {
    f"{paper}-{name}": experiment
    for paper, module in {"ssl": ssl, "skip": skip}.items()
    for name, experiment in module.EXPERIMENTS.items()
}
_MAX_NEW_TOKENS = {"ssl": ssl.MAX_NEW_TOKENS, "skip": skip.MAX_NEW_TOKENS}
_UNSTEERED_ROWS = (BASELINE, *ssl.DECODING_METHODS)
_HIDDEN_COLUMN_SUFFIXES = (
    "_low",
    "_high",
    "_change",
    "words",
    "words_std",
    "empty_rate",
    "refusal_rate",
    "unreadable_rate",
    "changed_rate",
    "degenerate_rate_std",
    "edition",
    "tp",
    "fp",
    "tn",
    "fn",
)


@dataclass(frozen=True, eq=False)
class Reproduction:
    """The result of `reproduce`."""

    table: pd.DataFrame
    """The measured scores. For a paper's model, `published_*` columns have the paper's."""
    result: Any
    """The experiment's return value, such as a `Result` with its captions."""

    def plot(self) -> Figure | None:
        """Plot the experiment's result.

        Returns:
            The figure, or None if the experiment has only a table.
        """
        if isinstance(self.result, Result | Validation):
            return self.result.plot()
        return plot_table(self.table) if "flag" in self.table else None

    def __repr__(self) -> str:
        visible_columns = [
            name for name in self.table if not name.endswith(_HIDDEN_COLUMN_SUFFIXES)
        ]
        return self.table[visible_columns].to_string(
            index=False, float_format="{:.4g}".format, na_rep=""
        )


def validate_experiment_name(name: str) -> None:
    """Raise ValueError unless `name` is a key of `EXPERIMENTS`."""
    if name not in EXPERIMENTS:
        raise ValueError(f"There is no experiment {name!r}. Choose from: {', '.join(EXPERIMENTS)}.")


def reproduce(
    name: str,
    model: HookedVLM,
    data: Coco | None = None,
    *,
    limit: int | None = None,
    ssl: SSL | None = None,
    sae: Any = None,
    questions: PathLike | None = None,
    judge: Judge | None = None,
    **options: Unpack[DecodingRunKwargs],
) -> Reproduction:
    """Run an experiment with the protocol of its paper.

    A model that the paper uses gets the paper's prompt template and SSL settings. Steered rows have
    published values only if the run uses the published SSL intervention.

    Args:
        name: The experiment, such as "ssl-chair". `interp reproduce` lists the names.
        model: The model to evaluate.
        data: The COCO images. Required by every experiment except "ssl-judge".
        limit: The maximum number of images per sample.
        ssl: The SSL intervention to use instead of the published or mined one.
        sae: An SAE, a directory or a hub id. With a paper's model, a copy of the published SAE
            supplies the published latents. Otherwise latents are mined, on images that are then
            excluded from scoring.
        questions: The directory of POPE's official files or of LLaVA-Bench. By default, POPE's
            questions are built from `data`.
        judge: The judge for "ssl-judge".
        **options: Options of `compare`. `max_new_tokens` defaults to the paper's value.

    Returns:
        The table of scores and the experiment's result.

    Raises:
        ValueError: If `name` is unknown, `limit` is less than 1, a paper's model has hooks, or an
            input that the experiment needs is missing.
    """
    validate_experiment_name(name)
    paper, paper_model = name.partition("-")[0], find_paper_model(model.cfg.model_name)
    if paper_model and paper not in MODELS[paper_model].templates:
        paper_model = None
    if paper_model:
        if model.has_hooks():
            raise ValueError(
                f"model has hooks, but the paper runs {paper_model} without any. Remove them with "
                "model.reset_hooks()."
            )
        model = HookedVLM(model.hf_model, model.processor, MODELS[paper_model].templates[paper])
    if limit is not None:
        validate_integer("limit", limit, low=1)
    options = {"max_new_tokens": _MAX_NEW_TOKENS[paper], **options}
    validates_latents = name == "ssl-latents"
    context = ExperimentContext(
        model, paper_model, data, limit, options, ssl, sae, questions, judge, validates_latents
    )
    result = EXPERIMENTS[name](context)
    table = result if isinstance(result, pd.DataFrame) else result.table
    published_values = _read_published_values(name, paper_model)
    if paper == "ssl" and not published_values.empty and not context.matches_published_latents():
        published_values["value"] = published_values["value"].where(
            published_values["row"].isin(_UNSTEERED_ROWS)
        )
    return Reproduction(_add_published_columns(table, published_values), result)


def _read_published_values(name: str, model: str | None) -> pd.DataFrame:
    with (files("interp.papers") / "published.csv").open() as file:
        rows = pd.read_csv(file, comment="#")
    return rows[(rows["experiment"] == name) & (rows["model"] == model)].copy()


def _add_published_columns(table: pd.DataFrame, published_values: pd.DataFrame) -> pd.DataFrame:
    row_labels = table["probe" if "probe" in table else "condition"]
    if "subset" in table:  # The paper gives only the mean of POPE's subsets.
        row_labels = row_labels.where(table["subset"] == "mean")
    for score, rows in published_values.groupby("score", sort=False):
        table = table.copy()
        column = row_labels.map(rows.set_index("row")["value"])
        table.insert(list(table).index(score) + 1, f"published_{score}", column)
    return table
