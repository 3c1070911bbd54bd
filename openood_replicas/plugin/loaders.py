"""A `DataSource` over the loaders that a postprocessor's `setup` receives."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from operator import itemgetter
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset

from ..backbones.torch_backbone import TorchBackbone
from ..data.preprocessing import Normalization
from ..data.workers import get_start_method
from ..engine.image_source import create_int8_backbone
from ..engine.views import Backbone, BatchFunction, DataSources, Views
from ..networks.copies import copy_for_inference
from ..progress import track_progress
from ..replicas.sampler import Sampler
from .protocol import Loaders, get_module_device

_DEFAULT_BATCH_SIZE = 200


def _create_loader(
    dataset: Any, batch_size: int | None, worker_count: int = 0, collate: Any = None
) -> DataLoader[Any]:
    return DataLoader(
        dataset,
        batch_size or _DEFAULT_BATCH_SIZE,
        num_workers=worker_count,
        collate_fn=collate,
        multiprocessing_context=get_start_method() if worker_count else None,
    )


def _create_ordered_loader(
    loader: Any, get_images: Callable[[Any], Tensor] | None = None
) -> DataLoader[Any]:
    """Return `loader` without shuffling or sharding. `get_images` replaces a batch's images."""
    if not isinstance(loader, DataLoader):  # a plain list of batches
        pairs = (pair for b in loader for pair in zip(b["data"], b["label"], strict=True))
        loader = _create_loader([{"data": data, "label": label} for data, label in pairs], None)
    collate = loader.collate_fn
    if get_images:
        collate = partial(_collate_and_replace, get_images, collate)
    return _create_loader(loader.dataset, loader.batch_size, loader.num_workers, collate)


def _collate_and_replace(
    get_images: Callable[[Any], Tensor], collate: Callable[[Any], Any], samples: Any
) -> Any:
    batch = collate(samples)
    return batch | dict.fromkeys(("data", "data_aux"), get_images(batch))


def get_clean_loaders(id_loaders: Loaders | None, ood_loaders: Loaders | None) -> dict[str, Any]:
    """Return `id_loaders`, with a training loader that is not augmented, shuffled or sharded.

    The YAML route, known by its OOD groups, augments `data` and keeps `data_aux` clean.
    In the Evaluator `data` is clean, and `data_aux` ignores the user's preprocessor.
    """
    loaders = dict(id_loaders or {})
    if "train" in loaders:
        augmented = {"nearood", "farood", "osr"} & set(ood_loaders or ())
        loaders["train"] = _create_ordered_loader(
            loaders["train"], itemgetter("data_aux") if augmented else None
        )
    return loaders


def create_replica_loader(
    loader: Any, sampler: Sampler, normalization: Normalization
) -> DataLoader[Any]:
    """Return `loader` with each image replaced by its first replica."""
    return _create_ordered_loader(loader, partial(_draw_first_replica, sampler, normalization))


def _draw_first_replica(sampler: Sampler, normalization: Normalization, batch: Any) -> Tensor:
    return normalization(sampler(normalization.denormalize(batch["data"]), [0])[0])


def _get_scored_loader(id_loaders: Loaders) -> Any:
    """Return a loader that has the preprocessing of the images to be scored."""
    return next((id_loaders[key] for key in ("test", "val", "train") if key in id_loaders), None)


def load_example_images(id_loaders: Loaders) -> Tensor:
    """Return up to 8 normalized ID images."""
    loader: Any = _create_ordered_loader(_get_scored_loader(id_loaders))
    samples = [loader.dataset[index] for index in range(min(8, len(loader.dataset)))]
    return loader.collate_fn(samples)["data"]


def get_scored_dataset(id_loaders: Loaders) -> Any:
    """Return the dataset whose preprocessing the scored images have, without `Subset`s."""
    dataset = getattr(_get_scored_loader(id_loaders), "dataset", None)
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset


def find_normalization(transform: Any) -> Normalization | None:
    """Return the normalization that ends a dataset's, preprocessor's or preset's transform."""
    if hasattr(transform, "normalization"):
        return transform.normalization
    for inner in ("preprocessor", "transform"):
        if getattr(transform, inner, None) is not None:
            return find_normalization(getattr(transform, inner))
    if steps := getattr(transform, "transforms", None):
        return find_normalization(steps[-1])
    if type(transform).__name__ in ("Normalize", "ImageClassification"):
        return Normalization(transform.mean, transform.std)
    return Normalization((0,), (1,)) if type(transform).__name__ == "ToTensor" else None


class LoaderViews(Views):
    """The views of `data`, which is normalized already."""

    def __init__(self, backbone: Backbone, normalization: Any, data: Tensor) -> None:
        self.backbone, self.normalization, self.data = backbone, normalization, data.detach()

    @cached_property
    def pixels(self) -> Tensor:  # type: ignore[override]
        return self.normalization.denormalize(self.data)

    def get_inputs(self, sampler: Sampler | None = None, indices: Sequence[int] = (0,)) -> Tensor:
        if sampler and all(map(sampler.is_clean, indices)):  # normalizing again could round
            return self.data.repeat(len(indices), 1, 1, 1)
        return super().get_inputs(sampler, indices) if sampler else self.data


@dataclass(frozen=True)
class LoaderSource:
    """A `DataSource` over a loader of OpenOOD's batch dicts."""

    loader: DataLoader[Any]
    create_views: Callable[[Tensor], Views]

    @classmethod
    def from_loader(cls, loader: Any, create_views: Callable[[Tensor], Views]) -> LoaderSource:
        return cls(_create_ordered_loader(loader), create_views)

    def __len__(self) -> int:
        return len(self.loader.dataset)  # type: ignore[arg-type]

    def select_rows(self, rows: np.ndarray) -> LoaderSource:
        loader, subset = self.loader, Subset(self.loader.dataset, rows.tolist())
        loader = _create_loader(subset, loader.batch_size, loader.num_workers, loader.collate_fn)
        return LoaderSource(loader, self.create_views)

    def get_image_name(self, index: int) -> str:
        return f"image {index}"

    def map_batches(self, function: BatchFunction, description: str) -> Iterator[list[Tensor]]:
        with track_progress(description, len(self)) as advance:
            for batch in self.loader:
                views = self.create_views(batch["data"])
                views.labels = batch["label"]
                yield function(views)
                advance(len(views.labels))


class LoaderSources:
    """The sets of `loaders` in each precision, on a copy of `network`. `recipe` is for int8."""

    def __init__(
        self,
        network: nn.Module,
        loaders: Loaders,
        normalization: Normalization | None,
        layers: Sequence[str] | None,
        recipe: Any,
    ) -> None:
        self.network, self.device = copy_for_inference(network), get_module_device(network)
        self.loaders, self.normalization, self.recipe = loaders, normalization, recipe
        self.layers = tuple(layers) if layers else None
        self.get_backbone = cache(self._create_backbone)
        self.get_datasets = cache(self._create_datasets)

    def _create_backbone(self, precision: str) -> Any:
        if precision == "int8":
            backbone, sets = self.get_backbone("fp32"), self.get_datasets("fp32")
            return create_int8_backbone(backbone, sets, self.recipe)
        return TorchBackbone(self.network, self.device, precision, self.layers)

    def _create_datasets(self, precision: str) -> DataSources:
        self.get_backbone(precision)  # so that an unusable precision fails at once
        return {
            name: LoaderSource.from_loader(loader, partial(self.create_views, precision))
            for name, loader in self.loaders.items()
            if loader is not None
        }

    def create_views(self, precision: str, data: Tensor) -> Views:
        """Return the views of the normalized batch `data`."""
        return LoaderViews(self.get_backbone(precision), self.normalization, data.to(self.device))
