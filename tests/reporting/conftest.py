"""Synthetic results and reports, which need no network."""

from pathlib import Path

import numpy as np
import pytest

from openood_replicas.reporting import page
from openood_replicas.reporting.report import Report
from openood_replicas.results import Result, SetScores

SETS = ["test", "near/tin", "far/svhn", "far/a_&%$"]
REPLICA_SETTINGS = {
    "recipe": {"name": "crop", "steps": [{"crop": {"padding": 4}}]},
    "sampling": "stratified",
    "seed": 0,
    "reduce": "median",
}


@pytest.fixture
def create_result():
    """All results of a seed share their noise, so a larger `shift` is better on every image."""

    def create_sets(shift, seed):
        noise, labels = np.random.default_rng(seed).normal(size=(4, 100)), np.zeros(100, int)
        noise[0] += shift
        return {n: SetScores(labels, conf, labels) for n, conf in zip(SETS, noise, strict=True)}

    def create_result(base, replicas, shift, matched_shift=None, seed=0):
        result = Result(base, replicas, create_sets(shift, seed))
        if replicas:
            result.settings = dict(REPLICA_SETTINGS)
        if matched_shift is not None:
            result.matched = create_sets(matched_shift, seed)
            result.settings["hyperparameters"] = {"shrinkage": 0.1}
        return result

    return create_result


@pytest.fixture
def create_report(create_result):
    """Each of `methods` holds the positional arguments of `create_result`."""

    def create_report(*methods, seeds=1, image_hash="a", **network):
        runs = [[create_result(*method, seed=seed) for method in methods] for seed in range(seeds)]
        run = {"arch": "resnet50", "sha256": "0", "temperature": None, "precision": "fp32"}
        run |= {"preprocessing": {"image_size": 224}, "training_finished": True} | network
        run["results"] = [
            {"postprocessor": r.postprocessor, "replicas": r.replicas, "sweep": []} | r.settings
            for r in runs[0]
        ]
        provenance = {
            "benchmark": "own",
            "shipped_benchmark": False,
            "fsood": False,
            "bank": "auto",
            "device": "cpu",
            "num_classes": 2,
            "shared_images": [],
            "runs": [run] * seeds,
            "sets": {name: {"images": 100, "sha256": image_hash} for name in ["train", *SETS]},
            "versions": {"openood-replicas": "0.2.0", "torch": "2.6"},
        }
        details = {f"scores/{i}/{n}": r.sets[n].conf for i, r in enumerate(runs[0]) for n in SETS}
        return Report(runs, provenance, details)

    return create_report


@pytest.fixture
def save_report(create_report, tmp_path, monkeypatch):
    """Save `create_report(...)` as NAME.json in a temporary working directory, and load it."""
    monkeypatch.chdir(tmp_path)

    def save_report(name, *methods, **options):
        create_report(*methods, **options).save_json(f"{name}.json")
        return Report.load(Path(f"{name}.json"))

    return save_report


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(page, "iter_figures", lambda report: [])
