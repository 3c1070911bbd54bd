"""The LaTeX table of an OOD paper: a row for each method, and FPR95 and AUROC for each set."""

import re
from collections.abc import Iterator, Sequence
from itertools import batched, chain, groupby
from typing import NamedTuple

from .method_results import (
    MethodResult,
    deduplicate_methods,
    describe_image_mismatch,
    mark_ambiguous_names,
)
from .report import Report
from .rows import GROUPS
from .tables import escape_latex, format_booktabs, format_latex_row, rank_values
from .titles import get_network_title, get_set_title

_FPR_KEYS = {"ood": "FPR@95", "id": "FPR@95_ID_positive"}  # by the positive class
_MAX_NETWORKS_PER_TABULAR = 3
_MAX_COLUMNS_WITH_STD = 12  # With more, far-OOD gets a second tabular.
_METRIC_HEADERS = {"AUROC": r"AUROC$\uparrow$", "ACC": "ID ACC"}
_PREAMBLE = r"""% Needs \usepackage{booktabs,graphicx}.
\begin{table*}
\centering
\caption{CAPTION}
\label{tab:LABEL}
\smallskip\footnotesize
\setlength{\tabcolsep}{3pt}
"""
_SHRINK_TO_LINE_WIDTH = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
_Block = dict[str, MethodResult]  # the methods of one network on one benchmark, by row title


class _Column(NamedTuple):
    headers: tuple[str, str]  # the two headers above the metric's
    dataset: str
    metric: str
    methods: _Block


def format_paper_table(reports: Sequence[Report], positive: str = "ood") -> str:
    """Return columns for each OOD set of one network, or near-OOD and far-OOD for several."""
    blocks, metrics = _group_by_network(reports), (_FPR_KEYS[positive], "AUROC")
    checkpoint_counts = sorted({len(report.provenance["runs"]) for report in reports} - {1})
    if len(blocks) == 1:
        [(title, block)] = blocks.items()
        columns = list(_iter_set_columns(block, metrics))
        far = [column for column in columns if column.headers[0] == get_set_title("farood")]
        near = [column for column in columns if column not in far]
        is_wide = checkpoint_counts and len(columns) > _MAX_COLUMNS_WITH_STD
        parts = [near, far] if is_wide and len(reports[0].methods[0].groups) > 1 else [columns]
        caption = [f"OOD detection on {title}. Average is the unweighted mean of the sets."]
    else:
        column_groups = [_iter_mean_columns(*item, metrics) for item in blocks.items()]
        batches = batched(column_groups, _MAX_NETWORKS_PER_TABULAR, strict=False)
        parts = [list(chain(*batch)) for batch in batches]
        caption = ["OOD detection. Near-OOD and far-OOD are unweighted means over their sets."]
    caption.append(
        f"Figures are in percent, and FPR95 takes {positive.upper()} as the positive class."
    )
    if counts := " or ".join(map(str, checkpoint_counts)):
        caption.append(
            f"With ±, they are the mean and standard deviation over {counts} checkpoints."
        )
    caption.append("The best in each column is bold, and the second best is underlined.")
    for title, block in blocks.items():
        prefix = f"†On {title}, " if len(blocks) > 1 else "†"
        caption += [prefix + m.describe_mismatch() for m in block.values() if m.marker]
    tabulars = (f"{_SHRINK_TO_LINE_WIDTH}\n{_format_tabular(part).rstrip()}}}\n" for part in parts)
    label = re.sub("[^A-Za-z0-9]+", "-", " ".join(report.name for report in reports))
    preamble = _PREAMBLE.replace("LABEL", label).replace("CAPTION", escape_latex(" ".join(caption)))
    return preamble + "\\par\\medskip\n".join(tabulars) + "\\end{table*}\n"


def _group_by_network(reports: Sequence[Report]) -> dict[str, _Block]:
    """Merge the reports of the same network on the same images, and return them by title."""
    groups: list[list[MethodResult]] = []
    for methods in (report.methods for report in reports):
        for group in groups:
            is_same_network = _get_network_key(group[0]) == _get_network_key(methods[0])
            if is_same_network and not describe_image_mismatch(group[0], methods[0]):
                group.extend(methods)
                break
        else:
            groups.append(methods)
    titles, blocks = [_get_block_title(group[0]) for group in groups], {}
    for title, group in zip(titles, groups, strict=True):
        methods = mark_ambiguous_names(deduplicate_methods(group))
        row_titles = [method.title for method in methods]  # A custom `KNN` collides with `knn`.
        key = title if titles.count(title) == 1 else f"{title}: {group[0].report_name}"
        blocks[key] = {m.title if row_titles.count(m.title) == 1 else m.name: m for m in methods}
    return blocks


def _get_network_key(method: MethodResult) -> list[list[object]]:
    keys = ("arch", "weights", "temperature", "preprocessing", "head", "prompts")
    # A network without a checkpoint file has no hash, so its accuracy identifies it.
    accuracy = method.rows[method.groups[0]].get("ACC", method.report_name)
    return [
        [*map(run.get, keys), run.get("sha256") or accuracy] for run in method.provenance["runs"]
    ]


def _get_block_title(method: MethodResult) -> str:
    benchmark = get_set_title(method.provenance["benchmark"])
    if method.provenance["fsood"]:
        benchmark += " (full-spectrum)"
    return ", ".join(filter(None, [benchmark, get_network_title(method.provenance["runs"][0])]))


def _iter_accuracy_column(block: _Block, header: str) -> Iterator[_Column]:
    group = next(iter(block.values())).groups[0]
    if all("ACC" in method.rows[group] for method in block.values()):
        yield _Column((header, ""), group, "ACC", block)


def _iter_set_columns(block: _Block, metrics: Sequence[str]) -> Iterator[_Column]:
    headers = {}
    for dataset in next(iter(block.values())).rows:  # the sets of a group, then their mean
        if dataset not in GROUPS:
            headers[dataset] = get_set_title(dataset)
            continue
        if len(headers) > 1:
            headers[dataset] = "Average"
        for name, header in headers.items():
            yield from (_Column((get_set_title(dataset), header), name, m, block) for m in metrics)
        headers = {}
    yield from _iter_accuracy_column(block, "")


def _iter_mean_columns(title: str, block: _Block, metrics: Sequence[str]) -> Iterator[_Column]:
    for group in next(iter(block.values())).groups:
        yield from (_Column((title, get_set_title(group)), group, m, block) for m in metrics)
    yield from _iter_accuracy_column(block, title)


def _format_cells(column: _Column) -> dict[str, str]:
    rows = [method.rows[column.dataset] for method in column.methods.values()]
    ranks = rank_values([row[column.metric] for row in rows], column.metric)
    cells = {}
    for title, row, rank in zip(column.methods, rows, ranks, strict=True):
        cell = f"{row[column.metric]:.2f}"
        if column.metric != "ACC" and len(rows) > 1 and rank < 2:
            cell = rf"\underline{{{cell}}}" if rank else rf"\textbf{{{cell}}}"
        std = row.get(f"{column.metric}_std")
        cells[title] = cell if std is None else rf"{cell}$_{{\pm{std:.2f}}}$"
    return cells


def _format_spanning_headers(headers: Sequence[tuple[str, ...]]) -> str:
    """Return a header row in which equal adjacent `headers` share a cell and a rule."""
    cells, rules, start = [""], "", 2
    for header, repeats in groupby(headers):
        count = len(list(repeats))
        cells.append(rf"\multicolumn{{{count}}}{{c}}{{{escape_latex(header[-1])}}}")
        if header[-1]:
            rules += rf"\cmidrule(lr){{{start}-{start + count - 1}}}"
        start += count
    return f"{format_latex_row(cells)}\n{rules}"


def _format_tabular(columns: Sequence[_Column]) -> str:
    header = [_format_spanning_headers([c.headers[:depth] for c in columns]) for depth in (1, 2)]
    metric_headers = (_METRIC_HEADERS.get(c.metric, r"FPR95$\downarrow$") for c in columns)
    header.append(format_latex_row(["Method", *metric_headers]))
    column_cells = [_format_cells(column) for column in columns]
    methods = {title: method for column in columns for title, method in column.methods.items()}
    marked = {title for c in columns for title, method in c.methods.items() if method.marker}
    bases, body = [method.base for method in methods.values()], []
    order = {t: (m.position or 0, bases.index(m.base), m.replicas) for t, m in methods.items()}
    for title in sorted(methods, key=order.__getitem__):
        label = escape_latex(f"{title}†" if title in marked else title)
        body.append(format_latex_row([label, *(cells.get(title, "--") for cells in column_cells)]))
    return format_booktabs("l" + "c" * len(columns), header, body)
