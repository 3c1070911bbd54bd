"""Write the five cases that were held out from the design of `fusion`, for `suite` to run."""

import argparse
import random
import shutil
from itertools import islice
from pathlib import Path

import yaml

DATASET_DESCRIPTIONS = {
    "objects": "Imagenette, as train/, val/ and test/ with a directory for each class",
    "dogs": "Imagewoof breeds that are not in `objects`",
    "flowers": "TensorFlow's flower_photos",
    "textures": "the first ten classes of DTD",
    "cifar100": "CIFAR-100, as train/ and test/ with a directory for each class",
    "svhn": "SVHN",
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", type=Path)
for flag, description in DATASET_DESCRIPTIONS.items():
    parser.add_argument(f"--{flag}", type=Path, required=True, help=description)
options = parser.parse_args()


def shuffle_images(*directories):
    """Return the image paths below `directories`, in a seeded random order."""
    paths = (path for directory in directories for path in directory.rglob("*"))
    images = sorted(path for path in paths if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    return random.Random(0).sample(images, len(images))


def list_class_directories(directory):
    return sorted(path for path in directory.iterdir() if path.is_dir())


def split_images(directory, **counts):
    """Return disjoint lists of image paths, with `counts[split]` in each."""
    paths = iter(shuffle_images(directory))
    return {split: list(islice(paths, count)) for split, count in counts.items()}


def write_case(name, arch, input_size, id_splits, near_paths, far_paths):
    """Copy the images and write NAME.yml. `id_splits[class name][split]` is a list of paths."""
    sets = {"near": near_paths[:250], "far": far_paths[:100], "ood_val": far_paths[100:140]}
    for class_name, splits in id_splits.items():
        sets |= {f"{split}/{class_name}": paths for split, paths in splits.items()}
    for key, paths in sets.items():
        directory = options.output / name / key
        directory.mkdir(parents=True)
        for index, path in enumerate(paths):
            shutil.copy(path, directory / f"{index}{path.suffix}")
    id_data = {
        **{key: f"{name}/{key}" for key in ("train", "val", "test", "ood_val")},
        **{key: {key: f"{name}/{key}"} for key in ("near", "far")},
    }
    case = {"id_data": id_data, "arch": f"timm:{arch}", "input_size": input_size, "head": "probe"}
    (options.output / f"{name}.yml").write_text(yaml.safe_dump(case | {"replicas": 2}))


flowers, cifar = options.flowers, options.cifar100
textures = list_class_directories(options.textures)

id_splits = {
    directory.name: {
        split: shuffle_images(options.objects / split / directory.name)[:count]
        for split, count in (("train", 60), ("val", 15), ("test", 30))
    }
    for directory in list_class_directories(options.objects / "train")
}
near_paths, far_paths = shuffle_images(options.dogs), shuffle_images(flowers / "roses", *textures)
write_case("objects", "resnet50.a1_in1k", 128, id_splits, near_paths, far_paths)

id_splits = {
    name: split_images(flowers / name, train=150, val=40, test=90)
    for name in ("dandelion", "roses", "sunflowers")
}
near_paths = shuffle_images(flowers / "daisy", flowers / "tulips")
far_paths = shuffle_images(*textures)
write_case("flowers3", "efficientnet_b0.ra_in1k", 128, id_splits, near_paths, far_paths)

id_splits = {path.name: split_images(path, train=60, val=20, test=40) for path in textures[:6]}
near_paths, far_paths = shuffle_images(*textures[6:]), shuffle_images(options.objects / "test")
write_case("textures6", "convnext_tiny.fb_in1k", 96, id_splits, near_paths, far_paths)

class_names = [directory.name for directory in list_class_directories(cifar / "train")]
id_splits = {
    name: split_images(cifar / "train" / name, train=30, val=4)
    | split_images(cifar / "test" / name, test=6)
    for index, name in enumerate(class_names)
    if index % 5 < 3
}
near_paths = shuffle_images(*(cifar / "test" / n for n in class_names if n not in id_splits))
far_paths = shuffle_images(options.svhn)
arch = "vit_small_patch16_224.augreg_in21k_ft_in1k"
write_case("cifar60", arch, 96, id_splits, near_paths, far_paths)

id_splits = {
    name: split_images(cifar / "train" / name, train=300, val=60, test=140)
    for name in ("lion", "tiger")
}
near_paths = shuffle_images(*(cifar / "test" / name for name in ("fox", "leopard", "wolf")))
write_case("cats2", "mobilenetv3_large_100.ra_in1k", 96, id_splits, near_paths, far_paths)
