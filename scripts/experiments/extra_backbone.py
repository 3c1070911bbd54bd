"""`replica_fusion` with and without an extra backbone, on the suite's CIFAR cases and on digits."""

import argparse
from dataclasses import replace

from tables import save_table

from openood_replicas.api.fit_defaults import BACKBONE
from openood_replicas.api.job import Job
from openood_replicas.api.runs import open_benchmark
from openood_replicas.api.suite import Case, load_case
from openood_replicas.cli.parser import add_option_flags, read_config
from openood_replicas.config.options import get_options
from openood_replicas.config.resolver import create_argument_layer
from openood_replicas.detectors.base import DETECTORS
from openood_replicas.reporting.comparison import compute_method_difference, select_best_method
from openood_replicas.reporting.report import Report

CASES = ("digits", "w32", "dense100", "w32cos", "dense10")
LIMITS = {"train": 4000, "val": 300, "test": 800, "ood_val": 300, "near": 400, "far": 100}
LINEAR_HEAD_DETECTORS = ("fdbd", "nci", "vim")


def evaluate_case(name, config, **options):
    """Return the results of the case `name`. The CIFAR sets are sampled down to `LIMITS`."""
    config = config.with_layers(create_argument_layer(replicas=4, **options))
    if name == "digits":
        job = Job(config)
        return Case(job, open_benchmark(job)).evaluate().runs[0]
    case = load_case(name, config)
    sets = case.benchmark.get_datasets()
    case.benchmark.set_datasets({key: sets[key].sample(LIMITS[key.split("/")[0]]) for key in sets})
    return case.evaluate().runs[0]


def iter_rows(name, config):
    """Yield a row for near OOD and one for far OOD, with paired intervals."""
    names = [*DETECTORS, "gen", *LINEAR_HEAD_DETECTORS, "replica_fusion"]
    if name == "w32cos":
        names = [x for x in names if x not in LINEAR_HEAD_DETECTORS]
    results = evaluate_case(name, config, postprocessor=list(dict.fromkeys(names)))
    extra = evaluate_case(name, config, postprocessor="replica_fusion", extra_backbone=BACKBONE)
    *methods, _, fused = Report([results + [replace(x, base="extra") for x in extra]], {}).methods
    [alone] = (method for method in methods if method.replicas)
    for group in fused.groups:
        best = select_best_method([method for method in methods if not method.replicas], group)
        row = {"case": name, "group": group.removesuffix("ood"), "best_clean": best.base}
        row["AUROC"] = fused.rows[group]["AUROC"]
        for key, baseline in (("margin", best), ("gain", alone)):
            row[key], *row[f"{key}_interval"] = compute_method_difference(fused, baseline, group)
        print(row, flush=True)
        yield row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_option_flags(parser, get_options("data_root", "cache_dir", "device"))
    config = read_config(parser.parse_args())
    save_table("extra_backbone", [row for name in CASES for row in iter_rows(name, config)])
