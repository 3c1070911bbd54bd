"""Tables of docs/results.md, from `fit` and `score` alone.

odd_images.py tiles DATA_ROOT OUTPUT    # MedMNIST's files, in DATA_ROOT/medmnist
odd_images.py breeds PHOTOS OUTPUT      # breeds/{train,test}/CLASS, and ood/NAME
"""

import argparse
import csv
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.stats import binomtest
from tables import save_table

from openood_replicas import load_detector

NORMAL_CLASSES = {
    0: "adipose",
    1: "background",
    3: "lymphocytes",
    4: "mucus",
    5: "muscle",
    6: "mucosa",
}
TUMOR_LABELS = (7, 8)
FAR_SETS = {"tiles": ("retinamnist", "breastmnist"), "breeds": ("flowers", "dtd")}
FAR_IMAGE_COUNT, PHOTOS_PER_BREED, OTHER_BREED_IMAGE_COUNT = 50, 60, 100


def save_images(directory, images, prefix=""):
    directory.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(directory / f"{prefix}{index:04}.png")


def write_tiles(root, output_directory):
    """`known` has the training and validation tiles, and `new` the test tiles."""
    data = dict(np.load(root / "medmnist/pathmnist.npz"))
    for label, name in NORMAL_CLASSES.items():
        for split, directory in (("train", "known"), ("val", "known"), ("test", "new")):
            images = data[f"{split}_images"][data[f"{split}_labels"][:, 0] == label]
            save_images(
                output_directory / directory / name,
                images,
                f"{split}_" if directory == "known" else "",
            )
    save_images(
        output_directory / "new/tumor",
        data["test_images"][np.isin(data["test_labels"][:, 0], TUMOR_LABELS)],
    )
    for name in FAR_SETS["tiles"]:
        images = np.load(root / f"medmnist/{name}.npz")["test_images"]
        save_images(output_directory / "far" / name, images[:FAR_IMAGE_COUNT])


def write_breeds(root, output_directory):
    def copy_sample(source, target, count=None):
        target.mkdir(parents=True, exist_ok=True)
        files = sorted(path for path in source.rglob("*") if path.is_file())
        for index in np.random.RandomState(0).permutation(len(files))[:count]:
            shutil.copy2(files[index], target)

    for breed in (root / "breeds/train").iterdir():
        copy_sample(breed, output_directory / "known" / breed.name, PHOTOS_PER_BREED)
        copy_sample(root / "breeds/test" / breed.name, output_directory / "new" / breed.name)
    copy_sample(
        root / "ood/other_breeds", output_directory / "new/other_breeds", OTHER_BREED_IMAGE_COUNT
    )
    for name in FAR_SETS["breeds"]:
        copy_sample(root / "ood" / name, output_directory / "far" / name, FAR_IMAGE_COUNT // 2)


def run_command(output_directory, *arguments):
    """Run a command, and return its (wall, CPU) seconds."""
    start, before = time.perf_counter(), os.times()
    print("$ openood-replicas", *arguments, flush=True)
    subprocess.check_call(
        [sys.executable, "-m", "openood_replicas", *arguments], cwd=output_directory
    )
    return time.perf_counter() - start, sum(os.times()[2:4]) - sum(before[2:4])


def convert_to_percentages(limits):
    return [100 * float(limit) for limit in limits]


def summarize_fraction(name, outcomes):
    interval = binomtest(sum(outcomes), len(outcomes)).proportion_ci(method="wilson")
    values = {
        "percent": 100 * sum(outcomes) / len(outcomes),
        "range": convert_to_percentages(interval),
    }
    return {"figure": name, "images": len(outcomes)} | values


def measure_detector(output_directory, flags):
    shutil.rmtree(output_directory / "cache", ignore_errors=True)
    os.environ["OPENOOD_REPLICAS_CACHE"] = str(output_directory / "cache")
    name = "detector.safetensors"
    times = {
        "fit": run_command(output_directory, "fit", "--id-train", "known", "--output", name, *flags)
    }
    times["score"] = run_command(
        output_directory, "score", name, "new", "far", "--html", "all.html", "-o", "all.csv"
    )
    rows = list(csv.DictReader((output_directory / "all.csv").read_text().splitlines()))
    classes = {path.name for path in (output_directory / "known").iterdir()}
    rows_by_category = {"known": [], "new": [], "far": []}
    for row in rows:
        top_directory, row["directory"], _ = Path(row["image"]).parts
        rows_by_category["known" if row["directory"] in classes else top_directory].append(row)
    flagged = {
        category: [row["verdict"] == "OOD" for row in rows_by_category[category]]
        for category in rows_by_category
    }
    detector = load_detector(output_directory / name, precision="fp32")
    expected = detector.guarantee.compute_range(len(rows_by_category["known"]))
    yield summarize_fraction(
        "named right", [row["class"] == row["directory"] for row in rows_by_category["known"]]
    )
    yield summarize_fraction("false alarms", flagged["known"]) | {
        "range": convert_to_percentages(expected)
    }
    yield summarize_fraction("near caught", flagged["new"])
    yield summarize_fraction("far caught", flagged["far"])
    counts = {"fit": len(list(output_directory.glob("known/*/*"))), "score": len(rows)}
    for command, (wall, cpu) in times.items():
        print(f"{command}: {counts[command]} images, {wall:.1f} s, {cpu:.1f} CPU seconds")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", choices=FAR_SETS)
    parser.add_argument("root", type=Path)
    parser.add_argument(
        "output_directory", type=Path, help="a new directory, for the images and the outputs"
    )
    options, flags = parser.parse_known_args()
    write_images = write_tiles if options.data == "tiles" else write_breeds
    write_images(options.root, options.output_directory)
    rows = list(measure_detector(options.output_directory.resolve(), flags))
    print(*rows, sep="\n")
    if not flags:  # other flags go to `fit`, as --precision fp32 does for a comparison
        save_table(f"odd_{options.data}", rows)
