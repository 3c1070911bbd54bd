"""Validation of feature arrays, and the file layouts of a feature directory."""

import numpy as np
import pytest
import torch
from scipy.special import expit, log_softmax, softmax

from openood_replicas import UserError
from openood_replicas.data.feature_files import read_feature_directory, validate_feature_set

LOGITS = np.random.default_rng(0).normal(0, 3, (20, 4)).astype(np.float32)
LABELS = np.arange(20) % 4


def write_files(directory, files):
    for name, content in files.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            if isinstance(content, dict):
                np.savez(file, **content)
            else:
                np.save(file, content)
    return directory


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (softmax(LOGITS, 1), "softmax"),
        (softmax(LOGITS[:1], 1), "softmax"),
        (torch.tensor(LOGITS).softmax(1).bfloat16(), "softmax"),
        (log_softmax(LOGITS, 1), "log-softmax"),
        (torch.tensor(LOGITS).log_softmax(1).bfloat16(), "log-softmax"),
        (expit(LOGITS[:, :1]), "sigmoid"),
    ],
)
def test_validate_feature_set_rejects_normalized_logits(values, expected):
    with pytest.raises(UserError, match=f"logits of test are {expected} outputs"):
        validate_feature_set("test", {"logits": values})


@pytest.mark.parametrize("logits", [LOGITS, expit(LOGITS), -abs(LOGITS), [[0.3, 0.701]]])
def test_validate_feature_set_keeps_logits(logits):
    assert np.array_equal(validate_feature_set("test", {"logits": logits})["logits"], logits)


def test_validate_feature_set_expands_single_logit():
    actual = validate_feature_set("test", {"logits": [[4], [-2]], "replica_logits": [[[6]], [[0]]]})
    assert actual["logits"].tolist() == [[-2, 2], [1, -1]]
    assert actual["replica_logits"].tolist() == [[[-3, 3]], [[0, 0]]]


@pytest.mark.parametrize(
    "files",
    [
        {"train.npy": LOGITS, "train_labels.npy": LABELS},
        {"train_features.NPY": LOGITS, "train-labels.npz": {"arr_0": LABELS}},
        {"train/features.npy": LOGITS, "train.labels.npy": LABELS},
        {"train.npz": {"feat_list": LOGITS, "label_list": LABELS}},
    ],
)
def test_read_feature_directory_finds_labels(tmp_path, files):
    actual = read_feature_directory(write_files(tmp_path, files))
    assert list(actual) == ["train"]
    assert np.array_equal(actual["train"]["features"], LOGITS)
    assert np.array_equal(actual["train"]["labels"], LABELS)


def test_read_feature_directory_merges_only_single_arrays(tmp_path):
    files = {"far/a.npy": LOGITS, "far/a_logits.npy": LOGITS}
    files["far/noisy_labels.npz"] = {"features": LOGITS}
    sets = read_feature_directory(write_files(tmp_path, files))
    actual = {name: list(arrays) for name, arrays in sets.items()}
    assert actual == {"far/a": ["features", "logits"], "far/noisy_labels": ["features"]}


@pytest.mark.parametrize(
    "name",
    ["far/b.csv", "far/b.pkl", "test.pkl", "train_labels.txt", "val/labels.csv", "y_train.npy"],
)
def test_read_feature_directory_rejects_unread_set(tmp_path, name):
    write_files(tmp_path, {"train.npy": LOGITS, "far/a.npy": LOGITS, name: LABELS})
    with pytest.raises(UserError, match=name):
        read_feature_directory(tmp_path)


def test_read_feature_directory_rejects_duplicate_array(tmp_path):
    files = {"train.npz": {"features": LOGITS, "labels": LABELS}, "train_labels.npy": LABELS}
    with pytest.raises(UserError, match=r"train has labels in .*train_labels"):
        read_feature_directory(write_files(tmp_path, files))


@pytest.mark.parametrize("name", ["far/README.md", "far/a.pkl", "scores.csv", "other.npy"])
def test_read_feature_directory_logs_other_file(tmp_path, caplog, name):
    actual = read_feature_directory(write_files(tmp_path, {"far/a.npy": LOGITS, name: LOGITS}))
    assert list(actual) == ["far/a"]
    assert name in caplog.text
