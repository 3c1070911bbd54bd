"""Directories of colored tiles, and a tiny random network in place of the default backbone."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from openood_replicas import fit_detector
from openood_replicas.api import fitting
from openood_replicas.config.resolver import create_default_layer
from openood_replicas.data.benchmark import Benchmark, load_benchmark
from openood_replicas.data.splits import get_image_names

COLORS = {"red": (190, 70, 70), "<b>green & 'co'": (70, 190, 70), "blue": (70, 70, 190)}


def _write_tiles(directory, count, colors=COLORS, seed=0, size=(12, 12), tint=0):
    generator = np.random.default_rng(seed)
    for name, color in colors.items():
        (directory / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            pixels = generator.normal(generator.normal(color, 6) + tint, 10, (*size, 3))
            image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
            image.save(directory / name / f"slide{index % 10}_{index}.png")
    return directory


@pytest.fixture(scope="session")
def write_tiles():
    return _write_tiles


@pytest.fixture(scope="module")
def tiny_backbone():
    create_model = timm.create_model

    def create_random_model(name, pretrained, **arguments):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return create_model(name, depth=1, **arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timm, "create_model", create_random_model)
        patch.setattr("openood_replicas.api.fit_defaults.BACKBONE", "timm:test_vit")
        patch.setattr("openood_replicas.api.fit_defaults.INPUT_SIZES", (16, 32))
        # The default recipe at the real input sizes.
        patch.setattr(
            "openood_replicas.backbones.model.add_default_recipe",
            lambda config, *_: config.with_layers(
                create_default_layer(augment="resized_crop_flip")
            ),
        )
        yield


@pytest.fixture(scope="session")
def tiles(tmp_path_factory):
    root = tmp_path_factory.mktemp("tiles")
    _write_tiles(root / "known", 40)
    _write_tiles(root / "new", 20, seed=1)
    _write_tiles(root / "new", 6, {"odd": (230, 230, 20)})
    _write_tiles(root / "shifted", 20, seed=2, tint=np.array([45, 0, 45]))
    _write_tiles(root / "shifted_good", 20, seed=3, tint=np.array([45, 0, 45]))
    return root


@pytest.fixture(scope="module")
def tile_detector_path(tiny_backbone, tiles, tmp_path_factory):
    path = tmp_path_factory.mktemp("detector") / "d.safetensors"
    fit_detector(id_train=tiles / "known", precision="fp32", device="cpu").save(path)
    return path


@pytest.fixture(scope="session")
def fit_toy_detector(checkpoint, data_root):
    def fit_with_defaults(postprocessor="replica_fusion", **options):
        defaults = {"checkpoint": checkpoint, "data_root": data_root, "precision": "fp32"}
        return fit_detector(postprocessor=postprocessor, **defaults | {"sweep": False} | options)

    return fit_with_defaults


@pytest.fixture(scope="session")
def toy_detector_path(fit_toy_detector, tmp_path_factory):
    path = tmp_path_factory.mktemp("detector") / "detector.safetensors"
    fit_toy_detector(false_alarm_rate=0.1).save(path)
    return path


@pytest.fixture(scope="session")
def image_paths(data_root):
    return load_benchmark("cifar10", data_root, only=["test"]).test.source


@pytest.fixture
def used_paths(monkeypatch):
    """The images that `fit` passes to the probe, the detector, the sweep or the scaling."""
    paths = set()

    def record_paths(function):
        def call_function(*arguments):
            [benchmark] = [value for value in arguments if isinstance(value, Benchmark)]
            for images in benchmark.get_datasets().values():
                paths.update(get_image_names(images))
            return function(*arguments)

        return call_function

    for owner, name in ((fitting.Job, "fit_probes"), (fitting, "_fit_uncalibrated")):
        monkeypatch.setattr(owner, name, record_paths(getattr(owner, name)))
    return paths
