"""A table of docs/results.md: each detector's AUROC with --precision int8, against fp32."""

import argparse
from pathlib import Path

from tables import save_table

from openood_replicas.api.suite import load_case
from openood_replicas.config.resolver import create_argument_layer, resolve_config

CASES = ["w32", "w32cos", "dense10", "dense100"]
DETECTORS = ["msp", "mls", "ebo", "replica_knn", "nnguide", "mds", "rmds", "cod", "fusion"]


def evaluate_case(case, data_root, names, precision):
    """Return the AUROC by (postprocessor, OOD group), and the precision after any fallback."""
    layer = create_argument_layer(
        data_root=data_root, postprocessor=names, precision=precision, replicas=2
    )
    report = load_case(case, resolve_config(layer)).evaluate()
    group_rows = (row for row in report.rows if row["dataset"] in ("nearood", "farood"))
    aurocs = {(row["postprocessor"], row["dataset"]): row["AUROC"] for row in group_rows}
    return aurocs, report.provenance["runs"][0]["precision"]


def iter_case_rows(case, data_root):
    fp32_aurocs, _ = evaluate_case(case, data_root, DETECTORS, "fp32")
    for name in DETECTORS:  # one run each, since a fallback applies to all of a run's detectors
        aurocs, precision = evaluate_case(case, data_root, [name], "int8")
        for (postprocessor, dataset), auroc in aurocs.items():
            yield {
                "case": case,
                "postprocessor": postprocessor,
                "dataset": dataset,
                "precision": precision,
                "fp32": fp32_aurocs[postprocessor, dataset],
                "change": auroc - fp32_aurocs[postprocessor, dataset],
            }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", type=Path, required=True, help="as for `suite`")
    data_root = parser.parse_args().data_root
    save_table("int8", [row for case in CASES for row in iter_case_rows(case, data_root)])
