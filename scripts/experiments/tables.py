"""Results as small data files in docs/results, from which make_tables.py fills the docs."""

import csv
import json
from pathlib import Path

RESULTS_DIRECTORY = Path(__file__).parents[2] / "docs/results"
OMITTED_KEYS = ("AUPR_IN", "AUPR_OUT", "TNR@95")


def _flatten_row(row):
    for key, value in row.items():
        if isinstance(value, list):
            low, high = value
            yield f"{key}_low", round(low, 3)
            yield f"{key}_high", round(high, 3)
        elif key not in OMITTED_KEYS:
            yield key, round(value, 3) if isinstance(value, float) else value


def save_table(name, rows, reports=()):
    """Write `rows` to NAME.csv, and the provenance of any `reports` to NAME.provenance.jsonl."""
    rows = [dict(_flatten_row(row)) for row in rows]
    columns = list(dict.fromkeys(key for row in rows for key in row))
    with (RESULTS_DIRECTORY / f"{name}.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    lines = []
    for report in reports:
        [run] = report.provenance["runs"]
        run = run | {"checkpoint": Path(run["checkpoint"]).name, "results": run["results"][-1:]}
        lines.append(json.dumps(report.provenance | {"runs": [run]}) + "\n")
    if lines:
        (RESULTS_DIRECTORY / f"{name}.provenance.jsonl").write_text("".join(lines))


def load_table(name):
    """Return the rows of NAME.csv. Every value is a string."""
    with (RESULTS_DIRECTORY / f"{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))
