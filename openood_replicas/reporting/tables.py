"""Format metric rows as text cells, and tables as Markdown and LaTeX."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from tabulate import tabulate

from .rows import GAIN, OVER_PLAIN, Row

OPENOOD_COLUMNS = ("FPR@95", "AUROC", "AUPR_IN", "AUPR_OUT", "ACC")
Table = list[dict[str, str]]
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%#_{}"}
    | {character: f"{{{character}}}" for character in "[*"}  # `\\` would parse them as arguments
    | {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}", "|": r"\textbar{}"}
    | {"$": r"$\$$"}  # in text mode, LaTeX may use a Type 3 font for it
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "†": r"$^\dagger$"}
)


def format_metric(row: Row, key: str) -> str:
    """Format `row[key]`: a gain with its interval, another metric with any std, or "" if absent."""
    if key not in row:
        return ""
    if key in (GAIN, OVER_PLAIN):
        return format_difference(row[key], *row[f"{key}_interval"])
    if f"{key}_std" in row:
        return f"{row[key]:.2f} ± {row[f'{key}_std']:.2f}"
    return f"{row[key]:.2f}"


def format_difference(difference: float, low: float, high: float) -> str:
    """Format a signed difference with its interval."""
    return f"{difference:+.2f} [{low:+.2f}, {high:+.2f}]"


def format_metric_cells(row: Row) -> dict[str, str]:
    """Return the cells of OpenOOD's table for `row`, followed by any gains."""
    keys = (*OPENOOD_COLUMNS, "FPR@95_ID_positive", GAIN, OVER_PLAIN)
    return {key: format_metric(row, key) for key in keys if key in row}


def rank_values(values: Sequence[float], metric: str) -> list[int]:
    """Return dense ranks, with 0 for the best. Values that are equal to two decimals tie."""
    rounded = [float(f"{value:.2f}") for value in values]
    order = sorted(set(rounded), reverse=metric == "AUROC")
    return [order.index(value) for value in rounded]


def format_set_sizes(sets: dict[str, dict[str, Any]]) -> str:
    """Return a sentence with the image count of each of `provenance["sets"]`."""
    sizes = []
    for name, metadata in sets.items():
        size = f"{name} {metadata['images']:,}"
        if skipped := metadata.get("skipped"):
            size += f" (skipped {skipped:,} non-image {'file' if skipped == 1 else 'files'})"
        sizes.append(size)
    return f"Images: {'; '.join(sizes)}."


def fill_missing_cells(table: Table) -> Table:
    """Give every row of `table` the same columns."""
    columns = dict.fromkeys(key for cells in table for key in cells)
    return [{key: cells.get(key, "") for key in columns} for cells in table]


def format_markdown(table: Table) -> str:
    """Return `table` as GitHub Markdown."""

    def escape_cell(cell: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(cell.split()))

    rows = [map(escape_cell, cells.values()) for cells in table]
    return tabulate(rows, list(map(escape_cell, table[0])), "github", disable_numparse=True) + "\n"


def format_latex(table: Table) -> str:
    """Return `table` as a booktabs tabular."""
    header = format_latex_row(map(escape_latex, table[0]))
    body = [format_latex_row(map(escape_latex, cells.values())) for cells in table]
    return format_booktabs("l" * len(table[0]), [header], body)


def escape_latex(text: str) -> str:
    """Return LaTeX source that prints `text` literally."""
    return re.sub("-(?=-)", "-{}", " ".join(text.split()).translate(_LATEX_ESCAPES))


def format_latex_row(cells: Iterable[str]) -> str:
    """Join escaped `cells` into one row of a tabular."""
    return " & ".join(cells) + r" \\"


def format_booktabs(alignment: str, header: list[str], body: list[str]) -> str:
    """Return a tabular with the formatted rows `header` and `body`."""
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", *header, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])
