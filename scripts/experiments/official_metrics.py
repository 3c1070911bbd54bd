"""Recompute OpenOOD's tables from the official checkpoints' per-image scores in kai422/SCALE."""

import argparse
import csv
import pickle
from collections import OrderedDict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from tables import save_table

from openood_replicas.networks.legacy_format import read_legacy_checkpoint
from openood_replicas.reporting.rows import compute_rows
from openood_replicas.reporting.tables import OPENOOD_COLUMNS, format_metric
from openood_replicas.results import Result, SetScores


def create_array(buffer, dtype, shape, order):
    return np.frombuffer(buffer, dtype).reshape(shape, order=order)


def load_storage(content):
    with TemporaryDirectory() as directory:
        path = Path(directory, "storage")
        path.write_bytes(content)
        return read_legacy_checkpoint(path)


def create_tensor(storage, offset, shape, stride, *_):
    return storage.as_strided(shape, stride, offset)


ALLOWED_GLOBALS = {
    "collections.OrderedDict": OrderedDict,
    "numpy.dtype": np.dtype,
    "numpy.core.numeric._frombuffer": create_array,
    "torch._utils._rebuild_tensor_v2": create_tensor,
    "torch.storage._load_from_bytes": load_storage,
}


class ScoreUnpickler(pickle.Unpickler):
    """An unpickler that builds only arrays and tensors."""

    def find_class(self, module, name):
        if f"{module}.{name}" not in ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"{module}.{name} is not allowed in a score file.")
        return ALLOWED_GLOBALS[f"{module}.{name}"]


def load_result(path, fsood):
    """Return the scores in `path`, with the covariate-shifted sets if `fsood`."""
    with path.open("rb") as file:
        scores = ScoreUnpickler(file).load()
    # ACC is the unmodified network's, in OpenOOD and in this package, and not the postprocessor's.
    sets = {"test": SetScores(scores["id_preds"].numpy(), *scores["id"]["test"][1:])}
    if fsood:
        for name, arrays in scores["csid"].items():
            sets[f"csid/{name}"] = SetScores(scores["csid_preds"][name].numpy(), *arrays[1:])
    for group in ("near", "far"):
        for name, arrays in scores["ood"][group].items():
            sets[f"{group}/{name}"] = SetScores(*arrays)
    return Result("scale", 0, sets)


def compare_table(table_path):
    """Print each cell of `table_path` that differs from the recomputed one, and return counts."""
    run_directory, protocol = table_path.parents[1], table_path.parent.name
    paths = sorted(run_directory.glob("s[0-9]/scores/scale.pkl"))
    runs = [[load_result(path, protocol == "fsood")] for path in paths]
    rows = {row["dataset"]: row for row in compute_rows(runs)}
    counts = {"cells": 0, "equal_cells": 0}
    with table_path.open(encoding="utf-8") as file:
        for expected_row in csv.DictReader(file):
            for metric in OPENOOD_COLUMNS:
                actual = format_metric(rows[expected_row[""]], metric)
                counts["cells"] += 1
                if actual == expected_row[metric]:
                    counts["equal_cells"] += 1
                else:
                    print(table_path, expected_row[""], metric, actual, "!=", expected_row[metric])
    return {"benchmark": run_directory.name.partition("_")[0], "protocol": protocol} | counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", type=Path, help="a clone of kai422/SCALE")
    paths = sorted(parser.parse_args().clone.glob("results/*_resnet18_*/*ood/scale.csv"))
    rows = [compare_table(path) for path in paths]
    print(*rows, sep="\n")
    save_table("official_metrics", rows)


if __name__ == "__main__":
    main()
