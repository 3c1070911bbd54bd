"""Image sets as PyTorch loaders that yield OpenOOD's batch dict."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from .benchmark import ID_SPLITS, Benchmark
from .images import ImageSet
from .pixel_range import infer_pixel_range
from .preprocessing import Normalization, ResizeCrop
from .workers import get_start_method

Transform = Callable[[Image.Image], Tensor]


@dataclass(frozen=True)
class Preprocessor:
    """Maps a standardized image to a normalized (3, H, W) tensor."""

    resize_crop: ResizeCrop
    normalization: Normalization

    def __call__(self, image: Image.Image) -> Tensor:
        pixels = torch.tensor(self.resize_crop.resize_and_crop(image)).permute(2, 0, 1)
        return self.normalization(pixels.contiguous())


@dataclass
class ImageDataset(Dataset[dict[str, Any]]):
    """`data` goes through `preprocessor`, and `data_aux` through `clean` if that differs."""

    name: str
    images: ImageSet
    num_classes: int
    resize_crop: ResizeCrop
    preprocessor: Transform
    clean: Transform | None = None

    def __len__(self) -> int:
        return len(self.images)

    @property
    def imglist(self) -> list[str]:
        return [
            f"{self.images.get_image_name(i)} {label}\n"
            for i, label in enumerate(self.images.labels)
        ]

    def __getitem__(self, index: int) -> dict[str, Any]:
        self.images.start_reading()
        image = self.images.load_image(index, self.resize_crop)
        label = int(self.images.labels[index])
        preprocessor = self.preprocessor
        if self.images.framed and isinstance(preprocessor, Preprocessor):
            preprocessor = Preprocessor(
                preprocessor.resize_crop.remove_crop_margin(), preprocessor.normalization
            )
        data = preprocessor(image)
        soft_label = torch.full((self.num_classes,), 1 / self.num_classes)
        if label >= 0:
            soft_label = (torch.arange(self.num_classes) == label).float()
        return {
            "data": data,
            "data_aux": self.clean(image) if self.clean else data,
            "label": label,
            "soft_label": soft_label,
            "index": index,
            "pseudo": 0,
            "image_name": self.images.get_image_name(index),
        }


def create_openood_loaders(
    benchmark: Benchmark, resize_crop: ResizeCrop, preprocessor: Transform, **options: Any
) -> dict[str, dict[str, Any]]:
    """Return the `id`, `csid` and `ood` loader dicts of OpenOOD's Evaluator."""
    resize_crop = infer_pixel_range(resize_crop, benchmark)
    if benchmark.train and options.get("num_workers"):
        benchmark.train.was_read.share_memory_()

    if options.get("num_workers"):
        options = {"multiprocessing_context": get_start_method()} | options

    def create_loaders(sets: dict[str, ImageSet | None] | dict[str, ImageSet]) -> dict[str, Any]:
        return {
            name: DataLoader(
                ImageDataset(
                    f"{benchmark.name}_{name}",
                    images,
                    benchmark.num_classes,
                    resize_crop,
                    preprocessor,
                ),
                **options,
            )
            for name, images in sets.items()
            if images
        }

    tests = {"near": create_loaders(benchmark.near), "far": create_loaders(benchmark.far)}
    return {
        "id": create_loaders({split: getattr(benchmark, split) for split in ID_SPLITS}),
        "csid": create_loaders(benchmark.csid),
        "ood": create_loaders({"val": benchmark.ood_val}) | tests,
    }
