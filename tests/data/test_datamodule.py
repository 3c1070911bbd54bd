"""MedMNIST benchmarks and data modules."""

import shutil

import numpy as np
import pytest
import torch
import yaml
from support import create_config, write_toy_medmnist

from openood_replicas import MedMNISTDataModule, PathMNISTDataModule, UserError, evaluate
from openood_replicas.backbones.model import assemble_model
from openood_replicas.config.yaml_files import CONFIG_DIRECTORY, read_yaml
from openood_replicas.data import array_readers
from openood_replicas.data.benchmark import load_benchmark
from openood_replicas.data.images import ImageSet
from openood_replicas.networks.base import build_network

OOD = ["bloodmnist", "breastmnist"]


@pytest.fixture
def root(tmp_path):
    write_toy_medmnist(tmp_path)
    return tmp_path


def test_datamodule_yields_openood_batches(root):
    module = PathMNISTDataModule(root, batch_size=8, ood=OOD)
    module.prepare_data()
    module.setup("fit")
    train, val = next(iter(module.train_dataloader())), next(iter(module.val_dataloader()))
    assert {"data", "data_aux", "label", "soft_label", "index", "image_name"} <= set(train)
    assert train["data"].shape == (8, 3, 28, 28) and train["label"].shape == (8,)
    assert not torch.equal(train["data"], train["data_aux"])
    raw = np.load(root / "medmnist/pathmnist.npz")["val_images"][:8]
    torch.testing.assert_close(val["data"], torch.tensor(raw).permute(0, 3, 1, 2) / 127.5 - 1)
    assert len(module.test_dataloader().dataset) == 18 and module.num_classes == 9
    ood = module.ood_loader_dict()
    assert (list(ood), list(ood["near"]), list(ood["far"])) == (
        ["val", "near", "far"],
        OOD[:1],
        OOD[1:],
    )
    gray_batch = next(iter(ood["far"]["breastmnist"]))
    assert gray_batch["data"].shape[1] == 3 and (gray_batch["label"] == -1).all()


def test_datamodule_accepts_other_medmnist_set(root):
    module = MedMNISTDataModule("breastmnist", root, ood=["pathmnist"])
    assert module.num_classes == 2 and list(module.ood_loader_dict()["far"]) == ["pathmnist"]


def test_open_set_benchmark_renumbers_id_classes(root):
    benchmark = load_benchmark("pathmnist_openset", root, ood=["held_out"])
    assert benchmark.test.labels.tolist() == [0, 1, 2, 3, 4, 5] * 2
    assert (benchmark.near["held_out"].rows % 9).tolist() == [7, 8] * 2
    assert set(benchmark.ood_val.rows % 9) == {2}


def test_medmnist_size_sets_resize_crop():
    resize_crops = [
        load_benchmark(name, only=()).resize_crop for name in ("pathmnist_64", "pathmnist_224")
    ]
    assert [(crop.pre_size, crop.image_size) for crop in resize_crops] == [(64, 64), (224, 192)]
    with pytest.raises(UserError, match="28, 64, 128, 224, not 100"):
        load_benchmark("pathmnist", size=100)


def test_ood_image_is_reduced_to_source_size(root):
    record = {"framing": {"pre_size": 112, "image_size": 112}}
    benchmark = load_benchmark("pathmnist", root, only=())
    model = assemble_model(torch.nn.Identity(), record, benchmark, create_config())
    stripes = np.tile(np.array([0, 255], np.uint8), (1, 112, 56))
    assert ImageSet.from_source(stripes).load_pixels(model.resize_crop).float().std() < 10


def test_evaluate_marks_unofficial_file_and_names_missing_sets(root):
    net = build_network("resnet18_32x32", 9, 4)
    report = evaluate(net, "pathmnist", data_root=root, ood=["breastmnist"])
    assert [row["dataset"] for row in report.rows] == ["breastmnist", "farood"]
    assert report.provenance["sets"]["test"]["official"] is False and "Not official" in repr(report)
    with pytest.raises(UserError, match="Missing sets: tissuemnist, retinamnist, dtd"):
        evaluate(net, "pathmnist", data_root=root)


def test_openood_yaml_selects_ood_sets(root):
    directory = shutil.copytree(CONFIG_DIRECTORY / "datasets/pathmnist", root / "configs")
    config = read_yaml(directory / "pathmnist_ood.yml")
    config["ood_dataset"]["nearood"]["datasets"] = OOD[:1]
    config["ood_dataset"]["farood"]["datasets"] = OOD[1:]
    (directory / "pathmnist_ood.yml").write_text(yaml.safe_dump(config))
    benchmark = load_benchmark(directory / "pathmnist_ood.yml", root)
    assert [*benchmark.near, *benchmark.far] == OOD


@pytest.mark.parametrize("cache", [True, False])
def test_large_npz_uses_cache_only_if_enabled(root, monkeypatch, cache):
    monkeypatch.setattr(array_readers, "IN_MEMORY_BYTES", 0)
    net, directory = build_network("resnet18_32x32", 9, 4), root / "cache"
    evaluate(net, "pathmnist", data_root=root, ood=OOD, cache=cache, cache_dir=directory)
    assert any(directory.rglob("*.npy")) == cache


@pytest.fixture
def lightning_model(root):
    """A `LightningModule` that Lightning's `Trainer` has fitted on the datamodule."""
    lightning = pytest.importorskip("lightning")

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.head = torch.nn.Linear(3 * 28 * 28, 9)

        def forward(self, x):
            return self.head(x.flatten(1))

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self(batch["data"]), batch["label"])

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    model = Classifier()
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", default_root_dir=root)
    trainer.fit(model, datamodule=PathMNISTDataModule(root, batch_size=32))
    return model


def test_datamodule_trains_in_lightning(lightning_model):
    assert lightning_model.trainer.global_step == 2


def test_evaluate_accepts_datamodule(lightning_model, root):
    actual = evaluate(lightning_model, PathMNISTDataModule(root, ood=OOD))
    expected = evaluate(lightning_model, "pathmnist", data_root=root, ood=OOD)
    assert actual.rows == expected.rows
