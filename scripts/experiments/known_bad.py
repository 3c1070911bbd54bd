"""The percentage of near OOD images that `fusion` flags, with and without known-bad examples."""

import argparse

import numpy as np
from scipy.stats import sem, t
from tables import save_table

from openood_replicas.api.fit_defaults import BACKBONE
from openood_replicas.api.job import Job
from openood_replicas.api.known_bad import add_known_bad_detector
from openood_replicas.api.runs import iter_image_runs, open_benchmark
from openood_replicas.cli.parser import add_option_flags, read_config
from openood_replicas.config.options import get_options
from openood_replicas.config.resolver import create_argument_layer
from openood_replicas.engine.selection import fit_and_select_methods, score_set

DRAW_COUNT, EXAMPLE_COUNTS, FALSE_ALARM_RATE = 20, (10, 20), 0.05
LIMITS = {"tissue": {"far": 50}, "breeds": {"train": 200, "val": 40, "near": 150, "far": 25}}


def get_case_options(name, root):
    """Six normal tissues against tumor, or five dog breeds against five others."""
    splits = ("train", "val", "test")
    if name == "breeds":
        id_data = {split: root / "photos/breeds" / split for split in splits}
        id_data["near"] = {"bad": root / "photos/ood/other_breeds"}
        id_data["far"] = {key: root / "photos/ood" / key for key in ("flowers", "dtd")}
        return {"id_data": id_data, "input_size": 224}
    arrays = np.load(root / "medmnist/pathmnist.npz")
    tumor = [arrays[f"{x}_images"][arrays[f"{x}_labels"][:, 0] >= 7] for x in splits]
    id_data = {split: {"medmnist": "pathmnist", "classes": [0, 1, 3, 4, 5, 6]} for split in splits}
    id_data["near"] = {"bad": np.concatenate(tumor)}
    id_data["far"] = {key: {"medmnist": key} for key in ("retinamnist", "breastmnist")}
    return {"id_data": id_data | {"num_classes": 6, "medmnist_size": 28}, "input_size": 112}


def measure_flagged(candidate, sets, bad_images):
    """Return the percentages of `bad_images` and of far OOD below the ID test set's threshold."""

    def score(source):
        return score_set(source, [candidate], "scoring")[0][0]

    id_scores = np.sort(score(sets["test"]))
    threshold = id_scores[int(FALSE_ALARM_RATE * (len(id_scores) + 1)) - 1]
    far_scores = np.concatenate([score(sets[key]) for key in sets if key.startswith("far/")])
    return [100 * np.mean(scores < threshold) for scores in (score(bad_images), far_scores)]


def iter_rows(name, candidate, sets):
    """Yield a row for each example count. Intervals are over the draws, on one ID test set."""
    bad_images = sets["near/bad"]
    for count in EXAMPLE_COUNTS:
        draws = []
        for seed in range(DRAW_COUNT):
            rows = np.random.default_rng(seed).permutation(len(bad_images))
            examples, others = (bad_images.select_rows(x) for x in np.split(rows, [count]))
            trained = add_known_bad_detector(candidate, sets, examples)
            draws.append([measure_flagged(x, sets, others) for x in (candidate, trained)])
        (before, _), (after, far) = np.transpose(draws, (1, 2, 0))
        interval = t.interval(0.95, DRAW_COUNT - 1, after.mean(), sem(after))
        row = {"case": name, "examples": count, "before": before.mean(), "after": after.mean()}
        row |= {"after_interval": list(interval), "far": far.mean(), "lowest_far": far.min()}
        print(row, flush=True)
        yield row


def iter_cases(config):
    """Yield each case's name, its fitted candidate and its data sources."""
    for name, limits in LIMITS.items():
        options = get_case_options(name, config.data_root) | {"arch": BACKBONE, "precision": "fp32"}
        job = Job(config.with_layers(create_argument_layer(postprocessor="fusion", **options)))
        benchmark = open_benchmark(job)
        for key, images in (sets := benchmark.get_datasets()).items():
            sets[key] = images.sample(limits.get(key.split("/")[0], len(images)))
        benchmark.set_datasets(sets)
        for run in iter_image_runs(job, benchmark):
            [candidate], _ = fit_and_select_methods(
                run.methods, run.get_datasets, "fp32", job.device
            )
            yield name, candidate, run.get_datasets("fp32")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_option_flags(parser, get_options("data_root", "cache_dir", "device"))
    cases = iter_cases(read_config(parser.parse_args()))
    save_table("known_bad", [row for case in cases for row in iter_rows(*case)])
