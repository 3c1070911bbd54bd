"""Evaluation on arrays that another program wrote."""

import csv

import numpy as np
import pytest
import safetensors.torch
import torch
from feature_sets import compute_scores, create_feature_sets
from scipy.special import log_softmax, softmax

from openood_replicas import UserError, evaluate
from openood_replicas.cli import main


def write_sets(directory, sets, save=lambda path, arrays: np.savez(path, **arrays)):
    for name, arrays in sets.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        save(directory / name, arrays)
    return directory


def test_scores_csv_escapes_label_names_and_paths(tmp_path):
    sets = create_feature_sets("features", "labels")
    for arrays in sets.values():
        arrays["labels"] = np.array(["d", "=c", "b", "a"])[arrays["labels"]]
        arrays["paths"] = np.array(["=1+1, é.png"] * len(arrays["labels"]))
    flags = ["--scores", tmp_path / "scores.csv", "--json", tmp_path / "run.json", "--details"]
    flags += ["--features", write_sets(tmp_path / "sets", sets)]
    assert not main(["eval", *map(str, flags)])
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text("utf-8").splitlines()))
    assert rows[1]["path"] == "'=1+1, é.png"
    assert rows[1]["label_name"] == rows[1]["prediction_name"] == "'=c"


def test_file_format_does_not_change_scores(tmp_path):
    sets = create_feature_sets("features", "labels")
    for arrays in sets.values():  # exact in every type
        arrays["features"] = (arrays["features"] * 8).round() / 8

    def convert_to_tensors(arrays):
        return {
            "features": torch.tensor(arrays["features"]).bfloat16(),
            "labels": torch.tensor(arrays["labels"]),
        }

    def save_directory(path, arrays):
        path.mkdir()
        np.save(path / "features", np.asfortranarray(arrays["features"], ">f8"))
        np.save(path / "labels", arrays["labels"].astype(np.uint8)[:, None] + 1)

    writers = [
        save_directory,
        lambda path, arrays: np.savez_compressed(
            path,
            features=arrays["features"].astype("f2")[..., None, None],
            labels=arrays["labels"] * 1.0,
        ),
        lambda path, arrays: safetensors.torch.save_file(
            convert_to_tensors(arrays), f"{path}.safetensors"
        ),
        lambda path, arrays: torch.save(convert_to_tensors(arrays), f"{path}.pt"),
    ]
    for index, save in enumerate(writers):
        actual = compute_scores(write_sets(tmp_path / str(index), sets, save))
        np.testing.assert_array_equal(actual, compute_scores(sets))


def test_missing_logits_come_from_head_or_probe():
    sets, head = create_feature_sets("features", "labels"), torch.nn.Linear(12, 4)
    expected = head(torch.tensor(sets["test"]["features"])).amax(1).detach()
    np.testing.assert_allclose(
        compute_scores(sets | {"head": head}, "mls")[:40], expected, atol=1e-6
    )
    report = evaluate(features=sets, postprocessor="fusion")
    assert report.rows[0]["ACC"] == 100 and "linear probe" in str(report)


def test_accuracy_needs_logits_and_labels():
    sets = create_feature_sets("features", "labels")
    logits = {
        name: arrays for name, arrays in create_feature_sets("logits").items() if name != "train"
    }
    for report in (evaluate(features=sets, postprocessor="knn"), evaluate(features=logits)):
        assert "ACC" not in report.rows[0] and report.rows[0]["AUROC"] > 90
        assert "near chance" not in str(report)


@pytest.mark.parametrize(
    ("name", "key", "change", "expected"),
    [
        ("test", "labels", lambda y: y[1:], "40 rows of features and 39 of labels"),
        ("test", "labels", lambda y: y + 1, "label 4 in row 3"),
        ("train", "labels", lambda y: y - 1, "label -1 in row 0"),
        ("train", "labels", lambda y: y / 2, "label 0.5 in row 1"),
        ("train", "labels", lambda y: np.eye(4)[y], "one value for each image"),
        ("train", "features", lambda x: np.where(x == x[7, 2], np.nan, x), "first at row 7"),
        ("far/noise", "features", lambda x: x[:, 1:], "features of width 11"),
        ("far/noise", "features", lambda x: x[:, None], "numbers of shape"),
        ("far/noise", "features", lambda x: x[:0], "numbers of shape"),
        ("far/noise", "features", lambda x: x.astype(object), "Python objects"),
    ],
)
def test_eval_names_invalid_array(name, key, change, expected, tmp_path, fails):
    sets = create_feature_sets("features", "logits", "labels")
    sets[name][key] = change(sets[name][key])
    assert expected in fails(
        "eval", "--features", write_sets(tmp_path, sets), "--postprocessor", "mds"
    )


def test_evaluate_names_missing_input():
    complete, unlabeled = (
        create_feature_sets("features", "logits", "labels"),
        create_feature_sets("features"),
    )
    for sets, method, expected in [
        (unlabeled, "ebo", "ebo reads logits"),
        (create_feature_sets("logits"), "knn", "only logits"),
        (unlabeled, "replica_knn", "has 0"),
        (unlabeled, lambda images: images.sum(), "needs more than features"),
        (unlabeled | {"train": unlabeled["train"] | {"y": np.zeros(120)}}, "mds", "train holds y"),
        ({"test": unlabeled["test"]}, "cod_norm", "has no OOD set"),
        (complete | {"head": {"weight": np.ones((12, 4))}}, "ebo", r"shape \(12, 4\)"),
        (complete | {"head": {"weight": np.ones((4, 12))}}, "ebo", "does not give the logits"),
    ]:
        with pytest.raises(UserError, match=expected):
            evaluate(features=sets, postprocessor=method)


def test_train_test_overlap_is_reported(caplog):
    sets = create_feature_sets("features", "labels")
    train, test = sets["train"], sets["test"]
    sets["train"] = {key: np.concatenate([train[key], test[key]]) for key in train}
    report = evaluate(features=sets, postprocessor="knn")
    [overlap] = report.provenance["shared_images"]
    assert "40 images of test are also in train" in overlap and overlap in caplog.text


def test_sweep_ignores_validation_rows_that_are_test_rows():
    def get_sweep(sets):
        report = evaluate(features=sets, postprocessor="knn", set={"knn.K_list": [1, 20]})
        return report.runs[0][0].sweep

    sets = create_feature_sets("features")
    val, test, ood = (sets[name]["features"] for name in ("val", "test", "far/noise"))
    ood_val = val + np.random.default_rng(0).normal(0, 0.2, val.shape).astype(np.float32)
    expected = get_sweep(sets | {"ood_val": ood_val})
    leaked = {"val": np.concatenate([test, val]), "ood_val": np.concatenate([ood_val, ood])}
    assert len(expected) == 2 and get_sweep(sets | leaked) == expected
    assert not get_sweep(sets | {"val": test, "ood_val": ood})


@pytest.mark.parametrize("normalize", [softmax, log_softmax])
def test_evaluate_rejects_softmax_outputs(normalize):
    sets = create_feature_sets("logits")
    for arrays in sets.values():
        arrays["logits"] = normalize(arrays["logits"], axis=1)
    with pytest.raises(UserError, match="softmax"):
        evaluate(features=sets, postprocessor="ebo")


def test_single_logit_is_scored_as_two_classes():
    sets = {"test": {"logits": [[-8.0], [6.0]]}, "far/noise": {"logits": [[-1.0], [0.5]]}}
    assert compute_scores(sets, "mls").tolist() == [4, 3, 0.5, 0.25]


def test_top_level_sets_take_precedence_over_seed_directory(tmp_path):
    sets = create_feature_sets("features", "labels")
    write_sets(tmp_path / "s1", sets | {"far/noise": {"features": 3 * sets["val"]["features"]}})
    actual = compute_scores(write_sets(tmp_path, sets))
    np.testing.assert_array_equal(actual, compute_scores(sets))


def test_replica_features_need_no_labels():
    sets = create_feature_sets("features")
    for arrays in sets.values():
        arrays["replica_features"] = np.repeat(arrays["features"][:, None], 4, axis=1)
    row = evaluate(features=sets, postprocessor="replica_knn").rows[-1]
    assert (row["postprocessor"], row["AUROC"], row["AUROC_gain"]) == ("replica_knn", 100, 0)
