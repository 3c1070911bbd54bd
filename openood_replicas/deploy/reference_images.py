"""Thumbnails of training images, to show the nearest ones beside a scored image."""

import io
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..data.images import ImageSet, reject_truncated_images
from ..data.preprocessing import ResizeCrop
from ..data.splits import get_relative_paths, rank_within_class
from ..detectors.neighbors import l2_normalize
from ..engine.views import DataSource, iter_outputs
from ..progress import track_progress

_MAX_IMAGE_COUNT, _NEIGHBOR_COUNT, THUMBNAIL_SIZE = 2000, 3, 112


def encode_thumbnail(image: Image.Image, size: int = THUMBNAIL_SIZE) -> bytes:
    """Return a JPEG of the whole `image`, at most `size` px on a side and without metadata."""
    thumbnail, buffer = Image.fromarray(np.asarray(image)), io.BytesIO()
    thumbnail.thumbnail((size, size))
    if max(image.size) >= THUMBNAIL_SIZE:
        thumbnail.save(buffer, "JPEG", optimize=True, quality=80)
    else:  # The page enlarges it, which would magnify compression artifacts.
        thumbnail.save(buffer, "JPEG", optimize=True, quality=92, subsampling=0)
    return buffer.getvalue()


@dataclass
class ReferenceImages:
    """Up to 2,000 training images. The names of the tensor fields are part of the file format."""

    features: Tensor  # (N, D) unit vectors in fp16
    labels: Tensor
    jpegs: Tensor  # the concatenated bytes of the thumbnails
    ends: Tensor  # the end offset of each thumbnail in `jpegs`
    names: list[str]

    @classmethod
    def from_images(
        cls, images: ImageSet, source: DataSource, resize_crop: ResizeCrop
    ) -> ReferenceImages:
        """Sample `images` evenly by class. `source` gives the network's outputs for `images`."""
        rows = np.sort(rank_within_class(images.labels).argsort(kind="stable")[:_MAX_IMAGE_COUNT])
        batches = iter_outputs(source.select_rows(rows), lambda views: views.clean, "known images")
        features = [l2_normalize(outputs.features).half().cpu() for outputs, _ in batches]
        images, jpegs = images.select_rows(rows), []
        with reject_truncated_images(), track_progress("thumbnails", len(images)) as advance:
            for index in range(len(images)):
                jpegs.append(encode_thumbnail(images.load_image(index, resize_crop)))
                advance(1)
        return cls(
            features=torch.cat(features),
            labels=torch.from_numpy(images.labels),
            jpegs=torch.frombuffer(bytearray(b"".join(jpegs)), dtype=torch.uint8),
            ends=torch.tensor([len(jpeg) for jpeg in jpegs]).cumsum(0),
            names=get_relative_paths(images),
        )

    @cached_property
    def _fp32_features(self) -> Tensor:
        return self.features.float()

    def find_neighbors(self, features: Tensor) -> list[list[int]]:
        """Return the indices of the nearest images by cosine, for each row of `features`."""
        similarities = features.cpu() @ self._fp32_features.T
        return similarities.topk(min(_NEIGHBOR_COUNT, len(self.names))).indices.tolist()

    def get_jpeg(self, index: int) -> bytes:
        """Return the thumbnail at `index`."""
        start = self.ends[index - 1] if index else 0
        return self.jpegs[start : self.ends[index]].numpy().tobytes()
