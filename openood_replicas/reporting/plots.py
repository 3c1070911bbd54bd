"""Plotting primitives for figures that fit a paper's column and are legible in grayscale."""

import colorsys
import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

COLUMN_WIDTH = 3.25  # inches, as in a CVPR or ICML paper
STYLE: Any = {
    "text.parse_math": False,  # Labels can contain `$` from a user's file names.
    "pdf.fonttype": 42,  # TrueType. Many venues reject Type 3, matplotlib's default.
    "font.size": 7,
    "axes.titlesize": 7,
    "figure.titlesize": 8,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    "legend.handlelength": 2.6,
    "legend.columnspacing": 1,
    "savefig.dpi": 300,
}
FPR_GRID = np.linspace(0, 1, 1001)
_COLORS = ("#000000", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1, 1, 1)), (0, (3, 1, 1, 1, 1, 1)), (0, (2, 3)))
_MARKERS = "os^DvPX*"
_LEGEND_LINE_LENGTH = 62  # characters


def get_line_style(index: int, marker: bool = True) -> dict[str, Any]:
    """Return the color, the dashes and optionally the marker of line `index`."""
    # Beyond the palette, hues advance by the golden ratio, so that no color repeats.
    color = colorsys.hsv_to_rgb((0.45 + 0.618034 * index) % 1, 0.85, (0.9, 0.55)[index % 2])
    style = {
        "color": _COLORS[index] if index < len(_COLORS) else color,
        "linestyle": _DASHES[index % len(_DASHES)],
    }
    return style | {"marker": _MARKERS[index % len(_MARKERS)]} if marker else style


def create_panels(count: int, max_columns: int = 2, height: float = 1.7) -> tuple[Figure, Any]:
    """Return a figure and its `count` axes, in rows of `height` inches."""
    column_count = min(count, max_columns)
    row_count = math.ceil(count / column_count)
    figure = Figure((COLUMN_WIDTH, height * row_count), layout="constrained")
    panels = figure.subplots(row_count, column_count, squeeze=False).ravel()
    for axes in panels[count:]:
        axes.set_axis_off()
    return figure, panels[:count]


def add_legend(figure: Figure) -> Figure:
    """Add the legend of the first panel below the panels, without shrinking them."""
    axes = figure.axes[0]
    artists = [
        a for a in (*axes.patches, *axes.lines) if not str(a.get_label()).startswith("_child")
    ]
    labels = [str(artist.get_label()) for artist in artists]
    column_count = max(1, min(len(labels), _LEGEND_LINE_LENGTH // (max(map(len, labels)) + 8)))
    row_count = math.ceil(len(labels) / column_count)
    figure.set_figheight(figure.get_figheight() + 0.1 + 0.15 * row_count)
    figure.legend(artists, labels, loc="outside lower center", ncols=column_count)
    return figure


def render_figure(figure: Figure, stem: str) -> dict[str, bytes]:
    """Return the content of `stem`.pdf and `stem`.png by file name."""
    files = {}
    for extension in ("pdf", "png"):
        figure.savefig(buffer := io.BytesIO(), format=extension)
        figure.set_layout_engine("none")  # The layout takes most of the time, so reuse it.
        files[f"{stem}.{extension}"] = buffer.getvalue()
    return files


def plot_histograms(axes: Any, id_scores: np.ndarray, lines: dict[str, list[np.ndarray]]) -> None:
    """Plot the density of `id_scores`, and the unweighted mean density of each entry of `lines`."""
    all_sets = [id_scores, *(scores for sets in lines.values() for scores in sets)]
    # The outer 1% is excluded, because outliers would compress the other scores into one bin.
    limits = [np.percentile(scores, [0.5, 99.5]) for scores in all_sets]
    bin_count = int(np.clip(2 * min(map(len, all_sets)) ** 0.5, 10, 50))
    edges = np.histogram_bin_edges(limits, bin_count)

    def compute_density(scores: np.ndarray) -> np.ndarray:
        return np.histogram(scores, edges)[0] / len(scores)

    axes.stairs(compute_density(id_scores), edges, fill=True, color="lightgray", label="ID")
    for index, (label, sets) in enumerate(lines.items()):
        density = np.mean([compute_density(scores) for scores in sets], 0)
        axes.plot(
            (edges[1:] + edges[:-1]) / 2, density, label=label, **get_line_style(index, False)
        )
    axes.set(yticks=[])
    axes.locator_params("x", nbins=4)


def compute_mean_roc(id_scores: np.ndarray, ood_sets: Sequence[np.ndarray]) -> np.ndarray:
    """Return the mean TPR (ID positive) on `FPR_GRID`. Its area is the mean AUROC of `ood_sets`."""
    curves = []
    for ood_scores in ood_sets:
        scores = np.concatenate([id_scores, ood_scores])
        fpr, tpr, _ = roc_curve(np.arange(len(scores)) < len(id_scores), scores)
        curves.append(np.interp(FPR_GRID, fpr, tpr))
    return np.mean(curves, 0)


def plot_roc_curves(axes: Any, curves: dict[str, np.ndarray]) -> None:
    """Plot results of `compute_mean_roc` by label."""
    for index, (label, curve) in enumerate(curves.items()):
        style = get_line_style(index) | {
            "markevery": (0.03 + 0.04 * index, 0.25),
            "markersize": 2.5,
        }
        axes.plot(100 * FPR_GRID, 100 * curve, label=label, **style)
    minimum = min(curve[FPR_GRID.searchsorted(0.02)] for curve in curves.values())
    axes.set(ylabel="ID accepted (%)", xlim=(-1, 100), ylim=(10 * int(9.9 * minimum), 101))


def plot_image_rows(rows: list[np.ndarray], title: str = "") -> Figure:
    """Plot (N, 3, H, W) uint8 `rows` as a single image, which is faster than a panel for each."""
    size, column_count = rows[0].shape[-1], max(map(len, rows))
    step = size + max(1, size // 16)
    grid = np.full((len(rows) * step, column_count * step, 3), 255, np.uint8)
    for row, images in enumerate(rows):
        for column, pixels in enumerate(images):
            grid[row * step :, column * step :][:size, :size] = pixels.transpose(1, 2, 0)
    height = COLUMN_WIDTH * len(rows) / column_count + (0.25 if title else 0.1)
    figure, [axes] = create_panels(1, height=height)
    axes.imshow(grid)
    axes.set(title=title)
    axes.set_axis_off()
    return figure
