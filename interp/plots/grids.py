"""Plot a table of layers by roles, positions or heads."""

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure

from interp.plots.style import finalize_figure


def plot_grid(table: pd.DataFrame, label: str) -> Figure:
    """Draw `table` as a heatmap centered on zero, with `label` on the colorbar."""
    figure, axes = plt.subplots(figsize=(8, 5), layout="constrained")
    image = axes.imshow(
        table,
        cmap="RdBu_r",
        norm=CenteredNorm(),
        aspect="auto",
        origin="lower",
        interpolation="nearest",
    )
    for axis, labels in ((axes.xaxis, table.columns), (axes.yaxis, table.index)):
        tick_indices = range(0, len(labels), -(-len(labels) // 16))
        axis.set_ticks(tick_indices, [str(labels[index]) for index in tick_indices])
        axis.set_label_text(str(labels.name))
    figure.colorbar(image, label=label)
    return finalize_figure(figure)
