"""The runner's scores, forward pass counts, sweeps and gain baselines."""

import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from support import TensorSet, concatenate_scores, create_blobs, create_toy_loaders

from openood_replicas import UserError, evaluate
from openood_replicas.cli import main
from openood_replicas.data.benchmark import load_benchmark
from openood_replicas.detectors.base import DETECTORS
from openood_replicas.engine import selection
from openood_replicas.engine.image_source import ImageSource
from openood_replicas.replicas.recipe import load_recipe
from openood_replicas.replicas.sampler import ReplicaSpec, Sampler

JOB = {"postprocessor": "replica_knn", "replicas": 2, "ood": ["tin"]}
REPLICA_NAMES = [f"replica_{name}" for name in DETECTORS]


def get_replica_scores(report):
    return concatenate_scores(report.runs[0][-1])


@pytest.mark.parametrize("reduce", ["median", "mean", "features"])
@torch.no_grad()
def test_scores_match_plain_loop(run, net, data_root, reduce):
    benchmark = load_benchmark("cifar10", data_root)
    pixels = benchmark.test.load_pixels(benchmark.resize_crop)
    replicas = Sampler(load_recipe("crop"))(pixels, range(4))  # the checkpoint's recipe
    logits = torch.stack([net(benchmark.normalization(replica)) for replica in replicas])
    energies = logits.logsumexp(2).numpy()
    expected = {"median": np.median(energies, 0), "mean": energies.mean(0)}
    expected["features"] = logits.mean(0).logsumexp(1)
    report = run(postprocessor="replica_ebo", replicas=[4, 6], reduce=reduce, ood=["tin"])
    _, actual, _ = report.runs[0]
    np.testing.assert_allclose(actual.sets["test"].conf, expected[reduce], atol=1e-4)
    expected_classes = net(benchmark.normalization(pixels)).argmax(1).numpy()
    assert (actual.sets["test"].pred == expected_classes).all()
    is_correct = logits.argmax(2).numpy() == benchmark.test.labels
    assert actual.replica_accuracy == pytest.approx(100 * is_correct.mean())


def test_detectors_and_counts_share_forward_passes(run, batch_sizes):
    names = ["replica_knn", "replica_mds", "replica_cod", "msp"]
    run(postprocessor=names, replicas=[1, 2, 3], ood=["tin"], cache=False)
    assert sum(batch_sizes) == 240 + (40 + 11) * (1 + 3)


@pytest.mark.parametrize("reduce", ["median", "mean", "features"])
@pytest.mark.parametrize(("sampling", "pass_count"), [("stratified", 2), ("random", 9)])
@torch.no_grad()
def test_mirror_is_scored_once(run, net, data_root, batch_sizes, reduce, sampling, pass_count):
    options = {"augment": "flip", "reduce": reduce, "sampling": sampling}
    report = run(postprocessor="replica_ebo", ood=["tin"], cache=False, **options)
    assert sum(batch_sizes) == (40 + 11) * pass_count
    benchmark = load_benchmark("cifar10", data_root)
    pixels = benchmark.test.load_pixels(benchmark.resize_crop)
    replicas = Sampler(load_recipe("flip"), sampling)(pixels, range(8))
    logits = torch.stack([net(benchmark.normalization(replica)) for replica in replicas])
    logits = logits.mean(0, keepdim=True) if reduce == "features" else logits
    expected = (np.median if reduce == "median" else np.mean)(logits.logsumexp(2).numpy(), 0)
    np.testing.assert_allclose(report.runs[0][-1].sets["test"].conf, expected, atol=1e-4)


@pytest.mark.parametrize("batch_size", [1, 7])
def test_batch_size_changes_scores_only_by_rounding(run, batch_size):
    actual = get_replica_scores(run(**JOB, batch_size=batch_size, cache=False))
    np.testing.assert_allclose(actual, get_replica_scores(run(**JOB)), atol=1e-5)


def test_list_order_changes_no_score(run, data_root, tmp_path):
    shutil.copytree(data_root, tmp_path / "data")
    for path in (tmp_path / "data/benchmark_imglist/cifar10").iterdir():
        path.write_text("\n".join(path.read_text().splitlines()[::-1]))
    actual = run(**JOB, data_root=tmp_path / "data", cache=False).runs[0][1].sets["test"].conf
    np.testing.assert_allclose(actual[::-1], run(**JOB).runs[0][1].sets["test"].conf, atol=1e-5)


def test_sweep_selects_on_validation_and_skips_k_above_bank_size(run):
    plain, replicated = run(**JOB, sweep=True, augment="crop_flip_pixel@pixels.count=0,900").runs[0]
    assert [entry["hyperparameters"]["K"] for entry in plain.sweep] == [50, 100, 200]
    assert len(replicated.sweep) == 6
    best = max(replicated.sweep, key=lambda entry: entry["val_AUROC"])
    assert best == replicated.settings | {"val_AUROC": best["val_AUROC"]}
    assert best["recipe"]["name"].endswith("=0")


def test_explicit_k_above_bank_size_fails_before_forward_pass(run, tmp_path, batch_sizes):
    (tmp_path / "postprocessors").mkdir()
    text = "postprocessor: {postprocessor_args: {K: 241}}"
    (tmp_path / "postprocessors/knn.yml").write_text(text)
    with pytest.raises(UserError, match="bank's 240 images"):
        run(**JOB, config_root=tmp_path, cache=False)
    assert not batch_sizes


def test_evaluate_rejects_nan_outputs(net, data_root):
    net.conv1.weight.data[0] = torch.nan
    with pytest.raises(UserError, match="NaN"):
        evaluate(net, data_root=data_root)


def test_evaluate_does_not_modify_network(net, data_root):
    data = next(iter(create_toy_loaders(data_root)["id"]["test"]))["data"]
    expected = net(data)
    evaluate(net.train(), data_root=data_root, ood=["tin"], cache=False)
    assert net.training and torch.equal(net.eval()(data), expected)


def test_one_training_pass_fits_every_detector(run, tmp_path, monkeypatch):
    (tmp_path / "postprocessors").mkdir()
    text = "postprocessor: {postprocessor_args: {select_layers: True}}"
    (tmp_path / "postprocessors/cod.yml").write_text(text)
    row_counts, original = Counter(), ImageSource.map_batches

    def count_rows(source, function, description):
        row_counts[description] += len(source) if source.name == "train" else 0
        return original(source, function, description)

    monkeypatch.setattr(ImageSource, "map_batches", count_rows)
    run(postprocessor=list(DETECTORS), config_root=tmp_path, ood=["tin"])
    # fdbd, nci and fusion each find the head on two images.
    assert +row_counts == {"fitting": 240, "rotating": 120, "finding the head": 6}


def test_recipe_search_fits_augmented_bank_for_each_recipe(run):
    job = JOB | {"bank": "augmented"}
    for recipes in (["crop_flip", "crop"], ["crop", "crop_flip"]):  # the best is second in one
        actual = run(**job, augment=recipes)
        expected = run(**job, augment=actual.runs[0][1].settings["recipe"]["name"])
        np.testing.assert_array_equal(get_replica_scores(actual), get_replica_scores(expected))


def test_fit_hyperparameter_gets_one_fit_for_each_value():
    outputs, labels = create_blobs(2000)
    spec = ReplicaSpec(Sampler(load_recipe("identity")))
    method = selection.Method(DETECTORS["knn"](), [{"alpha": 0.3}, {"alpha": 1}], [spec])
    sets = {"train": TensorSet(outputs, labels, outputs)}
    [group] = selection._fit_groups([method], [method.grid], sets)
    assert [len(candidate.detector.state["bank"]) for candidate in group] == [600, 2000]


def assert_zero_gains(report):
    results = report.runs[0]
    plain_results = {result.base: result for result in results if not result.replicas}
    assert len(results) == 2 * len(plain_results) == 2 * len(DETECTORS)
    for result in (result for result in results if result.replicas):
        baseline = result.matched or plain_results[result.base].sets
        for name, scores in result.sets.items():
            np.testing.assert_array_equal(scores.conf, baseline[name].conf, result.base)
    assert {row.get("AUROC_gain") for row in report.rows} - {None} == {0}
    has_baseline = {result.base for result in results if result.matched}
    assert "mds" in has_baseline and not has_baseline & {"msp", "ebo", "knn", "fusion"}


@pytest.mark.parametrize("engine", ["native", pytest.param("openood", marks=pytest.mark.openood)])
@pytest.mark.slow
def test_identity_replica_gains_zero_on_images(run, engine):
    options = {"replicas": 1, "augment": "identity", "sweep": True, "precision": "auto"}
    assert_zero_gains(run(postprocessor=REPLICA_NAMES, ood=["tin"], engine=engine, **options))


def test_identity_replica_gains_zero_on_stored_features(checkpoint, data_root, tmp_path):
    command = ["extract", "--checkpoint", checkpoint, "--data-root", data_root, "--ood", "tin"]
    command += ["--replicas", "1", "--augment", "identity", "--precision", "fp32"]
    assert not main([*map(str, command), "--output", str(tmp_path / "features")])
    assert_zero_gains(evaluate(features=tmp_path / "features", postprocessor=REPLICA_NAMES))


def test_baseline_has_swept_values_of_replica_result(run, monkeypatch):
    def select_last_for_replicas(groups, sets):
        return {group[-1 if group[0].spec.count else 0]: [] for group in groups}

    monkeypatch.setattr(selection, "_select_candidates", select_last_for_replicas)
    plain, replicated = run(**JOB, sweep=True).runs[0]
    assert [r.settings["hyperparameters"]["K"] for r in (plain, replicated)] == [50, 200]
    expected, same_values = run(**JOB, set={"knn.K": 200}).runs[0]
    assert same_values.matched is None
    np.testing.assert_array_equal(replicated.matched["test"].conf, expected.sets["test"].conf)


@pytest.mark.parametrize("name", ["mds", "fusion"])
def test_baseline_has_augmented_bank_of_replica_result(run, monkeypatch, name):
    monkeypatch.setattr("openood_replicas.engine.fit.has_replica_feature_shift", lambda *_: True)
    monkeypatch.setattr(DETECTORS[name], "tolerates_replicas", False)
    monkeypatch.setattr(DETECTORS[name], "regularized_defaults", {})
    job = JOB | {"postprocessor": f"replica_{name}"}
    plain, replicated = run(**job).runs[0]
    expected, _ = run(**job, bank="augmented").runs[0]
    np.testing.assert_array_equal(replicated.matched["test"].conf, expected.sets["test"].conf)
    assert not np.allclose(plain.sets["test"].conf, expected.sets["test"].conf)
