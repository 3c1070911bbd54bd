"""Every kind of method gives the same scores in every front end. Only documented names are used."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from pytorch_ood.detector import KNN, EnergyBased
from released import toy
from sklearn.mixture import GaussianMixture
from torch.utils.data import DataLoader

from openood_replicas import (
    Detector,
    ReplicaMedian,
    evaluate,
    fit_detector,
    load_classifier,
    load_detector,
    register,
)
from openood_replicas.cli import main

CHECKPOINT = toy.RELEASED_DIRECTORY / "finished/best.ckpt"
MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
REPLICA_COUNT = 3
REPLICA_OPTIONS = {"augment": "crop_flip", "sampling": "stratified", "seed": 0, "bank": "clean"}
LIST_NAMES = {"test": "test_cifar10", "near/tin": "test_tin"}


def compute_margin(logits):
    largest, second_largest = logits.topk(2).values.unbind(1)
    return largest - second_largest


def compute_clipped_energy(features, weight, bias):
    return (features.clamp(max=1) @ weight.T + bias).logsumexp(1)


def compute_max_logit(net, images):
    return net(images).amax(1)


class NearestClassMean:
    def fit(self, features, labels):
        self.means = np.stack([features[labels == label].mean(0) for label in np.unique(labels)])

    def score_samples(self, features):
        return -np.linalg.norm(features[:, None] - self.means, axis=2).min(1)


@dataclass
class StreamingMean(Detector):
    def start(self, images):
        self.image_count = images
        self.state["mean"] = torch.zeros(())

    def partial_fit(self, outputs, labels):
        self.state["mean"] = self.state["mean"] + outputs.features.sum(0) / self.image_count

    def score(self, outputs):
        return -(outputs.features - self.state["mean"]).norm(dim=1)


class MeanFeaturePostprocessor:
    @torch.no_grad()
    def setup(self, net, id_loader_dict, ood_loader_dict):
        batches = id_loader_dict["train"]
        features = [net(batch["data"], return_feature=True)[1] for batch in batches]
        self.mean = torch.cat(features).mean(0)

    @torch.no_grad()
    def postprocess(self, net, data):
        logits, features = net(data, return_feature=True)
        return logits.argmax(1), -(features - self.mean).norm(dim=1)


BUILTIN_METHODS = ["ebo", "knn", "mds", "nnguide", "cod", "fusion"]
# Each entry creates the method, so that no front end receives an instance that another has fitted.
CUSTOM_METHODS = {
    "function of logits": lambda: compute_margin,
    "function of weight and bias": lambda: compute_clipped_energy,
    "function of net and images": lambda: compute_max_logit,
    "estimator instance": NearestClassMean,
    "estimator class": lambda: NearestClassMean,
    "scikit-learn": partial(GaussianMixture, covariance_type="diag"),
    "pytorch-ood on features": partial(KNN, None, k=5),
    "pytorch-ood on logits": partial(EnergyBased, None),
    "Detector subclass": StreamingMean,
    "OpenOOD-style instance": MeanFeaturePostprocessor,
    "OpenOOD-style class": lambda: MeanFeaturePostprocessor,
}
METHOD_KINDS = [*BUILTIN_METHODS, *CUSTOM_METHODS]


def create_method(kind):
    return CUSTOM_METHODS[kind]() if kind in CUSTOM_METHODS else kind


class NamedDataset(list):
    name = ""  # as in OpenOOD, `<benchmark>_<split>` selects the benchmark's default settings


@dataclass
class ToyBenchmark:
    root: object
    runner_scores: dict = field(default_factory=dict)

    @property
    def options(self):
        options = {"id_data": "cifar10", "data_root": self.root, "checkpoint": CHECKPOINT}
        return options | {"precision": "fp32", "device": "cpu", "sweep": False}

    def list_images(self, list_name):
        lines = (self.root / f"benchmark_imglist/cifar10/{list_name}.txt").read_text().splitlines()
        entries = map(str.split, lines)
        return [(self.root / "images_classic" / path, int(label)) for path, label in entries]

    def create_loader(self, list_name):
        samples = NamedDataset()
        samples.name = f"cifar10_{list_name.partition('_')[0]}"
        for path, label in self.list_images(list_name):
            with Image.open(path) as image:
                pixels = (torch.tensor(np.array(image)) / 255 - torch.tensor(MEAN)) / torch.tensor(
                    STD
                )
            samples.append({"data": pixels.permute(2, 0, 1), "label": label})
        return DataLoader(samples, batch_size=47)

    def get_runner_scores(self, kind):
        if kind not in self.runner_scores:
            method = ReplicaMedian(create_method(kind), REPLICA_COUNT, **REPLICA_OPTIONS)
            report = evaluate(postprocessor=method, ood=["tin"], **self.options)
            self.runner_scores[kind] = get_replica_scores(report)
        return self.runner_scores[kind]


def get_replica_scores(report):
    return np.concatenate([report.runs[0][-1].sets[name].conf for name in LIST_NAMES])


def assert_scores_equal(actual, expected):
    assert len(np.unique(expected)) == len(expected) == 24
    np.testing.assert_allclose(actual, expected, rtol=2e-4, atol=2e-4 * np.std(expected))


@pytest.fixture(scope="module")
def benchmark(tmp_path_factory):
    root = tmp_path_factory.mktemp("parity")
    toy.write_benchmark(root, toy.SIZES | {"train_cifar10": 200})
    for name in ("cifar10", "cifar100", "tin", "mnist", "svhn", "texture", "places365"):
        # OpenOOD downloads a data set whose directory is missing or empty.
        (root / "images_classic" / name / name).mkdir(parents=True)
    (root / "benchmark_imglist/cifar10/test_cifar10c.txt").write_text("test_cifar10/0.ppm 0\n")
    return ToyBenchmark(root)


@pytest.fixture(scope="module")
def feature_directory(benchmark):
    directory = benchmark.root / "features"
    flags = f"--id-data cifar10 --ood tin --precision fp32 --device cpu --replicas {REPLICA_COUNT}"
    paths = ["--data-root", benchmark.root, "--checkpoint", CHECKPOINT, "--output", directory]
    replica_flags = [f"--{key}={value}" for key, value in REPLICA_OPTIONS.items()]
    assert not main(["extract", *flags.split(), *map(str, paths), *replica_flags])
    return directory


def create_postprocessor(kind, **options):
    method = create_method(kind)
    return ReplicaMedian(method, REPLICA_COUNT, precision="fp32", **REPLICA_OPTIONS, **options)


@pytest.mark.parametrize("kind", METHOD_KINDS)
def test_stored_features_match_runner(kind, benchmark, feature_directory):
    method = ReplicaMedian(create_method(kind), REPLICA_COUNT, bank="clean")
    report = evaluate(features=feature_directory, postprocessor=method, sweep=False, device="cpu")
    assert_scores_equal(get_replica_scores(report), benchmark.get_runner_scores(kind))


@pytest.mark.parametrize("kind", METHOD_KINDS)
def test_postprocessor_matches_runner(kind, benchmark):
    network, postprocessor = (
        load_classifier(CHECKPOINT),
        create_postprocessor(kind, mean=MEAN, std=STD),
    )
    id_loaders = {
        split: benchmark.create_loader(f"{split}_cifar10") for split in ("train", "val", "test")
    }
    postprocessor.setup(network, id_loaders, {})
    loaders = map(benchmark.create_loader, LIST_NAMES.values())
    actual = np.concatenate([postprocessor.inference(network, loader)[1] for loader in loaders])
    assert_scores_equal(actual, benchmark.get_runner_scores(kind))


@pytest.mark.openood
@pytest.mark.parametrize("kind", METHOD_KINDS)
def test_evaluator_matches_runner(kind, benchmark):
    register()
    from openood.evaluation_api import Evaluator

    postprocessor = create_postprocessor(kind)
    postprocessor.APS_mode = False
    network = load_classifier(CHECKPOINT).cuda()
    options = {"postprocessor": postprocessor, "num_workers": 0, "batch_size": 47}
    evaluator = Evaluator(network, "cifar10", str(benchmark.root), **options)
    evaluator.eval_ood(progress=False)
    results = evaluator.scores["id"]["test"], evaluator.scores["ood"]["near"]["tin"]
    actual = np.concatenate([scores for _, scores, _ in results])
    assert_scores_equal(actual, benchmark.get_runner_scores(kind))


@pytest.mark.parametrize("name", BUILTIN_METHODS)
def test_saved_detector_matches_runner(name, benchmark, tmp_path):
    # With separate calibration images, `fusion` is scaled on the whole validation set.
    (calibration_directory := tmp_path / "calibration").mkdir()
    for index in range(20):
        pixels = toy.create_image(f"calibration {index}", index % 10)
        Image.fromarray(pixels).save(calibration_directory / f"{index}.png")
    options = benchmark.options | REPLICA_OPTIONS | {"calibration": calibration_directory}
    detector = fit_detector(postprocessor=f"replica_{name}", replicas=REPLICA_COUNT, **options)
    detector.save(tmp_path / "detector.safetensors")
    paths = [path for name in LIST_NAMES.values() for path, _ in benchmark.list_images(name)]
    verdicts = load_detector(tmp_path / "detector.safetensors", device="cpu")(paths)
    assert_scores_equal([verdict.score for verdict in verdicts], benchmark.get_runner_scores(name))
