"""Convert the files that `eval --json` or `reproduce` wrote to one data file in docs/results."""

import argparse
from pathlib import Path

from tables import save_table

from openood_replicas.reporting.report import Report

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("name", help="the stem of the data file")
parser.add_argument("results", nargs="+", type=Path)
options = parser.parse_args()

reports = [Report.load(path) for path in options.results]
rows = [{"run": report.name} | row for report in reports for row in report.rows]
save_table(options.name, rows, reports)
