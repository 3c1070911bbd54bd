"""The output of `suite`: each detector's margin to the best clean detector of each case."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from tabulate import tabulate

from ..files import format_csv
from ..results import Result
from .comparison import compute_method_difference, select_best_method
from .report import Report
from .rows import GAIN, Row
from .tables import format_difference
from .titles import format_count


def compute_margin_rows(case: str, results: Sequence[Result]) -> Iterator[Row]:
    """Yield a row for each detector and group. A matched baseline competes too, as `NAME*`."""
    by_name = {result.postprocessor: result for result in results}  # the largest replica count
    for result in list(by_name.values()):
        if result.matched:
            name = f"{result.base}*"
            by_name[name] = replace(
                result, base=name, replicas=0, sets=result.matched, matched=None
            )
    methods = Report([list(by_name.values())], {}).methods
    for group in methods[0].groups:
        best = select_best_method([method for method in methods if not method.replicas], group)
        for name, method in zip(by_name, methods, strict=True):
            metrics = method.rows[group]
            row: Row = {"case": case, "group": group.removesuffix("ood"), "postprocessor": name}
            row |= {"best_clean": best.base, "AUROC": metrics["AUROC"]}
            row["margin"], *row["margin_interval"] = compute_method_difference(method, best, group)
            if method.replicas:
                row |= {"gain": metrics[GAIN], "gain_interval": metrics[f"{GAIN}_interval"]}
            yield row


def format_suite_text(rows: Sequence[Row]) -> str:
    """Return all that `suite` prints for the `compute_margin_rows` of every case."""
    parts = [format_margin_table(rows), "", *describe_losses(rows)]
    matched = (row["postprocessor"] for row in rows if row["postprocessor"].endswith("*"))
    if names := ", ".join(dict.fromkeys(f"replica_{name[:-1]}" for name in matched)):
        parts.append(f"These differ from their plain rows in more than replicas: {names}.")
    return "\n".join(parts).rstrip()


def format_suite_csv(rows: Sequence[Row]) -> str:
    """Return the content of `suite --csv`."""
    labels = ["case", "group", "postprocessor", "best_clean"]
    differences = [key + suffix for key in ("margin", "gain") for suffix in ("", "_low", "_high")]
    table: list[list[object]] = [[*labels, "AUROC", *differences]]
    for row in rows:
        values = [row["AUROC"], row["margin"], *row["margin_interval"]]
        if "gain" in row:
            values += [row["gain"], *row["gain_interval"]]
        cells = [*(row[label] for label in labels), *(round(value, 2) for value in values)]
        table.append(cells + [""] * (len(table[0]) - len(cells)))
    return format_csv(table)


def format_margin_table(rows: Sequence[Row]) -> str:
    """Return a table of detectors by cases, sorted by mean margin. Cells are near / far."""
    cases = list(dict.fromkeys(row["case"] for row in rows))

    def format_cells(selected: Sequence[Row], key: str, number_format: str) -> Iterator[str]:
        for subset in [selected, *([row for row in selected if row["case"] == c] for c in cases)]:
            groups = ([row[key] for row in subset if row["group"] == g] for g in ("near", "far"))
            yield " / ".join(
                format(fmean(group), number_format) if group else "-" for group in groups
            )

    by_name: dict[str, list[Row]] = {}
    for row in rows:
        if not row["postprocessor"].endswith("*"):
            by_name.setdefault(row["postprocessor"], []).append(row)
    best_rows = [row for row in rows if row["postprocessor"] == row["best_clean"]]
    table = [["best clean AUROC", *format_cells(best_rows, "AUROC", ".1f")]]
    for name in sorted(by_name, key=lambda name: -fmean(row["margin"] for row in by_name[name])):
        table.append([name, *format_cells(by_name[name], "margin", "+.1f")])
    return tabulate(table, ["near / far", "mean", *cases], stralign="right")


def describe_losses(rows: Sequence[Row]) -> list[str]:
    """Return a sentence for each detector that has a negative gain, with the largest loss first."""
    gains = sorted((row for row in rows if "gain" in row), key=lambda row: row["gain"])
    losses: dict[str, list[Row]] = {}
    for row in gains:
        if round(row["gain"], 2) < 0:
            losses.setdefault(row["postprocessor"], []).append(row)
    if gains and not losses:
        return ["At the same fit and hyperparameters, replicas lower no AUROC."]
    sentences = []
    for name, (worst, *others) in losses.items():
        gain = format_difference(worst["gain"], *worst["gain_interval"])
        sentence = f"{name} loses AUROC on {worst['case']}'s {worst['group']} sets (gain {gain})"
        if others:
            sentence += f", and less in {format_count(len(others), 'other cell')}"
        sentences.append(f"{sentence}.")
    return sentences
