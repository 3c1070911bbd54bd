"""Missing training images and insufficient memory are reported before any forward pass."""

import shutil

import pytest

from openood_replicas import UserError
from openood_replicas.data.benchmark import load_benchmark
from openood_replicas.data.benchmark_config import find_benchmark_config
from openood_replicas.engine import resource_check

JOB = {"postprocessor": "replica_knn", "replicas": 2, "ood": ["tin"]}


@pytest.fixture
def data_copy(data_root, tmp_path):
    return shutil.copytree(data_root, tmp_path / "data")


@pytest.mark.parametrize("name", ["0.png", "200.png"])
def test_missing_training_image_stops_only_its_readers(run, data_copy, batch_sizes, name):
    (data_copy / "images_classic/cifar10/train" / name).unlink()
    with pytest.raises(UserError, match=f"^knn reads the training set.*{name}"):
        run(postprocessor=["msp", "replica_knn"], data_root=data_copy)
    assert not batch_sizes
    config = find_benchmark_config("cifar10", data_copy)[0] | {"base": str(data_copy)}
    assert "train" not in run(id_data=config, ood=["tin"]).provenance["sets"]


def test_lazy_training_set_is_checked_entirely_at_first_read(data_copy):
    (data_copy / "images_classic/cifar10/train/200.png").unlink()
    train = load_benchmark("cifar10", data_copy, only=["train"], lazy_train=True).train
    with pytest.raises(UserError, match=r"200\.png"):
        train.select_rows(slice(5)).start_reading()


def test_check_resources_reports_cache_limit(run, tmp_path, monkeypatch, capsys):
    run(**JOB)
    assert "OPENOOD_REPLICAS_CACHE_GB" not in capsys.readouterr().err
    monkeypatch.setenv("OPENOOD_REPLICAS_CACHE_GB", "1e-5")
    run(**JOB, cache_dir=tmp_path)
    assert "OPENOOD_REPLICAS_CACHE_GB" in capsys.readouterr().err


def test_check_resources_rejects_banks_above_memory(run, batch_sizes, monkeypatch):
    monkeypatch.setattr(resource_check, "get_device_memory", lambda device: 1000)
    with pytest.raises(UserError, match="banks of training features need"):
        run(**JOB, cache=False)
    assert not batch_sizes
