"""The CIFAR-10 tables of docs/results.md. The flags are those of `fit`."""

import argparse
from dataclasses import replace

import numpy as np
import torch
from tables import save_table

from openood_replicas.api.fitting import fit_and_calibrate
from openood_replicas.api.job import Job
from openood_replicas.cli.parser import add_option_flags, read_config
from openood_replicas.config.options import FIT_OPTIONS
from openood_replicas.config.resolver import create_argument_layer
from openood_replicas.data.splits import draw_splits
from openood_replicas.deploy.calibration import Guarantee, StoppingRule, compute_p_values
from openood_replicas.device import get_fastest_precision
from openood_replicas.engine.fit import fit_candidates
from openood_replicas.engine.scoring import Candidate
from openood_replicas.engine.selection import score_set
from openood_replicas.reporting.metrics import compute_interval

REPLICA_COUNT, RATE = 32, 0.05


def measure_false_alarms(config):
    """Yield the flagged percentage of the ID test set at two rates."""
    detector = fit_and_calibrate(config)
    paths = Job(config).open_benchmark(["test"]).get_split("test").source
    p_values = np.array([verdict.p_value for verdict in detector(paths)])
    for rate in (0.01, 0.05):
        expected = np.array(Guarantee(len(detector.calibration), rate).compute_range(len(paths)))
        yield {
            "rate": 100 * rate,
            "realised": 100 * (p_values <= rate).mean(),
            "range": list(100 * expected),
        }


def iter_running_scores(config):
    """Yield (detector name, reducer, running scores (replicas, images) by set)."""
    names = ["replica_knn", "replica_fusion"]
    layer = create_argument_layer(postprocessor=names, replicas=REPLICA_COUNT)
    job = Job(config.with_overrides(layer))
    benchmark = job.open_benchmark(["train", "val", "test", "near", "far"])
    validation = benchmark.get_split("val")
    [mask] = draw_splits(np.zeros(len(validation), int), [len(validation) / 2])
    # `val` tunes the stopping rule, and `ood_val` carries the ID calibration images.
    benchmark = replace(
        benchmark, val=validation.select_rows(~mask), ood_val=validation.select_rows(mask)
    )
    model = job.load_fitted_model(job.checkpoints[0], benchmark)
    knn, fusion = job.create_methods(model, benchmark)
    variants = [(knn, "mean"), (knn, "median"), (fusion, "features")]
    unfitted = [
        Candidate(method.detector, {}, replace(method.specs[-1], reduce=reducer))
        for method, reducer in variants
    ]
    with job.open_datasets(model, benchmark) as get_datasets:
        sets = get_datasets(get_fastest_precision(job.device))
        fitted = fit_candidates(unfitted, sets)
        candidates = [
            replace(fitted[candidate], spec=replace(fitted[candidate].spec, count=count))
            for candidate in unfitted
            for count in range(1, REPLICA_COUNT + 1)
        ]
        scores = {
            name: torch.from_numpy(score_set(source, candidates, name)[0]).split(REPLICA_COUNT)
            for name, source in sets.items()
            if name != "train"
        }
    for index, (method, reducer) in enumerate(variants):
        running_scores = {
            "tuning": scores["val"][index],
            "calibration": scores["ood_val"][index],
            "ID": scores["test"][index],
            "OOD": torch.cat([scores[name][index] for name in scores if "/" in name], 1),
        }
        yield method.detector.name, reducer, running_scores


def apply_stopping_rule(running_scores, rule):
    """Return the score and the replica count of each image under `rule`."""
    is_undecided = torch.stack(
        [rule.is_undecided(scores, n) for n, scores in enumerate(running_scores[:-1], 1)]
    )
    last_indices = is_undecided.cumprod(0).sum(0)
    return running_scores.gather(0, last_indices[None])[0], last_indices + 1


def summarize_mean(name, values):
    """Return the mean of `values` and its bootstrap interval."""
    values, generator = values.double().numpy(), np.random.default_rng(0)
    means = [generator.choice(values, len(values)).mean() for _ in range(1000)]
    return {name: values.mean(), f"{name}_interval": compute_interval(np.array(means))}


def measure_early_stopping(config):
    """Yield each detector's agreement with all 32 replicas, and the replica count it used."""
    for name, reducer, running_scores in iter_running_scores(config):
        rule = StoppingRule.fit(running_scores["tuning"], RATE)
        early_calibration = (
            apply_stopping_rule(running_scores["calibration"], rule)[0].sort().values
        )
        full_calibration = running_scores["calibration"][-1].sort().values
        for images in ("ID", "OOD"):
            scores, replica_counts = apply_stopping_rule(running_scores[images], rule)
            early = compute_p_values(scores, early_calibration) <= RATE
            full = compute_p_values(running_scores[images][-1], full_calibration) <= RATE
            yield {
                "detector": name,
                "reduce": reducer,
                "images": images,
                "flagged": 100 * early.double().mean().item(),
                **summarize_mean("agreement", 100 * (early == full)),
                **summarize_mean("replicas", replica_counts),
            }


TABLES = {"false_alarms": measure_false_alarms, "early_stopping": measure_early_stopping}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    add_option_flags(parser, FIT_OPTIONS)
    flags = parser.parse_args()
    save_table(flags.table, list(TABLES[flags.table](read_config(flags))))
