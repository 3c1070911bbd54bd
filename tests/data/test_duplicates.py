import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from openood_replicas.data.duplicates import compute_fingerprints, find_overlaps, group_duplicates
from openood_replicas.data.images import ImageSet
from openood_replicas.data.preprocessing import ResizeCrop

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 4, 4, 3), np.uint8)


def create_image_set(indices):
    return ImageSet.from_source(PIXELS[list(indices)])


def create_feature_set(indices):
    return SimpleNamespace(
        arrays={"features": PIXELS.reshape(40, -1)},
        rows=np.array(indices),
        get_image_name="row {}".format,
    )


@pytest.mark.parametrize("create_set", [create_image_set, create_feature_set])
@pytest.mark.parametrize(
    ("train_indices", "expected"),
    [
        (range(20), []),
        (range(22), [([1, 2], "row 1")]),
        ([*range(22)] * 5, [([1, 2], "row 1")]),
        ([*range(17), *[17, 18, 19, 20, 21] * 5], [([1, 2], "row 1")]),
        ([*range(20), *[20] * 5], []),
    ],
    ids=["disjoint", "shared", "all_stored_five_times", "some_stored_five_times", "frequent_image"],
)
def test_find_overlaps_counts_shared_samples(create_set, train_indices, expected):
    overlaps = find_overlaps({"train": create_set(train_indices), "test": create_set([30, 20, 21])})
    actual = [(overlap.second_indices.tolist(), overlap.example_name) for overlap in overlaps]
    assert actual == expected


def test_find_overlaps_allows_shared_ood_test_images():
    sets = dict.fromkeys(["near/a", "far/b", "ood_val"], create_image_set(range(3)))
    actual = [(overlap.first_name, overlap.second_name) for overlap in find_overlaps(sets)]
    assert actual == [("near/a", "ood_val"), ("far/b", "ood_val")]


def test_find_overlaps_compares_file_content(tmp_path):
    paths = [str(tmp_path / f"{index}.png") for index in range(4)]
    for path, pixels in zip(paths, [PIXELS[0], PIXELS[1, :2], PIXELS[2], PIXELS[0]], strict=True):
        Image.fromarray(pixels).save(path)
    [actual] = find_overlaps(
        {"train": ImageSet.from_source(paths[:2]), "test": ImageSet.from_source(paths[2:])}
    )
    assert str(actual) == f"1 images of test are also in train, such as {paths[3]}."
    assert actual.first_indices.tolist() == [0]


def create_textures(count, common_layout=0):
    noise = np.random.default_rng(0).normal(0, 30, (count + 1, 16, 16, 3))
    pixels = 128 + common_layout * noise[0] + (1 - common_layout) * noise[1:]
    images = map(Image.fromarray, pixels.clip(0, 255).astype(np.uint8))
    return [image.resize((48, 48), Image.Resampling.BICUBIC) for image in images]


def group_images(images, original_indices):
    """Group `images`, with features that place each one near its original."""
    hashes, thumbnails = compute_fingerprints(ImageSet.from_source(images), ResizeCrop(48, 48))
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(len(images), 16, generator=generator)[original_indices]
    features += 0.3 * torch.randn(features.shape, generator=generator)
    return group_duplicates(hashes, thumbnails, features)


def test_group_duplicates_matches_transformed_copies():
    originals, buffer = create_textures(40), io.BytesIO()
    originals[1].save(buffer, "JPEG")
    copies = [
        originals[0],
        Image.open(buffer),
        originals[2].resize((36, 36)),
        ImageOps.mirror(originals[3]),
        originals[4].point(lambda value: 0.7 * value),
        originals[5].crop((2, 5, 44, 47)),
        originals[6].rotate(7, Image.Resampling.BILINEAR),
        originals[7].rotate(90),
    ]
    actual = group_images(originals + copies, [*range(40), *range(8)])
    assert len(set(actual[:40])) == 40 and np.array_equal(actual[40:], actual[:8])


def test_group_duplicates_ignores_common_layout_and_frequent_image():
    images = create_textures(30, common_layout=0.8) + [Image.new("RGB", (48, 48))] * 5
    assert len(set(group_images(images, [*range(30), *[30] * 5]))) == 35
