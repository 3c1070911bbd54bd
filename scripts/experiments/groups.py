"""False alarms on new groups of tiles, with `fit`'s splits by image and by group.

`stains` assigns the six normal tissues at random to simulated slides, each with a stain and a focus
of its own. `photographs` cuts each of some texture photographs into nine tiles, which are a group.
Clean images pass through the default backbone once. Each repeat draws the known half anew.
"""

import argparse
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from odd_images import NORMAL_CLASSES
from PIL import Image, ImageFilter
from skimage.color import hed_from_rgb, rgb_from_hed
from tables import save_table

from openood_replicas.api.fit_defaults import BACKBONE
from openood_replicas.backbones.heads import replace_head
from openood_replicas.backbones.probe import fit_probe
from openood_replicas.backbones.torch_backbone import TorchBackbone
from openood_replicas.data.preprocessing import Normalization, ResizeCrop
from openood_replicas.data.splits import draw_splits
from openood_replicas.deploy.calibration import compute_p_values
from openood_replicas.detectors.base import Outputs
from openood_replicas.detectors.fusion import Fusion
from openood_replicas.device import get_fastest_precision
from openood_replicas.networks.hub import build_hub

SLIDE_COUNT, MAX_STAIN_CHANGE, MAX_BLUR_RADIUS, RATE, SIZE = 24, 0.3, 0.8, 0.05, 112
PHOTOS_PER_CLASS = 24


def create_stained_slides(root, generator):
    data = np.load(root / "medmnist/pathmnist.npz")
    images, labels = (
        np.concatenate([data[f"{split}_{kind}"] for split in ("train", "val", "test")])
        for kind in ("images", "labels")
    )
    normal = np.isin(labels[:, 0], list(NORMAL_CLASSES))
    images, labels = images[normal], np.unique(labels[normal, 0], return_inverse=True)[1]
    slides = generator.permutation(len(labels)) % SLIDE_COUNT
    gains = generator.uniform(1 - MAX_STAIN_CHANGE, 1 + MAX_STAIN_CHANGE, (SLIDE_COUNT, 3))
    radii = generator.uniform(0, MAX_BLUR_RADIUS, SLIDE_COUNT).tolist()
    resize_crop, pixels = ResizeCrop(SIZE, SIZE, "bicubic"), []
    for image, slide in zip(images, slides, strict=True):
        density = np.log((image + 1.0) / 256) @ hed_from_rgb * gains[slide] @ rgb_from_hed
        stained = Image.fromarray((np.exp(density) * 256 - 1).round().clip(0, 255).astype(np.uint8))
        pixels.append(
            resize_crop.resize_and_crop(stained.filter(ImageFilter.GaussianBlur(radii[slide])))
        )
    return torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2), labels, slides


def create_photograph_tiles(textures):
    tiles, labels, resize_crop = [], [], ResizeCrop(3 * SIZE, 3 * SIZE, "bicubic")
    for label, directory in enumerate(sorted(textures.iterdir())[: len(NORMAL_CLASSES)]):
        for path in sorted(directory.glob("*.jpg"))[:PHOTOS_PER_CLASS]:
            photo = np.asarray(resize_crop.resize_and_crop(Image.open(path).convert("RGB")))
            tiles += (tile for row in np.split(photo, 3) for tile in np.split(row, 3, 1))
            labels += [label] * 9
    pixels = torch.from_numpy(np.stack(tiles)).permute(0, 3, 1, 2)
    return pixels, np.array(labels), np.arange(len(labels)) // 9


def compute_outputs(pixels):
    (network, record), cpu = build_hub(BACKBONE, size=SIZE), torch.device("cpu")
    backbone = TorchBackbone(replace_head(network, SIZE, 2), cpu, get_fastest_precision(cpu))
    normalization = Normalization(**record["normalisation"])
    return Outputs.from_batches(backbone(normalization(batch)) for batch in pixels.split(64))


def measure_false_alarms(outputs, labels, known_rows, groups):
    is_calibration, is_validation = draw_splits(
        labels[known_rows], [0.25 * len(known_rows), 0.1 * len(known_rows)], groups
    )
    calibration_rows, validation_rows = known_rows[is_calibration], known_rows[is_validation]
    training_rows = known_rows[~(is_calibration | is_validation)]
    classes = torch.from_numpy(labels[training_rows])
    probe, fusion = (
        fit_probe(outputs.features[training_rows], classes, len(NORMAL_CLASSES)),
        Fusion(),
    )
    outputs.logits = outputs.features @ probe.weight.T + probe.bias
    fusion.start(len(training_rows))
    fusion.partial_fit(outputs[training_rows], classes)
    fusion.finish(SimpleNamespace(get_head_weight=lambda: probe.weight))
    fusion.fit_validation(outputs[validation_rows])
    scores = fusion.score(outputs)
    p_values = compute_p_values(
        scores[np.setdiff1d(range(len(labels)), known_rows)], scores[calibration_rows].sort()[0]
    )
    return 100 * (p_values <= RATE).double().mean().item()


def measure_splits(task, pixels, labels, groups):
    outputs, rates, count = compute_outputs(pixels), {"image": [], "group": []}, groups.max() + 1
    for _ in range(options.repeats):
        shuffled_groups = generator.permutation(count)[groups]
        known_rows = np.flatnonzero(shuffled_groups < count // 2)
        for split, split_groups in (("image", None), ("group", shuffled_groups[known_rows])):
            rates[split].append(measure_false_alarms(outputs, labels, known_rows, split_groups))
    for split, split_rates in rates.items():
        error = np.std(split_rates, ddof=1) / len(split_rates) ** 0.5
        yield {"task": task, "split": split, "mean": np.mean(split_rates), "error": error}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("root", type=Path, help="the data directory that holds medmnist/pathmnist.npz")
parser.add_argument("textures", type=Path, help="DTD's images, with a directory for each class")
parser.add_argument("--repeats", type=int, default=30)
options, generator = parser.parse_args(), np.random.default_rng(0)
rows = list(measure_splits("stains", *create_stained_slides(options.root, generator)))
rows += measure_splits("photographs", *create_photograph_tiles(options.textures))
save_table("groups", rows)
