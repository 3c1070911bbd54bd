import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from support import concatenate_scores, create_blobs, create_config
from torch import nn

from openood_replicas import UserError, evaluate, fit_detector, load_detector
from openood_replicas.api.extraction import probe_classifier
from openood_replicas.api.job import Job
from openood_replicas.backbones.probe import fit_probe, select_probe_rows
from openood_replicas.data.benchmark import load_benchmark
from openood_replicas.networks.base import build_network


def create_headless_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Flatten())


def test_fit_probe_matches_scikit_learn():
    outputs, labels = create_blobs(120)
    features = 7 + 30 * (outputs.features + 4 * create_blobs(120, 1, outliers=True)[0].features)
    probe = fit_probe(features, labels, 4)
    standard = ((features - features.mean(0)) / features.std(0).mean()).double().numpy()
    expected = LogisticRegression(alpha=1 / probe.C, tol=1e-8).fit(standard, labels.numpy())
    actual = (features @ probe.weight.T + probe.bias).softmax(1)
    np.testing.assert_allclose(actual, expected.predict_proba(standard), atol=0.01)


def test_fit_probe_selects_strength_on_validation_rows():
    noise = torch.randn(60, 100, generator=torch.Generator().manual_seed(0))
    probe = fit_probe(noise, torch.arange(60) % 3, 3)  # which it could memorize
    assert probe.C <= 0.01 and probe.accuracy < 55
    outputs, labels = create_blobs(60)
    probe = fit_probe(outputs.features, labels, 4)
    assert probe.C >= 1 and probe.accuracy == 100


def test_select_probe_rows_keeps_rare_classes():
    labels = np.repeat([0, 1, 2], [90_000, 30_000, 4])
    assert np.bincount(labels[select_probe_rows(labels)]).tolist() == [9998, 9998, 4]
    assert select_probe_rows(np.repeat(np.arange(1000), 128)).sum() == 50_000


def test_probe_features_are_extracted_once_and_cached(run, batch_sizes, tmp_path, caplog):
    options = {"checkpoint": None, "ood": ["tin"], "cache_dir": tmp_path, "cache_key": "a"}
    first = run(network=create_headless_network(), postprocessor="knn", **options)
    assert sum(batch_sizes) == 240 + 40 + 11 and "The head is a linear probe" in caplog.text
    assert first.provenance["runs"][0]["head"] == "probe" and first.rows[0]["ACC"] > 75
    assert run(network=create_headless_network(), postprocessor="knn", **options).rows == first.rows
    assert sum(batch_sizes) == 291
    run(network=create_headless_network(), **options | {"cache_key": "b"})
    assert sum(batch_sizes) == 2 * 291


def test_probe_classifier_matches_automatic_probe(run, data_root):
    net = probe_classifier(
        create_headless_network(), "cifar10", data_root=data_root, precision="fp32"
    )
    logits, features = net(torch.randn(2, 3, 32, 32), return_feature=True)
    weight, bias = net.get_fc()
    np.testing.assert_allclose(logits.detach(), features.detach().numpy() @ weight.T + bias, 1e-3)
    options = {"checkpoint": None, "ood": ["tin"], "postprocessor": "ebo"}
    explicit, automatic = (
        run(network=network, **options) for network in (net, create_headless_network())
    )
    np.testing.assert_allclose(
        *(concatenate_scores(r.runs[0][0]) for r in (explicit, automatic)), atol=1e-4
    )
    assert explicit.provenance["runs"][0]["probe"] == automatic.provenance["runs"][0]["probe"]


@pytest.mark.openood
def test_probe_scores_match_openood_evaluator(run, data_root):
    from openood_replicas import register

    register()
    from openood.evaluation_api import Evaluator

    net = probe_classifier(
        create_headless_network(), "cifar10", data_root=data_root, precision="fp32"
    )
    options = {"checkpoint": None, "network": net, "ood": ["tin"]}
    names = ["replica_react", "nci", "vim"]
    actual, expected = (
        run(postprocessor=names, replicas=1, engine=engine, **options)
        for engine in ("native", "openood")
    )
    for actual_result, expected_result in zip(actual.runs[0], expected.runs[0], strict=True):
        np.testing.assert_allclose(
            concatenate_scores(actual_result), concatenate_scores(expected_result), 1e-3, 1e-3
        )
    evaluator = Evaluator(
        net, "cifar10", str(data_root), None, net.preprocessor, "ebo", num_workers=0
    )
    assert evaluator.eval_acc() == pytest.approx(actual.rows[0]["ACC"], abs=0.01)


def test_probe_replaces_checkpoint_head_only_on_request(data_root, tmp_path):
    torch.save(build_network("resnet18_32x32", 3, 4).state_dict(), tmp_path / "net.pt")
    options = {"checkpoint": tmp_path / "net.pt", "data_root": data_root, "precision": "fp32"}
    with pytest.raises(UserError, match=r"(?s)has 3 classes.*--head probe"):
        evaluate(**options)
    fit = {"postprocessor": "ebo", "false_alarm_rate": 0.2, "allow_chance": True}
    detector = fit_detector(head="probe", **fit, **options)
    detector.save(tmp_path / "detector")
    image = data_root / "images_classic/cifar10/test/0.png"
    assert load_detector(tmp_path / "detector")(image) == detector(image)


def test_probe_splits_validation_set_only_for_published_weights(data_root, monkeypatch):
    record = {"published": True, "arch": "timm:any"}
    monkeypatch.setattr(
        "openood_replicas.networks.loading.build_hub",
        lambda *_: (create_headless_network(), record),
    )

    def load_model(keys, **options):
        job = Job(create_config(data_root=data_root, precision="fp32", **options))
        benchmark = load_benchmark("cifar10", data_root, only=keys)
        return job.load_fitted_model(None, benchmark), benchmark

    model, benchmark = load_model(["train"], arch="timm:any")
    assert not {*benchmark.train.rows} & {*benchmark.val.rows} and model.config.is_recipe_guessed
    assert len(benchmark.train) == model.notes["probe"]["images"] == 240 - len(benchmark.val)
    assert set(np.bincount(benchmark.val.labels)) <= {5, 6}
    model, benchmark = load_model(["train"], network=create_headless_network())
    assert benchmark.val is None and not model.config.is_recipe_guessed


def test_probe_reports_missing_training_data(data_root):
    images = {"images": data_root / "images_classic"}
    test = images | {"list": data_root / "benchmark_imglist/cifar10/test_cifar10.txt"}
    far = {"svhn": data_root / "images_classic/svhn"}
    spec = {"image_size": 32, "mean": 0.5, "std": 0.5, "test": test, "far": far}
    with pytest.raises(UserError, match=r"(?s)no head.*--id-train"):
        evaluate(create_headless_network(), spec)
    with pytest.raises(UserError, match="'10' has none"):
        evaluate(create_headless_network(), spec | {"train": test, "num_classes": 11})
