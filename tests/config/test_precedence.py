"""The precedence of the sources of the preprocessing and the class order."""

import json
import shutil

import numpy as np
import pytest
import torch
import yaml
from support import create_config

from openood_replicas import UserError, evaluate, fit_detector
from openood_replicas.api.job import Job
from openood_replicas.backbones.model import assemble_model
from openood_replicas.data.benchmark import load_benchmark
from openood_replicas.data.class_order import check_class_order
from openood_replicas.data.images import ImageSet
from openood_replicas.data.listing import iter_list_entries
from openood_replicas.training.settings import read_settings
from openood_replicas.training.trainer import Trainer

NAMES = list("abcdefghij")
RECORD = {
    "framing": {"pre_size": 48, "image_size": 40},
    "normalisation": {"mean": 0.1, "std": 0.2},
    "recipe": "crop",
}


def create_model(id_data, record=RECORD, size=None, **flags):
    benchmark = load_benchmark(id_data, size=size, only=())
    return assemble_model(torch.nn.Identity(), record, benchmark, create_config(**flags))


def get_preprocessing(model):
    resize_crop, values = model.resize_crop, model.normalization
    return resize_crop.pre_size, resize_crop.image_size, values.mean[0], values.std[0], model.recipe


def test_preprocessing_follows_source_precedence(caplog):
    assert get_preprocessing(create_model("cifar10")) == (48, 40, 0.1, 0.2, "crop")
    matching = {"num_classes": 2, "image_size": 40, "mean": 0.1, "std": 0.2, "augment": "crop"}
    assert (
        get_preprocessing(create_model(matching)) == (48, 40, 0.1, 0.2, "crop") and not caplog.text
    )
    overriding = {"num_classes": 2, "image_size": 24, "mean": 0.3, "std": 0.4, "augment": "nudge"}
    assert get_preprocessing(create_model(overriding)) == (24, 24, 0.3, 0.4, "nudge")
    assert "image_size 24, where the network's record has 40" in caplog.text
    assert "mean (0.3, 0.3, 0.3), where the network's record has (0.1," in caplog.text
    assert get_preprocessing(create_model(overriding, size=16, std=[0.5])) == (
        16,
        16,
        0.3,
        0.5,
        "nudge",
    )
    assert "std (0.5, 0.5, 0.5), where the YAML has (0.4," in caplog.text


def test_record_overrides_yaml_that_it_names(net, tmp_path):
    (path := tmp_path / "a.yml").write_text("{num_classes: 10, mean: 0.3, std: 0.4}")
    net.training_record |= {"id_data": str(path), "normalisation": RECORD["normalisation"]}
    for id_data, mean in ((None, 0.1), (path, 0.3)):
        job = Job(create_config(id_data=id_data, network=net))
        assert job.load_fitted_model(None, job.open_benchmark([])).normalization.mean[0] == mean


def write_dataset_yaml(directory, normalization_type):
    train = {"imglist_pth": "data/benchmark_imglist/cifar10/val_cifar10.txt"}
    dataset = {"name": "x", "num_classes": 10, "pre_size": 8, "image_size": 8}
    dataset |= {"split_names": ["train"], "train": train | {"data_dir": "data/images_classic"}}
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "x.yml").write_text(
        yaml.dump({"dataset": dataset | {"normalization_type": normalization_type}})
    )
    return directory / "x.yml"


@pytest.fixture
def fork(tmp_path):
    (tmp_path / "fork/openood/preprocessors").mkdir(parents=True)
    code = "raise SystemExit\nnormalization_dict = {'a': f(), 'slides': [[0.7] * 1, 1], 'cells': "
    (tmp_path / "fork/openood/preprocessors/transform.py").write_text(code + "[[0.7], [0.1]]}")
    return tmp_path / "fork"


def test_normalization_type_is_read_from_openood_fork(fork, tmp_path, monkeypatch):
    assert get_preprocessing(create_model(write_dataset_yaml(fork / "configs", "cells"), {}))[
        2:4
    ] == (0.7, 0.1)
    for directory, normalization_type in ((tmp_path, "cells"), (fork, "slides")):
        with pytest.raises(UserError, match=f"'{normalization_type}'. Add --mean and --std"):
            create_model(write_dataset_yaml(directory, normalization_type), {})
    assert get_preprocessing(create_model(fork / "x.yml", {}, mean=0.3, std=0.4))[2:4] == (0.3, 0.4)
    monkeypatch.setenv("OPENOOD_ROOT", str(fork))
    assert get_preprocessing(create_model(tmp_path / "x.yml", {}))[2:4] == (0.7, 0.1)
    for normalization_type in ("mnist", "aircraft", "cub", "cars", None):
        assert get_preprocessing(
            create_model(write_dataset_yaml(tmp_path, normalization_type), {})
        )[2:4] == (0.5, 0.5)


@pytest.fixture
def class_directories(data_root, tmp_path):
    """The toy network's training images, in a directory for each of its classes."""
    for _, name, label in iter_list_entries(
        data_root / "benchmark_imglist/cifar10/train_cifar10.txt"
    ):
        (tmp_path / "known" / NAMES[label]).mkdir(parents=True, exist_ok=True)
        shutil.copy(data_root / "images_classic" / name, tmp_path / "known" / NAMES[label])
    return tmp_path / "known"


def compute_accuracy(net, directory, **keys):
    id_data = {"test": directory, "far": {"x": {"demo": "faces"}}} | keys
    return evaluate(net, id_data, precision="fp32").rows[0]["ACC"]


def test_class_order_mismatch_raises_until_classes_are_given(net, class_directories):
    expected = compute_accuracy(net, class_directories)
    (class_directories / "f").rename(class_directories / "F")
    for command in (
        lambda: compute_accuracy(net, class_directories),
        lambda: fit_detector(net, {"val": class_directories}, "msp"),
    ):
        with pytest.raises(UserError, match="alphabetical") as error:
            command()
    line = yaml.safe_load(str(error.value).splitlines()[-1])
    assert (
        line == {"classes": list("abcdeFghij")}
        and compute_accuracy(net, class_directories, **line) == expected
    )
    assert compute_accuracy(net, class_directories, classes=sorted(line["classes"])) < expected - 15
    net.training_record["classes"] = NAMES
    assert compute_accuracy(net, class_directories) == expected
    (class_directories / "F").rename(class_directories / "other")
    with pytest.raises(UserError, match="no class 'other'"):
        compute_accuracy(net, class_directories)


def test_missing_class_directory_keeps_other_labels(net, class_directories):
    shutil.rmtree(class_directories / "i")
    with pytest.raises(UserError, match='"h", "unnamed_9", "j"'):
        fit_detector(net, {"val": class_directories, "num_classes": 10}, "msp")
    net.training_record["classes"] = NAMES
    assert fit_detector(net, {"val": class_directories}, "msp").classes == NAMES


@pytest.mark.parametrize(("class_count", "images_per_class"), [(2, 5), (10, 3), (10, 40), (100, 2)])
def test_check_class_order_accepts_random_predictions(class_count, images_per_class):
    image_count = class_count * images_per_class
    images = ImageSet.from_source([""] * image_count, np.arange(image_count) % class_count)
    generator, batch_sizes = np.random.default_rng(0), []

    def predict_randomly(batch):
        batch_sizes.append(len(batch))
        return generator.integers(class_count, size=len(batch))

    for _ in range(20):
        check_class_order([images], list(map(str, range(class_count))), predict_randomly)
    assert sum(batch_sizes) == 20 * len(images)


def test_training_records_classes_and_pixel_range(class_directories, tmp_path):
    (path := tmp_path / "a.yml").write_text("{train: known, image_size: 8, mean: 0.5, std: 0.5}")
    flags = f"--dataset.name {path} --optimizer.num_epochs 1 --dataset.pixel_range 4095"
    settings, _ = read_settings(["demo"], flags.split(), tmp_path)
    best = Trainer(settings, load_benchmark(path), torch.device("cpu"), "fp32").run(tmp_path / "s0")
    record = json.loads(best.with_name("best.ckpt.json").read_text())
    assert (record["classes"], record["framing"]["pixel_range"]) == (NAMES, [0, 4095])
