"""Plot the validation of two latents."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from interp.plots.style import COLORS, GREY, ORANGE, finalize_figure

_LABEL_COLORS = {"hallucinated": ORANGE, "faithful": COLORS[0]}


def plot_validation(table: pd.DataFrame, values: pd.DataFrame, null: pd.DataFrame) -> Figure:
    """Draw activation histograms and null distributions, above the probes' confusion matrices.

    Args:
        table: One row per probe, with its score and confusion counts.
        values: The activations of both latents on each held-out mention, and its label.
        null: The best scores under shuffled labels, with one column per latent.
    """
    figure = plt.figure(figsize=(13, 6), layout="constrained")
    grid: Any = figure.add_gridspec(2, 1)
    top_row, bottom_row = grid[0], grid[1]
    subplots, probes = top_row.subgridspec(1, 4).subplots(), table.set_index("probe")
    for index, latent_label in enumerate(_LABEL_COLORS):
        activations = values[f"{latent_label}_latent"]
        title = f"Latent {probes['latents'][latent_label][0]} ({latent_label})"
        bin_edges = np.histogram_bin_edges(activations, 20).tolist()
        for label, color in _LABEL_COLORS.items():
            label_activations = activations[values["hallucinated"] == (label == "hallucinated")]
            subplots[index].hist(
                label_activations,
                bin_edges,
                density=True,
                alpha=0.5,
                color=color,
                label=f"{label} words",
            )
        subplots[index].set(title=title, xlabel="Activation, held out", ylabel="Density")
        subplots[index + 2].hist(null[latent_label], 15, color=GREY)
        subplots[index + 2].axvline(
            probes["score"][latent_label], color=_LABEL_COLORS[latent_label], linewidth=3
        )
        subplots[index + 2].set(
            title=title, xlabel="Best score by luck, and its own", ylabel="Shuffles"
        )
    for axes, (name, row) in zip(
        bottom_row.subgridspec(1, len(probes)).subplots(), probes.iterrows(), strict=True
    ):
        _draw_confusion_matrix(
            axes, np.array([[row["tp"], row["fn"]], [row["fp"], row["tn"]]], int)
        )
        axes.set_title(f"{name}: {row['accuracy']:.0f}%", fontsize=10)
    return finalize_figure(figure)


def _draw_confusion_matrix(axes: Axes, counts: np.ndarray) -> None:
    axes.imshow(counts, cmap="Blues", vmin=0, vmax=1.6 * counts.sum(1).max())
    for (row, column), count in np.ndenumerate(counts):
        axes.text(column, row, str(count), ha="center", va="center")
    class_names = ["hall.", "faith."]
    axes.set(
        xticks=[0, 1],
        yticks=[0, 1],
        xticklabels=class_names,
        yticklabels=class_names,
        xlabel="Predicted",
        ylabel="True",
    )
