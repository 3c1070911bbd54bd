"""Adaptive defaults, and the checks of the bank and the recipe."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from support import TensorSet, concatenate_scores, create_blobs, create_toy_loaders

from openood_replicas import ReplicaMedian, fit_detector
from openood_replicas.config.resolver import create_default_layer
from openood_replicas.data.benchmark_config import find_benchmark_config
from openood_replicas.detectors.base import DETECTORS, Outputs
from openood_replicas.engine.replica_checks import select_accuracy_preserving_sampler
from openood_replicas.engine.selection import Method, fit_and_select_methods
from openood_replicas.replicas.recipe import load_recipe
from openood_replicas.replicas.sampler import ReplicaSpec, Sampler

SAMPLER = Sampler(load_recipe("identity"))


@dataclass
class BorderedSet(TensorSet):
    """Clean images leave the last channel empty. Their replicas may activate it."""

    def select_rows(self, rows):
        return BorderedSet(*vars(super().select_rows(rows)).values())

    def get_replica_outputs(self, sampler, indices):
        return self.get_rotated_outputs()


def create_bordered_set(count, border, seed=0, outliers=False):
    outputs, labels = create_blobs(count, seed, outliers=outliers)
    noise = torch.rand(count, 1, generator=torch.Generator().manual_seed(seed))
    clean, replica = (
        Outputs(outputs.logits, torch.cat([outputs.features, size * noise], 1), outputs.stages)
        for size in (1e-4, border or 1e-4)
    )
    return BorderedSet(clean, labels, replica)


def fit_candidates(detector, border):
    method = Method(detector, [{}], [ReplicaSpec(SAMPLER, n, bank="auto") for n in (0, 1)])
    sets = {"train": create_bordered_set(400, border)}
    return list(fit_and_select_methods([method], lambda _: sets, "fp32", torch.device("cpu"))[0])


def compute_replica_auroc(candidate, border):
    sets = create_bordered_set(100, border, 1), create_bordered_set(100, border, 2, outliers=True)
    scores = candidate.detector.score_grid(
        Outputs.from_batches(s.get_rotated_outputs() for s in sets),
        [candidate.hyperparameter_values],
    )[0]
    return roc_auc_score([1] * 100 + [0] * 100, scores)


@pytest.mark.parametrize("name", ["mds", "mds_norm", "mds_balanced", "ssd", "cod_md"])
def test_only_replica_form_is_shrunk(name):
    clean, replicated = fit_candidates(DETECTORS[name](), border=1)
    assert "shrinkage" not in clean.to_dict()["hyperparameters"]
    assert replicated.to_dict()["hyperparameters"]["shrinkage"] > 0
    assert replicated.to_dict()["bank"] == "clean" and compute_replica_auroc(replicated, 1) > 0.95


@pytest.mark.parametrize(("border", "bank"), [(1, "augmented"), (0, "clean")])
def test_unshrunk_detector_fits_on_replicas_if_their_features_shift(border, bank):
    detector = DETECTORS["mds"]()
    detector.explicit_keys = {"shrinkage"}
    clean, replicated = fit_candidates(detector, border)
    assert replicated.to_dict()["bank"] == bank and compute_replica_auroc(replicated, border) > 0.95
    assert not clean.spec.bank_sampler and (compute_replica_auroc(clean, border) < 0.7) == bool(
        border
    )


@pytest.fixture
def custom_config(data_root):
    """The toy benchmark as a user's benchmark: about 24 training images to a class."""
    spec = find_benchmark_config("cifar10", data_root)[0] | {"name": "mine", "base": data_root}
    return {key: value for key, value in spec.items() if key != "pixel_rules"}


@pytest.mark.parametrize("sweep", [False, True])
def test_k_and_shrinkage_adapt_only_outside_openood_benchmarks(run, custom_config, sweep):
    def get_hyperparameters(**options):
        results = run(postprocessor=["knn", "mds"], ood=["tin"], sweep=sweep, **options).runs[0]
        return [result.settings["hyperparameters"] for result in results]

    knn, mds = get_hyperparameters(id_data=custom_config)
    assert (knn["K"], mds["shrinkage"]) == (2, 0.1)
    knn, mds = get_hyperparameters(id_data=custom_config, set=["knn.K=50", "mds.shrinkage=0"])
    assert knn["K"] == 50 and "shrinkage" not in mds
    knn, mds = get_hyperparameters()
    assert knn["K"] >= 50 and "shrinkage" not in mds


def test_gain_excludes_shrinkage(run):
    job = {"replicas": 1, "augment": "identity", "ood": ["cifar100"]}
    report = run(postprocessor="replica_mds", fsood=True, **job)  # or both may be 100
    assert report.rows[-1]["AUROC_gain"] == 0 != report.rows[-1]["AUROC_over_plain"]


@pytest.mark.parametrize("name", ["knn", "mds", "fusion"])
def test_front_ends_have_same_defaults(name, run, custom_config, net, data_root):
    options = {"postprocessor": f"replica_{name}", "replicas": 2, "sweep": False}
    expected = run(id_data=custom_config, ood=["tin"], **options).runs[0][1].sets["test"].conf
    loaders, postprocessor = create_toy_loaders(data_root), ReplicaMedian(name, 2, precision="fp32")
    for loader in loaders["id"].values():
        loader.dataset.name = "mine"
    postprocessor.setup(net, loaders["id"], {})
    actual = postprocessor.inference(net, loaders["id"]["test"])[1]
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)
    paths = loaders["id"]["test"].dataset.images.source
    calibration_directory = data_root / "images_classic/cifar10/test"
    saved = fit_detector(
        net, custom_config, calibration=calibration_directory, precision="fp32", **options
    )
    np.testing.assert_allclose([v.score for v in saved(paths)], expected, rtol=1e-3, atol=1e-3)


def test_recipe_check_replaces_only_guessed_recipe(run, net, monkeypatch, caplog):
    monkeypatch.setattr(
        "openood_replicas.backbones.model.add_default_recipe",
        lambda config, *_: config.with_layers(create_default_layer(augment="tissue")),
    )
    del net.training_record["recipe"]
    digits = {"base": run.keywords["data_root"], "num_classes": 10}
    digits |= {
        k: find_benchmark_config("cifar10", digits["base"])[0][k] for k in ("val", "test", "near")
    }
    job = {"network": net, "checkpoint": None, "id_data": digits, "postprocessor": "replica_ebo"}
    guessed = run(**job).runs[0][1]
    assert guessed.settings["recipe"]["name"] == "nudge"  # a mirror changes a digit too
    assert "tissue costs" in caplog.text and "flip costs" in caplog.text
    explicit = run(**job, augment="tissue").runs[0][1]
    assert not np.allclose(concatenate_scores(explicit), concatenate_scores(guessed))


@pytest.mark.parametrize(
    ("error_count", "expected"), [(9, "crop_flip"), (14, "crop_flip"), (24, "nudge")]
)
def test_recipe_check_needs_significant_loss(error_count, expected):
    """Of 400 images, 9 are 2.25 points. The limit is 2."""
    labels = torch.zeros(400, dtype=torch.long)
    logits = torch.eye(2)[labels], torch.eye(2)[(torch.arange(400) < error_count).long()]
    clean, replicas = (Outputs(values, values) for values in logits)
    sampler, val = Sampler(load_recipe("crop_flip")), BorderedSet(clean, labels, replicas)
    assert select_accuracy_preserving_sampler(sampler, val).recipe.name == expected
