"""The figures of a report. A figure is omitted if the report lacks its data."""

import textwrap
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure

from ..errors import UserError
from .method_results import (
    MethodResult,
    describe_image_mismatch,
    get_recipe_aurocs,
    list_mismatch_notes,
    mark_ambiguous_names,
)
from .plots import (
    FPR_GRID,
    add_legend,
    compute_mean_roc,
    create_panels,
    get_line_style,
    plot_histograms,
    plot_image_rows,
    plot_roc_curves,
)
from .report import Report
from .rows import GAIN
from .text import GAIN_LEGEND
from .titles import get_set_title

NamedFigure = tuple[str, str, Figure]  # file stem, caption, figure
_MAX_OVERLAY_METHODS = 4
_AXIS_LABELS = {"AUROC": "AUROC (%)", "FPR@95_ID_positive": "FPR95, ID positive (%)"}


def iter_figures(report: Report) -> Iterator[NamedFigure]:
    """Yield every figure that `report` has the data for."""
    methods, details = report.methods, report.details
    scored = list(filter(_has_scores, methods))
    if len(scored) > 1:
        ranked = sorted(scored, key=lambda m: -fmean(m.rows[g]["AUROC"] for g in m.groups))
        best_per_detector = {method.base: method for method in reversed(ranked)}.values()
        best = sorted(ranked, key=lambda m: m not in best_per_detector)[:_MAX_OVERLAY_METHODS]
        yield from iter_overlays([method for method in scored if method in best])
    if replicated := [method for method in methods if GAIN in method.rows[method.groups[0]]]:
        yield "replicas", GAIN_LEGEND, plot_gains(replicated)
    if "flops" in details and any(method.replicas for method in methods):
        caption = "AUROC against the network's FLOPs for an image and its replicas."
        caption = " ".join([caption, *list_mismatch_notes(methods)])
        yield "compute", caption, _plot_auroc_by_flops(methods, details["flops"][0])
    if searches := [method for method in methods if method.describe_search()]:
        yield "strength", "The recipe search, on the validation splits.", _plot_searches(searches)
    if "replicas" in details:
        caption = "A test image, then its first replicas."
        yield "contact_sheet", caption, plot_image_rows([details["replicas"]])
    by_replica_count = sorted(scored, key=lambda method: (method.replicas, method.index))
    for method in {method.base: method for method in by_replica_count}.values():
        index, title, stem = method.index, method.title, method.file_stem
        yield f"scores_{stem}", f"{title}: scores and ROC curves.", _plot_scores_by_set(method)
        if f"accepted/{index}" in details:
            caption = "the OOD images that score highest, over the ID images that score lowest."
            errors = [details[f"accepted/{index}"], details[f"rejected/{index}"]]
            yield f"errors_{stem}", f"{title}: {caption}", plot_image_rows(errors, title)
    if "mixup_norms" in details:
        caption = "COD's feature norm on a sample of ID and of all OOD sets, and as they are mixed."
        yield "feature_norm", caption, _plot_feature_norms(details["mixup_norms"])
    if "blocks/test" in details:
        caption = "COD's Mahalanobis distance in each block. The last is of the unit feature."
        yield "blocks", caption, _plot_block_distances(methods[0])


def iter_overlays(methods: Sequence[MethodResult]) -> Iterator[NamedFigure]:
    """Yield the ROC curves and the histograms of `methods`, which must share their test images."""
    for method in methods:
        if not _has_scores(method):
            raise UserError(
                f"{method.report_name} holds no scores of {method.stem} to plot. "
                "Run `eval --json` again with --details."
            )
        if reason := describe_image_mismatch(methods[0], method):
            raise UserError(f"--plot needs the same test images, but {reason}.")
    methods, groups = mark_ambiguous_names(methods), methods[0].groups
    notes = list_mismatch_notes(methods)
    if any(len(method.provenance["runs"]) > 1 for method in methods):
        notes.insert(0, "They show the first checkpoint.")
    histograms, panels = create_panels(len(methods), height=1.1)
    curves: dict[str, dict[str, np.ndarray]] = {get_set_title(group): {} for group in groups}
    for axes, method in zip(panels, methods, strict=True):
        id_scores, ood_sets = _split_details(method, f"scores/{method.index}")
        lines: dict[str, list[np.ndarray]] = {title: [] for title in curves}
        for name, scores in ood_sets.items():
            lines[get_set_title(f"{name.partition('/')[0]}ood")].append(scores)
        plot_histograms(axes, id_scores, lines)
        axes.set_title(textwrap.fill(method.title + method.marker, 26))
        for title, sets in lines.items():
            curves[title][method.title + method.marker] = compute_mean_roc(id_scores, sets)
    roc, panels = create_panels(len(groups), 1, 1.6 if len(groups) > 1 else 2.4)
    for axes, title in zip(panels, curves, strict=True):
        plot_roc_curves(axes, curves[title])
        axes.set(title=title)
    panels[-1].set(xlabel="OOD accepted (%)")
    caption = " ".join(["ROC curves, each the mean of its sets' curves.", *notes])
    yield "roc", caption, add_legend(roc)
    caption = " ".join(["Score histograms. Every OOD set has the same weight.", *notes])
    yield "histograms", caption, add_legend(histograms)


def plot_gains(methods: Sequence[MethodResult]) -> Figure:
    """Plot each detector's gain and its interval against the replica count."""
    curves, counts = _group_curves(methods), sorted({method.replicas for method in methods})
    figure, panels = create_panels(len(methods[0].groups))
    for axes, group in zip(panels, methods[0].groups, strict=True):
        for index, (label, curve) in enumerate(curves.items()):
            points = [method.rows[group] for method in curve]
            offset = 0.6 * ((index + 0.5) / len(curves) - 0.5)  # separates the intervals
            x = [counts.index(row["replicas"]) + offset for row in points]
            style = get_line_style(index)
            axes.plot(x, [row[GAIN] for row in points], label=label, **style)
            low, high = np.transpose([row[f"{GAIN}_interval"] for row in points])
            axes.vlines(x, low, high, [style["color"]], linewidth=0.6)
        axes.hlines(0, -0.5, len(counts) - 0.5, "gray", linewidth=0.5)
        axes.set(title=get_set_title(group), xlabel="Replicas")
        axes.set_xticks(range(len(counts)), counts)
    panels[0].set(ylabel="AUROC gain (points)")
    return add_legend(figure)


def plot_variants(parameter: str, reports: dict[float, Report]) -> Figure:
    """Plot metrics on the first OOD set against `parameter`. Plain detectors are dotted."""
    dataset = next(iter(reports.values())).rows[0]["dataset"]
    curves: dict[str, list[MethodResult]] = {}
    for report in reports.values():
        for method in report.methods:
            curves.setdefault(method.title, []).append(method)
    keys = [methods[0].base + methods[0].variant_title for methods in curves.values()]
    figure, panels = create_panels(2, 1, 1.5)
    for axes, (metric, axis_label) in zip(panels, _AXIS_LABELS.items(), strict=True):
        for key, (title, methods) in zip(keys, curves.items(), strict=True):
            style = get_line_style(list(dict.fromkeys(keys)).index(key))
            style["linestyle"] = "-" if methods[0].replicas else ":"
            values = [method.rows[dataset][metric] for method in methods]
            label = title + max(method.marker for method in methods)
            axes.plot(list(map(str, reports)), values, label=label, **style)
        axes.set(title=get_set_title(dataset), xlabel=parameter, ylabel=axis_label)
    return add_legend(figure)


def _group_curves(methods: Sequence[MethodResult]) -> dict[str, list[MethodResult]]:
    """Return the methods that differ only in their replica count, by the label of their curve."""
    curves: dict[tuple[str, str], list[MethodResult]] = {}
    for method in methods:
        curves.setdefault((method.base, method.variant_title), []).append(method)
    labeled = {}
    for first, *others in curves.values():
        label = first.detector_title + first.variant_title if others else first.title
        labeled[label] = sorted([first, *others], key=lambda method: method.replicas)
    return labeled


def _has_scores(method: MethodResult) -> bool:
    return f"scores/{method.index}/test" in method.details


def _split_details(method: MethodResult, prefix: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the details under `prefix`: the concatenated ID sets, and each OOD set by name."""
    names = [name for name in method.provenance["sets"] if f"{prefix}/{name}" in method.details]
    sets = {name: method.details[f"{prefix}/{name}"] for name in names}
    id_values = np.concatenate([sets[name] for name in sets if name.startswith(("test", "csid/"))])
    return id_values, {name: sets[name] for name in sets if name.startswith(("near/", "far/"))}


def _plot_scores_by_set(method: MethodResult) -> Figure:
    id_scores, ood_sets = _split_details(method, f"scores/{method.index}")
    figure, (left, right) = create_panels(2, height=1.8)
    lines = {get_set_title(name): [scores] for name, scores in ood_sets.items()}
    plot_histograms(left, id_scores, lines)
    left.set(xlabel="Score")
    for index, sets in enumerate(lines.values()):
        curve = compute_mean_roc(id_scores, sets)
        right.plot(100 * FPR_GRID, 100 * curve, **get_line_style(index, False))
    right.set(xlabel="OOD accepted (%)", ylabel="ID accepted (%)")
    figure.suptitle(method.title)
    return add_legend(figure)


def _plot_auroc_by_flops(methods: Sequence[MethodResult], image_flops: float) -> Figure:
    figure, panels = create_panels(len(methods[0].groups))
    for axes, group in zip(panels, methods[0].groups, strict=True):
        for index, (label, curve) in enumerate(_group_curves(methods).items()):
            gigaflops = [
                m.cost.get("forward_passes", 1 + m.replicas) * image_flops / 1e9 for m in curve
            ]
            aurocs = [method.rows[group]["AUROC"] for method in curve]
            label += max(method.marker for method in curve)
            axes.plot(gigaflops, aurocs, label=label, **get_line_style(index))
        axes.set(title=get_set_title(group), xlabel="GFLOP per image")
    panels[0].set(ylabel="AUROC (%)")
    return add_legend(figure)


def _plot_searches(methods: Sequence[MethodResult]) -> Figure:
    figure, [axes] = create_panels(1, height=2.2)
    for index, method in enumerate(methods):
        aurocs = get_recipe_aurocs(method.settings[0])
        names = [name[:40] for name in aurocs]  # The name of a transform is its whole repr.
        axes.plot(names, list(aurocs.values()), label=method.title, **get_line_style(index))
    axes.set(ylabel="Validation AUROC (%)")
    axes.tick_params("x", rotation=20)
    return add_legend(figure)


def _plot_block_distances(method: MethodResult) -> Figure:
    id_distances, ood_sets = _split_details(method, "blocks")
    figure, panels = create_panels(id_distances.shape[1], height=1.2)
    for block, axes in enumerate(panels):
        lines = {get_set_title(name): [distances[:, block]] for name, distances in ood_sets.items()}
        plot_histograms(axes, id_distances[:, block], lines)
        axes.set(title=f"COD, block {block + 1}", xlabel="Log distance")
    return add_legend(figure)


def _plot_feature_norms(norms: np.ndarray) -> Figure:
    figure, (histogram, mixup) = create_panels(2)
    plot_histograms(histogram, norms[-1], {"OOD": [norms[0]]})
    histogram.set(xlabel="Feature norm")
    fractions = np.linspace(0, 1, len(norms))
    mixup.fill_between(fractions, *np.percentile(norms, [25, 75], axis=1), color="lightgray")
    mixup.plot(fractions, norms.mean(1), **get_line_style(0))
    mixup.set(xlabel="Fraction of the ID image", ylabel="Norm: mean, quartiles")
    return add_legend(figure)
