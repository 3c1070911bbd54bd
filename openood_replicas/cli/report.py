"""The command `report`."""

import argparse
import sys
from pathlib import Path

from ..errors import UserError


def add_report_flags(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `report`."""
    add = parser.add_argument
    add("results", nargs="+", type=Path, help="Files that `eval --json` wrote.")
    add("--output", "-o", type=Path, metavar="DIR", help="The default is ./report.")
    add(
        "--compare",
        nargs="+",
        default=[],
        metavar="NAME",
        help="Print the paired difference of two methods, or of one and its best baseline, and "
        "write nothing without --output or --plot. NAME@FILE selects the results file.",
    )
    add(
        "--plot",
        nargs="+",
        default=[],
        metavar="NAME",
        help="Overlay these methods' ROC curves and histograms.",
    )
    add(
        "--rows",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="Show only these methods, in this order.",
    )
    add(
        "--label",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=TEXT",
        help="Call a method TEXT in tables and figures. Its replica rows follow a plain name.",
    )
    add(
        "--fpr-positive",
        choices=["ood", "id"],
        default="ood",
        help="The positive class of FPR95 in table.tex. The default is ood, as in OpenOOD.",
    )
    add(
        "--submission",
        metavar="TRAINING",
        help="Print rows for OpenOOD's leaderboard instead. TRAINING is as in CrossEntropy.",
    )


def run_report(flags: argparse.Namespace) -> None:
    """Turn saved results into an HTML page, figures and tables, or into leaderboard rows."""
    from ..files import format_csv
    from ..reporting.comparison import compare_methods
    from ..reporting.display import apply_labels, select_rows
    from ..reporting.leaderboard import LINK_PLACEHOLDER, SUBMISSION_COLUMNS, create_submission
    from ..reporting.method_results import mark_ambiguous_names
    from ..reporting.page import write_report
    from ..reporting.report import Report
    from ..reporting.text import format_comparison

    reports = [Report.load(path) for path in flags.results]
    names = [report.name for report in reports]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise UserError(
            f"Two results files are named {duplicates[0]}, and each needs its own directory. "
            "Rename one."
        )
    if flags.label and flags.submission:
        raise UserError("--submission uses the leaderboard's names. Omit --label.")
    apply_labels(reports, flags.label)
    reports = select_rows(reports, flags.rows)
    if flags.submission:
        file, rows, papers = create_submission([r.methods for r in reports], flags.submission)
        sys.stdout.write(format_csv([SUBMISSION_COLUMNS, *rows]))
        message = f"Add these rows, without the header, to {file} in the board's repository.\n"
        if papers:
            message += f"Add these lines to its utils/papers.csv:\n{format_csv(papers.items())}"
        if LINK_PLACEHOLDER in papers.values():
            message += f"Replace {LINK_PLACEHOLDER} with the URL of the method's paper or code.\n"
        sys.stderr.write(message)
        return
    if flags.compare:
        methods = mark_ambiguous_names(method for report in reports for method in report.methods)
        print(format_comparison(compare_methods(methods, flags.compare)))
    if flags.output or flags.plot or not flags.compare:
        directory = flags.output or Path("report")
        print(write_report(reports, directory, flags.plot, flags.compare, flags.fpr_positive))
