"""False alarms when the known images include copies, with and without `fit`'s duplicate groups.

Each image passes through the default backbone once. Each repeat draws the known images anew, splits
them as `fit` does, and fits `fusion` on their features, without replicas or early blocks. The
matching threshold was chosen on CIFAR-10 validation images and the first 350 PathMNIST training
tiles, so pass other images. `--matches-only` just counts the true and the false matches.
"""

import argparse
import io
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageEnhance, ImageOps

from openood_replicas import ArrayDetector
from openood_replicas.api.fit_defaults import BACKBONE
from openood_replicas.data.images import ImageSet
from openood_replicas.data.preprocessing import Normalization, ResizeCrop
from openood_replicas.data.sources import open_image_set
from openood_replicas.deploy.calibration import Guarantee, compute_p_values
from openood_replicas.deploy.held_out import create_splits, index_sets

RATE, RESIZE_CROP = 0.05, ResizeCrop(112, 112, "bicubic")


def compress_image(image, generator):
    image.save(buffer := io.BytesIO(), "JPEG", quality=int(generator.integers(70, 91)))
    return Image.open(buffer)


def resize_image(image, generator):
    side = round(image.width * generator.uniform(0.75, 1.5))
    return image.resize((side, side), Image.Resampling.BILINEAR)


def crop_image(image, generator):
    side = round(image.width * generator.uniform(0.8, 0.95))
    left, top = generator.integers(0, image.width - side + 1, 2).tolist()
    return image.crop((left, top, left + side, top + side)).resize(image.size)


def rotate_image(image, generator):
    angle = generator.choice([-1, 1]) * generator.uniform(2, 10)
    return image.rotate(angle, Image.Resampling.BILINEAR)


def reduce_brightness(image, generator):
    return ImageEnhance.Brightness(image).enhance(generator.uniform(0.6, 0.85))


TRANSFORMS = {
    "original": lambda image, generator: image,
    "re-encoded": compress_image,
    "resized": resize_image,
    "mirrored": lambda image, generator: ImageOps.mirror(image),
    "darker": reduce_brightness,
    "cropped": crop_image,
    "rotated": rotate_image,
}
# The indices into TRANSFORMS of the versions that are stored of each known image.
SCENARIOS = {"clean": [0], "five exact": [0] * 5}
SCENARIOS |= {name: [0, index] for index, name in enumerate(TRANSFORMS) if index}
SCENARIOS["mirrored, darker, cropped"] = [0, 3, 4, 5]


def create_versions(images, generator):
    """Return a set whose row `transform_index * len(images) + index` is a version of an image."""
    originals = [images.load_image(index, RESIZE_CROP) for index in range(len(images))]
    versions = [
        np.asarray(transform(image, generator))
        for transform in TRANSFORMS.values()
        for image in originals
    ]
    return ImageSet.from_source(versions, np.tile(images.labels, len(TRANSFORMS)))


@torch.no_grad()
def extract_features(images):
    name = BACKBONE.removeprefix("timm:")
    network = timm.create_model(name, True, img_size=RESIZE_CROP.image_size).eval()
    normalize = Normalization(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    batches = images.load_pixels(RESIZE_CROP).split(16)
    return torch.cat([network(normalize(pixels)) for pixels in batches])


def index_images(images, features):
    sets = index_sets({"training": images}, RESIZE_CROP, lambda subset: features[subset.rows])
    return sets["training"]


def count_matches(versions, generator):
    """Give half of the images one copy each. Print the matched copies and the false matches."""
    image_count = len(versions) // len(TRANSFORMS)
    copied_rows = np.arange(image_count // 2)
    copy_rows = copied_rows + image_count * generator.integers(1, len(TRANSFORMS), len(copied_rows))
    images = versions.select_rows(np.concatenate([np.arange(image_count), copy_rows]))
    features = extract_features(images)
    groups = index_sets({"": images}, RESIZE_CROP, lambda _: features)[""].duplicate_groups
    print(
        f"{(groups[copied_rows] == groups[image_count:]).sum()} of {len(copied_rows)} copies "
        f"matched, {image_count - len(set(groups[:image_count]))} of {image_count} originals merged"
    )


def measure_false_alarms(indexed_set, features, new_rows):
    """Return the flagged fraction of `new_rows`, and whether it is in the printed range."""
    splits = create_splits({"training": indexed_set}, RATE, None, split_training_set=True)
    training, validation = splits.training, {"features": features[splits.validation.rows]}
    detector = ArrayDetector("fusion")
    detector.fit(features[training.rows], training.labels, validation=validation)
    calibration_scores, scores = (
        torch.from_numpy(detector.score_samples(features[rows]))
        for rows in (splits.calibration.rows, new_rows)
    )
    p_values = compute_p_values(scores, calibration_scores.sort().values)
    fraction = float((p_values <= RATE).double().mean())
    low, high = Guarantee(len(calibration_scores), RATE).compute_range(len(new_rows))
    return fraction, low <= fraction <= high


def measure_scenarios(versions, generator, known_count, repeat_count):
    image_count, features = len(versions) // len(TRANSFORMS), extract_features(versions)
    orders = [generator.permutation(image_count) for _ in range(repeat_count)]
    for scenario, transform_indices in SCENARIOS.items():
        results = {"ungrouped": [], "grouped": []}
        for order in orders:
            known_rows, new_rows = np.split(order, [known_count])
            rows = np.concatenate([index * image_count + known_rows for index in transform_indices])
            grouped_set = index_images(versions.select_rows(rows), features)
            ungrouped_set = replace(grouped_set, duplicate_groups=np.arange(len(rows)))
            results["ungrouped"].append(measure_false_alarms(ungrouped_set, features, new_rows))
            results["grouped"].append(measure_false_alarms(grouped_set, features, new_rows))
        for name, values in results.items():
            fractions, is_in_range = np.transpose(values)
            standard_error = fractions.std(ddof=1) / repeat_count**0.5
            print(
                f"{scenario}, {name}: {fractions.mean():.1%} +- {standard_error:.1%}, "
                f"{is_in_range.sum():.0f} of {repeat_count} in range",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="square images, in any format that `fit` reads")
    parser.add_argument("--count", type=int, default=200, help="of images to draw")
    parser.add_argument("--known", type=int, default=100, help="how many of them are known")
    parser.add_argument("--repeats", type=int, default=6)
    parser.add_argument("--matches-only", action="store_true")
    options, generator = parser.parse_args(), np.random.default_rng(0)
    logging.disable(logging.WARNING)
    images = open_image_set(options.images, labeled=not options.matches_only).sample(options.count)
    versions = create_versions(images, generator)
    if options.matches_only:
        count_matches(versions, generator)
    else:
        measure_scenarios(versions, generator, options.known, options.repeats)
