"""`evaluate` on the user's own image sets."""

import numpy as np
import pytest
import torch
from PIL import Image
from support import concatenate_scores
from torch.utils.data import TensorDataset

from openood_replicas import UserError

LIST_NAMES = {"id_train": "train_cifar10", "id_val": "val_cifar10", "id_test": "test_cifar10"}
LIST_NAMES |= {"ood_val": "val_tin", "far": "test_tin"}


def load_pixels(paths):
    return np.stack([np.asarray(Image.open(path)) for path in paths])


def write_csv(paths, labels, path):
    lines = [f"{image},{label}\n" for image, label in zip(paths, labels, strict=True)]
    path.write_text("".join(["image,label\n", *lines]))
    return path


def create_tensor_dataset(paths, labels):
    images = torch.from_numpy(load_pixels(paths)).permute(0, 3, 1, 2) / 255
    return TensorDataset(images, torch.tensor(labels))


def compute_brightness(images):
    return images.mean((1, 2, 3))


CONVERTERS = {
    "paths and labels": lambda paths, labels: (paths, labels),
    "path items": lambda paths, labels: list(zip(paths, labels, strict=True)),
    "arrays": lambda paths, labels: (load_pixels(paths), np.array(labels)),
    "tensor dataset": create_tensor_dataset,
    "dict rows": lambda paths, labels: [
        {"image": Image.fromarray(pixels), "label": label}
        for pixels, label in zip(load_pixels(paths), labels, strict=True)
    ],
}


@pytest.fixture(scope="module")
def samples(data_root):
    """`(paths, labels)` of up to 40 images for each option of `LIST_NAMES`."""
    sets = {}
    for option, name in LIST_NAMES.items():
        lines = (data_root / f"benchmark_imglist/cifar10/{name}.txt").read_text().splitlines()
        paths, labels = zip(*map(str.split, lines[:40]), strict=True)
        sets[option] = [data_root / "images_classic" / x for x in paths], list(map(int, labels))
    return sets


@pytest.fixture(scope="module")
def evaluate_sets(run):
    def evaluate_sets(sets, postprocessor=("replica_knn", compute_brightness)):
        options = sets | {"far": {"tin": sets["far"]}, "set": {"knn.K_list": [1, 5]}}
        return run(postprocessor=list(postprocessor), replicas=2, sweep=True, **options)

    return evaluate_sets


@pytest.fixture(scope="module")
def csv_report(samples, evaluate_sets, tmp_path_factory):
    directory = tmp_path_factory.mktemp("csv")
    return evaluate_sets({x: write_csv(*samples[x], directory / f"{x}.csv") for x in samples})


def test_csv_sets_match_benchmark(csv_report, run):
    [[expected]] = run(postprocessor=compute_brightness, ood=["tin"]).runs
    actual = csv_report.runs[0][-1]
    np.testing.assert_allclose(concatenate_scores(actual), concatenate_scores(expected), atol=1e-6)
    np.testing.assert_array_equal(actual.sets["test"].label, expected.sets["test"].label)


@pytest.mark.parametrize("set_format", CONVERTERS)
def test_in_memory_sets_match_csv(set_format, samples, evaluate_sets, csv_report):
    report = evaluate_sets({x: CONVERTERS[set_format](*samples[x]) for x in samples})
    for actual, expected in zip(report.runs[0], csv_report.runs[0], strict=True):
        np.testing.assert_allclose(
            concatenate_scores(actual), concatenate_scores(expected), atol=1e-5
        )
    assert report.rows == csv_report.rows


@pytest.mark.parametrize("convert", [list, load_pixels])
def test_ood_set_needs_no_labels(convert, samples, run):
    [[actual]] = run(id_test=samples["id_test"], far={"tin": convert(samples["far"][0])}).runs
    [[expected]] = run(ood=["tin"]).runs
    np.testing.assert_allclose(concatenate_scores(actual), concatenate_scores(expected), atol=1e-5)


@pytest.mark.parametrize("set_format", ["paths and labels", "arrays", "tensor dataset"])
def test_test_images_are_removed_from_validation_set(
    set_format, samples, evaluate_sets, csv_report, caplog
):
    pairs = zip(samples["id_test"], samples["id_val"], strict=True)
    leaked = samples | {"id_val": tuple(test[:7] + val for test, val in pairs)}
    sets = {option: CONVERTERS[set_format](*leaked[option]) for option in leaked}
    actual = evaluate_sets(sets, ["replica_knn"]).runs[0][0].sweep
    assert len(actual) == 2 and actual == csv_report.runs[0][0].sweep
    assert "7 images of test are also in val" in caplog.text


def test_features_reject_in_memory_set(samples, run, tmp_path):
    with pytest.raises(UserError, match="Omit --id-test"):
        run(features=tmp_path, checkpoint=None, id_test=load_pixels(samples["id_test"][0]))
