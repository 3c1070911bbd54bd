"""Tables of docs/results.md: a published ResNet-50 on 1,000 labeled photographs."""

import argparse
import csv
import random
from pathlib import Path
from tempfile import TemporaryDirectory

from tables import save_table

from openood_replicas import evaluate

DETECTORS = [f"replica_{name}" for name in ("msp", "mls", "ebo", "ash", "scale", "react")]
CROP_RECIPES = [f"resized_crop_flip@resized_crop.min_area={area}" for area in (0.7, 0.85, 0.95)]
VALIDATION_FRACTION = 0.3


def write_split_lists(directory, name, lines, count):
    """Split a seeded sample of `count` `lines`, and return the `val` and `test` set definitions."""
    lines, definitions = random.Random(0).sample(lines, count), {}
    validation_count = round(VALIDATION_FRACTION * count)
    for split, split_lines in ("val", lines[:validation_count]), ("test", lines[validation_count:]):
        path = Path(directory, f"{name}_{split}.txt")
        path.write_text("\n".join(split_lines))
        definitions[split] = {"list": str(path), "images": "/"}
    return definitions


def list_labeled_images(directory):
    with (directory / "images.csv").open(encoding="utf-8") as file:
        return [
            f"{directory.resolve()}/images/{row['ImageId']}.png {int(row['TrueLabel']) - 1}"
            for row in csv.DictReader(file)
        ]


def list_unlabeled_images(directory):
    return [f"{path.resolve()} -1" for path in sorted(directory.rglob("*.jpg"))]


def evaluate_recipe(recipe, split, id_sets, ood_sets, replica_count):
    """Return the rows of `recipe`, measured on `split` of each set."""
    far_sets = {name: definitions[split] for name, definitions in ood_sets.items()}
    id_data = {"val": id_sets["val"], "test": id_sets[split], "far": far_sets, "num_classes": 1000}
    report = evaluate(
        arch="timm:resnet50.a1_in1k",
        id_data=id_data,
        postprocessor=DETECTORS,
        augment=recipe,
        replicas=replica_count,
        precision="bf16",
        sweep=False,
    )
    return [{"part": split, "recipe": recipe} | row for row in report.rows]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="yuyang-long/SSA's dataset/, with images.csv")
    parser.add_argument("textures", type=Path, help="a directory of DTD's images")
    parser.add_argument("flowers", type=Path, help="a directory of TensorFlow's flower_photos")
    options, rows = parser.parse_args(), []
    with TemporaryDirectory() as directory:
        id_sets = write_split_lists(directory, "photos", list_labeled_images(options.photos), 1000)
        ood_sets = {
            name: write_split_lists(directory, name, list_unlabeled_images(path), 300)
            for name, path in (("textures", options.textures), ("flowers", options.flowers))
        }
        for recipe in (*CROP_RECIPES, "flip"):
            rows += evaluate_recipe(recipe, "val", id_sets, ood_sets, 4)
        rows += evaluate_recipe("flip", "test", id_sets, ood_sets, 8)
    # The clean rows are equal for all recipes, so only those of `flip` are saved.
    rows = [row for row in rows if row["replicas"] or row["recipe"] == "flip"]
    save_table("imagenet_photos", rows)


if __name__ == "__main__":
    main()
