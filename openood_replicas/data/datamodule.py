"""Lightning data modules for MedMNIST."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from ..config.resolver import ConfigLayer, ConfigSource, create_argument_layer, create_layer
from ..errors import UserError
from ..replicas.draws import Draws
from ..replicas.recipe import Recipe, load_recipe
from .benchmark import ID_SPLITS, Benchmark, load_benchmark
from .loaders import Preprocessor, create_openood_loaders
from .preprocessing import Normalization

OOD_KEYS = ("ood_val", "near", "far")


def _get_base_class() -> type:
    """Return the `LightningDataModule` of an imported or else installed Lightning, or `object`."""
    packages = sorted(("lightning", "pytorch_lightning"), key=lambda name: name not in sys.modules)
    package = next(filter(find_spec, packages), None)
    return import_module(package).LightningDataModule if package else object


@dataclass
class MedMNISTDataModule(_get_base_class()):  # type: ignore[misc]
    """Data loaders for a 2D MedMNIST set as in-distribution data, and for its OOD sets.

    Batches are dictionaries as in OpenOOD, with normalized images under `data` and their classes
    under `label`. It is a `LightningDataModule` if Lightning is installed, and `evaluate` takes it
    as `id_data`.

    Args:
        name: The MedMNIST set, such as `"bloodmnist"`. It must have one label for each image.
        data_root: The data directory. MedMNIST files go in its subdirectory `medmnist/`.
        size: The resolution of the files: 28 (the default), 64, 128 or 224. At 224, the central
            192 px are used, as in the replica paper.
        batch_size: The number of images in a batch.
        num_workers: The number of worker processes of each loader.
        download: Whether to fetch files that are missing.
        augment: The augmentation of the training loader, as the name of a recipe, a YAML file or a
            torchvision transform. The default is the benchmark's, and `"identity"` turns it off.
        ood: The names of the OOD sets to use. The default is all of the benchmark's. They are
            opened only when you call `ood_loader_dict`.
    """

    name: str = field()  # required, although Lightning's class has a default
    data_root: str | Path = "data"
    size: int | None = None
    batch_size: int = 128
    num_workers: int = 0
    download: bool = False
    augment: Any = None
    ood: Sequence[str] | None = None

    def __post_init__(self) -> None:
        super().__init__()
        self._id_benchmark: Benchmark | None = None

    def get_job_layers(self) -> list[ConfigLayer]:
        """Return its data as the arguments of a job, and its training recipe as a record."""
        arguments = create_argument_layer(
            id_data=self.name,
            data_root=self.data_root,
            size=self.size,
            ood=self.ood,
            download=self.download,
        )
        recipe = None if self.augment == "identity" else self.augment
        return [arguments, create_layer(ConfigSource.RECORD, "the datamodule", {"augment": recipe})]

    def prepare_data(self) -> None:
        """Unpack the ID files, after downloading them if allowed. Call it in one process only."""
        self._load_sets(ID_SPLITS)

    def setup(self, stage: str | None = None) -> None:
        """Open the ID sets. The loaders do this themselves if you have not.

        Args:
            stage: Ignored. Lightning passes it.
        """
        self._id_benchmark = self._id_benchmark or self._load_sets(ID_SPLITS)

    @property
    def benchmark(self) -> Benchmark:
        """The benchmark with its ID sets, loaded on first access."""
        self._id_benchmark = self._id_benchmark or self._load_sets(ID_SPLITS)
        return self._id_benchmark

    @property
    def num_classes(self) -> int:
        """The number of ID classes."""
        return self.benchmark.num_classes

    def train_dataloader(self) -> DataLoader[Any]:
        """Return the shuffled training loader. `data` is augmented, and `data_aux` is not.

        The order and the augmentation follow `torch.manual_seed`.
        """
        dataset = self.id_loader_dict()["train"].dataset
        recipe = load_recipe(self.augment or self.benchmark.augment)
        collate = partial(_collate_augmented, recipe, dataset.preprocessor.normalization)
        return DataLoader(
            dataset, self.batch_size, True, num_workers=self.num_workers, collate_fn=collate
        )

    def val_dataloader(self) -> DataLoader[Any]:
        """Return the validation loader, unshuffled and without augmentation."""
        return self.id_loader_dict()["val"]

    def test_dataloader(self) -> DataLoader[Any]:
        """Return the test loader, unshuffled and without augmentation."""
        return self.id_loader_dict()["test"]

    def id_loader_dict(self) -> dict[str, Any]:
        """Return unaugmented `train`, `val` and `test` loaders, for a postprocessor's `setup`."""
        return self._create_loaders(self.benchmark)["id"]

    def ood_loader_dict(self) -> dict[str, Any]:
        """Return the OOD loaders: one under `val`, and one per set under `near` and `far`."""
        return self._create_loaders(self._load_sets(OOD_KEYS))["ood"]

    def _load_sets(self, keys: Sequence[str]) -> Benchmark:
        return load_benchmark(
            self.name,
            self.data_root,
            size=self.size,
            ood=self.ood,
            only=keys,
            download=self.download,
        )

    def _create_loaders(self, benchmark: Benchmark) -> dict[str, dict[str, Any]]:
        if not (benchmark.resize_crop and benchmark.normalization):
            raise UserError(f"{self.name} gives no image size or normalization.")
        preprocessor = Preprocessor(benchmark.resize_crop, benchmark.normalization)
        options = {"batch_size": self.batch_size, "num_workers": self.num_workers}
        return create_openood_loaders(benchmark, benchmark.resize_crop, preprocessor, **options)


class PathMNISTDataModule(MedMNISTDataModule):
    """A `MedMNISTDataModule` for PathMNIST, which has nine classes of colon tissue.

    Args:
        data_root: The data directory. MedMNIST files go in its subdirectory `medmnist/`.
        size: The resolution of the files: 28, 64, 128 or 224.
        **options: The other arguments of `MedMNISTDataModule`, such as `batch_size` and `download`.
    """

    def __init__(self, data_root: str | Path = "data", size: int = 28, **options: Any) -> None:
        super().__init__("pathmnist", data_root, size, **options)


def _collate_augmented(
    recipe: Recipe, normalization: Normalization, samples: list[Any]
) -> dict[str, Any]:
    batch = default_collate(samples)
    draws = Draws(torch.randint(2**62, (len(samples),)), batch["index"])
    return batch | {"data": normalization(recipe(normalization.denormalize(batch["data"]), draws))}
