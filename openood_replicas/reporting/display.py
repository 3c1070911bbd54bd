"""`report --label` and `--rows`: the display names, and the selection and order of rows."""

from collections.abc import Iterator, Sequence

from ..errors import UserError
from .method_results import find_methods
from .report import Report


def _iter_matches(reports: Sequence[Report], name: str) -> Iterator[tuple[Report, int]]:
    """Yield the report and the index of each method that `name` stands for."""
    by_name = {report.name: report for report in reports}
    for method in find_methods([method for report in reports for method in report.methods], name):
        yield by_name[method.report_name], method.index


def apply_labels(reports: Sequence[Report], entries: Sequence[str]) -> None:
    """Set the `labels` of `reports` from `entries` of the form NAME=TEXT."""
    for entry in entries:
        name, _, text = entry.partition("=")
        if not (name and text.strip()):
            raise UserError(f"Write --label as NAME=TEXT, as in knn=Ours, not {entry}.")
        for report, index in _iter_matches(reports, name):
            report.labels[index] = text.strip()
    for report in (report for report in reports if report.labels):
        names: dict[str, str] = {}  # by title
        for method in report.methods:
            if (other := names.setdefault(method.title, method.name)) != method.name:
                raise UserError(
                    f"--label calls both {other} and {method.name} '{method.title}'. "
                    "Give each its own text."
                )


def select_rows(reports: Sequence[Report], names: Sequence[str]) -> list[Report]:
    """Limit `reports` to the methods `names`, if any. Return those that still have a row."""
    matches = [list(_iter_matches(reports, name)) for name in names]
    for position, pairs in enumerate(matches):
        for report, index in pairs:
            report.positions.setdefault(index, position)
    return [report for report in reports if report.positions or not names]
