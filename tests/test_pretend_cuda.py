"""On a pretended GPU, all three front ends mix no devices and give the CPU's scores."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np
import pytest
import torch
from pretend_cuda import pretend_cuda
from released import toy
from released.toy import RELEASED_DIRECTORY
from torch.utils.data import DataLoader

from openood_replicas import (
    CODPostprocessor,
    ReplicaMedian,
    UserError,
    evaluate,
    fit_detector,
    load_classifier,
    load_detector,
)
from openood_replicas.backbones.torch_backbone import TorchBackbone
from openood_replicas.detectors.base import DETECTORS
from openood_replicas.engine import image_source
from openood_replicas.replicas.recipe import load_recipe
from openood_replicas.replicas.sampler import Sampler

# The package keeps tables for each device, and pretended ones would spoil the tests of a real GPU.
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")

PINS = json.loads((RELEASED_DIRECTORY / "pins.json").read_bytes())
CHECKPOINT = RELEASED_DIRECTORY / "finished/best.ckpt"
TOLERANCE = {"rel": 2e-4, "abs": 2e-5}
MEAN_STD = {"mean": (0.5, 0.5, 0.5), "std": (0.25, 0.25, 0.25)}


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    root = tmp_path_factory.mktemp("pretend")
    toy.write_benchmark(root, toy.SIZES | {"train_cifar10": 80, "val_cifar10": 40})
    return toy.get_options(root) | {"checkpoint": CHECKPOINT, "cache_dir": root / "cache"}


def run_on_both_devices(function):
    """The CPU goes first, since importing OpenOOD adapts it to the machine that it sees."""
    expected = function("cpu")
    with pretend_cuda():
        return expected, function("cuda")


INVALID_OPERATIONS = {
    "sum": lambda gpu, cpu: gpu + cpu,
    "view of a result": lambda gpu, cpu: (2 * gpu).view(1, 2) @ cpu,
    "join": lambda gpu, cpu: torch.cat([gpu, cpu]),
    "stack of scalars": lambda gpu, cpu: torch.stack([gpu.sum(), cpu.sum()]),
    "in place": lambda gpu, cpu: cpu.sum().add_(gpu.sum()),
    "index": lambda gpu, cpu: cpu[gpu > 0],
    "masked write": lambda gpu, cpu: gpu.__setitem__(cpu > 0, cpu),
    "network": lambda gpu, cpu: torch.nn.Linear(2, 2).cuda()(cpu),
    "generator": lambda gpu, cpu: torch.rand(2, device=gpu.device, generator=torch.Generator()),
    "numpy": lambda gpu, cpu: gpu.numpy(),
    "asarray": lambda gpu, cpu: np.asarray(gpu),
}


@pytest.mark.parametrize("name", INVALID_OPERATIONS)
def test_pretend_cuda_rejects_mixed_devices_in_any_thread(name):
    with pretend_cuda(), ThreadPoolExecutor(1) as pool:
        tensors = torch.ones(2, device="cuda"), torch.ones(2)
        with pytest.raises((RuntimeError, TypeError), match="device"):
            INVALID_OPERATIONS[name](*tensors)
        with pytest.raises((RuntimeError, TypeError), match="device"):
            pool.submit(INVALID_OPERATIONS[name], *tensors).result()


def test_pretend_cuda_allows_valid_operations_and_exits():
    cpu = torch.ones(2)
    with ThreadPoolExecutor(1) as pool:
        with pretend_cuda():
            gpu = pool.submit(cpu.to, "cuda").result()
            gpu[:1] = cpu[:1]
            assert (gpu[cpu > 0] * cpu.sum()).is_cuda and cpu.is_cpu
            assert (gpu.cpu() + cpu).numpy().tolist() == [2, 2]
        assert gpu.is_cpu and pool.submit(lambda: gpu.is_cpu).result()
    assert not torch.cuda.is_available()


def test_pretend_cuda_counts_synchronizations():
    with pretend_cuda() as synchronizations:
        gpu = torch.ones(2).to("cuda", non_blocking=True) * torch.arange(2, device="cuda")
        gpu.to("cpu", non_blocking=True)
        assert not synchronizations
        _ = gpu.cpu(), gpu.tolist(), bool(gpu[0]), gpu[gpu > 0], gpu.new_tensor([1])
        _ = gpu[torch.tensor([0])], torch.ones(1).cuda(), torch.tensor([1], device="cuda")
    assert synchronizations.total() == 8


@pytest.mark.parametrize("name", PINS["replicas"]["names"])
def test_replicas_match_cpu(name):
    recipe, sampling = name.split()
    sampler, pixels = Sampler(load_recipe(recipe), sampling), toy.create_small_images()
    expected = sampler(pixels, range(8))
    with pretend_cuda():
        actual = sampler(pixels.cuda(), range(8))
        assert actual.is_cuda and actual.cpu().equal(expected)


EVALUATIONS = {name: pins["options"] for name, pins in PINS["evaluations"].items()} | {
    "recipe search": {"postprocessor": "replica_fusion", "augment": ["tissue", "crop_flip_pixel"]},
    "transform": {"postprocessor": "replica_msp", "augment": lambda image: image.rotate(90)},
    "sweep": {"postprocessor": "replica_knn", "config_root": None, "sweep": True},
    "details": {"postprocessor": "cod", "details": True},
}


@pytest.mark.parametrize("case", EVALUATIONS)
def test_evaluate_matches_cpu(case, options):
    options = options | {"replicas": 2, "ood": ["tin"], "cache": False} | EVALUATIONS[case]
    expected, actual = run_on_both_devices(lambda device: evaluate(**options | {"device": device}))
    assert (
        actual.provenance["device"] == "cuda:0" and actual.details.keys() == expected.details.keys()
    )
    scores = toy.get_scores_by_name(expected).items()
    assert toy.get_scores_by_name(actual) == {
        name: pytest.approx(conf, **TOLERANCE) for name, conf in scores
    }


def test_evaluate_keeps_fp16_with_cold_and_warm_cache(options, tmp_path):
    toy.write_benchmark(tmp_path, toy.SIZES | {"train_cifar10": 10, "val_cifar10": 256})
    options = options | toy.get_options(tmp_path)
    options = options | {"postprocessor": "replica_ebo", "replicas": 2, "ood": ["tin"]}
    expected = toy.get_scores_by_name(evaluate(**options))
    with pretend_cuda():
        options |= {"device": "cuda", "precision": "auto"}
        reports = [evaluate(**options) for _ in range(2)]
    for report in reports:
        assert report.provenance["runs"][0]["precision"] == "fp16"
        for name, conf in toy.get_scores_by_name(report).items():
            assert conf == pytest.approx(expected[name], rel=0.01)


def test_evaluate_has_one_batch_shape_and_constant_synchronizations(options, monkeypatch, tmp_path):
    """The second job has twice the replicas, in smaller batches, and writes the cache."""
    shapes, forward = set(), TorchBackbone._run_network
    monkeypatch.setattr(
        TorchBackbone, "_run_network", lambda self, x, i: shapes.add(len(x)) or forward(self, x, i)
    )
    steps = ["crop", "flip", "pixels", "resized_crop", "rotate", "dihedral", "stain"]
    options = options | {"postprocessor": [f"replica_{name}" for name in DETECTORS], "ood": ["tin"]}
    options |= {"augment": {"steps": steps}, "device": "cuda", "cache_dir": tmp_path}
    counts = []
    for batch_size, replicas in ((48, 1), (48, 1), (16, 2)):  # the first also fills constants
        monkeypatch.setattr(image_source, "get_default_batch_size", lambda *_, n=batch_size: n)
        shapes.clear()
        with pretend_cuda() as synchronizations:
            directory = tmp_path / str(len(counts))
            evaluate(**options | {"cache_dir": directory}, batch_size=batch_size, replicas=replicas)
        counts.append(synchronizations)
        assert shapes == {batch_size}
    assert counts[1]["cpu"] > 0 and counts[2] == counts[1]


def test_evaluate_reports_deferred_nan(options):
    network = load_classifier(CHECKPOINT)
    network.conv1.weight.data[0] = torch.nan
    options = options | {"checkpoint": None, "postprocessor": "mds", "ood": ["tin"]}
    with pretend_cuda(), pytest.raises(UserError, match="yields NaN or infinity in fp32"):
        evaluate(network, **options | {"device": "cuda"})


def get_verdicts(detector):
    return [asdict(verdict) for verdict in detector(list(toy.create_queries().values()))]


def get_approximate_verdicts(expected):
    return [v | {"score": pytest.approx(v["score"], **TOLERANCE)} for v in expected]


@pytest.mark.parametrize("reducer", ["features", "median"])
def test_early_stopping_detector_matches_cpu_after_loading(reducer, options, tmp_path):
    def fit(device):
        fit_options = options | {"device": device, "replicas": 3, "reduce": reducer, "cache": False}
        detector = fit_detector(postprocessor="replica_fusion", early_stop=True, **fit_options)
        detector.save(tmp_path / device)
        return get_verdicts(detector)

    expected, fitted = run_on_both_devices(fit)
    with pretend_cuda():
        loaded = get_verdicts(load_detector(tmp_path / "cuda", device="cuda"))
    moved = get_verdicts(load_detector(tmp_path / "cuda", device="cpu"))
    assert len({verdict["replicas"] for verdict in expected}) > 1
    assert [fitted, loaded, moved] == [get_approximate_verdicts(expected)] * 3


@pytest.mark.parametrize("name", PINS["verdicts"])
def test_released_detector_matches_pins(name):
    path = RELEASED_DIRECTORY / f"{name}.safetensors"
    with pretend_cuda():
        actual = [verdict["score"] for verdict in get_verdicts(load_detector(path, device="cuda"))]
    assert actual == pytest.approx(
        [v["score"] for v in PINS["verdicts"][name].values()], **TOLERANCE
    )


def create_loader(name, count):
    images = np.stack([toy.create_image(f"{name} {i}", i % 10) for i in range(count)])
    data = (torch.from_numpy(images).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
    return DataLoader([{"data": x, "label": i % 10} for i, x in enumerate(data)], 64)


def compute_energy(net, images):
    return net(images).logsumexp(1)


def create_cod(**keywords):
    return CODPostprocessor(precision="fp32", **keywords)


POSTPROCESSORS = {
    "cod": create_cod,
    "cod with selected layers": lambda: create_cod(select_layers=True),
    "replicas of cod": lambda: ReplicaMedian(create_cod(), 2, bank="clean", **MEAN_STD),
    "features": lambda: ReplicaMedian(
        create_cod(), 2, reduce="features", bank="augmented", **MEAN_STD
    ),
    "function": lambda: ReplicaMedian(
        compute_energy, 3, augment="tissue", reduce="mean", **MEAN_STD
    ),
}


@pytest.mark.parametrize("name", POSTPROCESSORS)
def test_postprocessor_matches_cpu(name):
    loaders = {
        "train": create_loader("train", 80),
        "val": create_loader("val", 20),
        "test": create_loader("test", 10),
    }

    def run_inference(device):
        net, postprocessor = load_classifier(CHECKPOINT).to(device), POSTPROCESSORS[name]()
        postprocessor.setup(net, loaders, {})
        batch = next(iter(loaders["test"]))["data"].to(device)
        assert postprocessor.postprocess(net, batch)[1].device.type == device
        return postprocessor.inference(net, loaders["test"], progress=False)

    for expected, actual in zip(*run_on_both_devices(run_inference), strict=True):
        assert actual == pytest.approx(expected, **TOLERANCE)
