"""The terminal output of `eval`. The HTML page reuses its heading and summary columns."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tabulate import tabulate

from .comparison import Comparison, compare_methods, create_default_comparison
from .leaderboard import compare_with_published
from .method_results import MethodResult, Provenance, list_mismatch_notes
from .rows import GAIN, OVER_PLAIN
from .tables import Table, format_metric, format_metric_cells, format_set_sizes, rank_values
from .titles import get_set_title

_MAX_WIDTH = 100
GAIN_LEGEND = (
    "The gain is over the clean image at the same fit and hyperparameters, with a 95% paired "
    "bootstrap interval."
)
OVER_PLAIN_LEGEND = f"{OVER_PLAIN} is the difference from the detector's row without replicas."
_SUMMARY_LEGEND = "A star marks the best. FPR95 has OOD as the positive class, as in OpenOOD."
_TABLE_LEGEND = "FPR@95 has OOD as the positive class, as in OpenOOD. FPR@95_ID_positive has ID."


class SummaryColumn(NamedTuple):
    """A column of the summary, with one entry in `cells` and `is_best` for each method."""

    group: str
    title: str
    cells: list[str]
    is_best: list[bool]


def format_report(methods: Sequence[MethodResult], per_set: bool, compare: Sequence[str]) -> str:
    """Return OpenOOD's tables for one detector, or a summary of several. See `Report.text`."""
    provenance = methods[0].provenance
    has_summary = len({m.base for m in methods}) > 1 or any(m.variant for m in methods)
    has_tables = per_set or not has_summary
    parts = [_wrap_lines([format_heading(provenance), format_set_sizes(provenance["sets"])])]
    if has_tables:
        parts += map(_format_openood_table, methods)
    if has_summary:
        settings = [f"{m.name}: {text}." for m in methods if (text := m.format_settings())]
        parts += [_format_summary(methods), _wrap_lines(settings, "  ")]
    legend = [_TABLE_LEGEND if has_tables else _SUMMARY_LEGEND]
    if any(method.replicas for method in methods):
        legend.append(GAIN_LEGEND)
    if has_tables and any(method.marker for method in methods):
        legend.append(OVER_PLAIN_LEGEND)
    parts.append(_wrap_lines(legend + list_mismatch_notes(methods)))
    parts.append(_format_captioned_table(*compare_with_published(methods)))
    if compare:
        parts.append(format_comparison(compare_methods(methods, compare)))
    elif comparison := create_default_comparison(methods):
        parts.append(format_comparison(comparison))
    return "\n\n".join(filter(None, parts))


def format_heading(provenance: Provenance) -> str:
    """Return a one-line description of the benchmark, the network and the device."""
    runs, run = provenance["runs"], provenance["runs"][0]
    parts = [provenance["benchmark"], run["arch"]]
    if provenance["fsood"]:
        parts[0] += " full-spectrum"
    if run["temperature"]:
        parts[1] += f" (T = {run['temperature']})"
    if run.get("head") == "probe":
        parts.append("linear probe")
    if len(runs) > 1:
        parts.append(f"mean ± std of {len(runs)} checkpoints")
    if provenance["bank"] == "augmented":
        parts.append("augmented bank")
    if run.get("recipe_is_guess") and any(settings["replicas"] for settings in run["results"]):
        parts.append("guessed recipe")
    return ", ".join([*parts, f"{run['precision']} on {provenance['device']}"])


def format_comparison(comparison: Comparison) -> str:
    """Return the table of `comparison`, followed by its caption."""
    return _format_captioned_table(comparison.table, comparison.caption)


def _format_captioned_table(table: Table, caption: str) -> str:
    lines = [tabulate(table, "keys", disable_numparse=True)] if table else []
    return "\n".join([*lines, _wrap_lines([caption])])


def iter_summary_columns(methods: Sequence[MethodResult]) -> Iterator[SummaryColumn]:
    """Yield AUROC, FPR95 and any gain for near-OOD and far-OOD, and then the ID accuracy."""
    unranked = [False] * len(methods)
    for group in methods[0].groups:
        rows, group_title = [method.rows[group] for method in methods], get_set_title(group)
        for title, key in (("AUROC", "AUROC"), ("FPR95", "FPR@95")):
            ranks = rank_values([row[key] for row in rows], key)
            is_best = [rank == 0 and len(methods) > 1 for rank in ranks]
            yield SummaryColumn(group_title, title, [format_metric(r, key) for r in rows], is_best)
        if any(gains := [format_metric(row, GAIN) for row in rows]):
            yield SummaryColumn(group_title, "Gain", gains, unranked)
    if "ACC" in rows[0]:
        yield SummaryColumn("ID", "ACC", [format_metric(row, "ACC") for row in rows], unranked)


def _format_openood_table(method: MethodResult) -> str:
    title = method.rows[method.groups[0]]["postprocessor"] + method.marker
    if settings := method.format_settings():
        title += f" ({settings})"
    table = [{"": dataset} | format_metric_cells(row) for dataset, row in method.rows.items()]
    alignment = ["left"] + ["right"] * (len(table[0]) - 1)
    return f"{title}\n{tabulate(table, 'keys', disable_numparse=True, colalign=alignment)}"


def _format_summary(methods: Sequence[MethodResult]) -> str:
    """Fit `_MAX_WIDTH` by putting a std below its mean, and a long name above its row."""
    blocks = []  # for each column: two header lines, then two lines for each method
    previous_group = None
    for column in iter_summary_columns(methods):
        lines = [column.title + " "]
        for cell, is_best in zip(column.cells, column.is_best, strict=True):
            mean, _, std = cell.partition(" ± ")
            lines += [mean + ("*" if is_best else " "), f"±{std} " if std else ""]
        width = max(map(len, lines))
        header = column.group.removesuffix("-OOD") if column.group != previous_group else ""
        blocks.append([line.rjust(width) for line in (f"{header} ", *lines)])
        previous_group = column.group
    rows = [" ".join(cells) for cells in zip(*blocks, strict=True)]
    names = ["", "", *(name for method in methods for name in (method.name + method.marker, ""))]
    name_width = min(_MAX_WIDTH - len(rows[0]), max(map(len, names)) + 2)
    lines = []
    for name, row in zip(names, rows, strict=True):
        if len(name) >= name_width:
            lines += [name, " " * name_width + row]
        else:
            lines.append(name.ljust(name_width) + row)
    lines.insert(2, "-" * (name_width + len(rows[0]) - 1))
    return "\n".join(line.rstrip() for line in lines if line.strip())


def _wrap_lines(lines: Iterable[str], indent: str = "") -> str:
    wrapper = textwrap.TextWrapper(
        _MAX_WIDTH, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False
    )
    return "\n".join(map(wrapper.fill, lines))
