"""`extract`, and evaluation on the directories that it writes."""

import csv
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from feature_sets import create_feature_sets
from support import concatenate_scores, create_config, read_code_blocks

from openood_replicas import UserError, evaluate
from openood_replicas.api import extraction
from openood_replicas.cli import main


def run_command(*arguments):
    assert not main([str(argument) for argument in arguments])


@pytest.fixture(scope="module")
def extract_flags(data_root, checkpoint):
    flags = ["--data-root", data_root, "--checkpoint", checkpoint, "--precision", "fp32"]
    return ["extract", *flags, "--ood", "tin", "cifar100", "--device", "cpu"]


@pytest.fixture(scope="module")
def feature_directory(extract_flags, tmp_path_factory):
    run_command(
        *extract_flags, "--replicas", 3, "-o", directory := tmp_path_factory.mktemp("features")
    )
    return directory


def compute_max_logit(features, weight, bias):
    return (features @ weight.T + bias).amax(1)


def assert_reports_equal(stored, direct):
    for actual, expected in zip(stored.runs[0], direct.runs[0], strict=True):
        np.testing.assert_allclose(
            concatenate_scores(actual), concatenate_scores(expected), rtol=1e-6
        )
        assert json.dumps([actual.settings, actual.sweep]) == json.dumps(
            [expected.settings, expected.sweep]
        )
        assert actual.paths == expected.paths
    assert str(stored) == str(direct) and stored.rows == direct.rows


@pytest.mark.parametrize(
    "replica_options", [{"replicas": 3}, {"replicas": [1, 2], "bank": "augmented"}]
)
def test_extracted_features_match_direct_run(replica_options, feature_directory, run):
    methods = ["replica_fusion", "replica_knn", "replica_mds", "cod", compute_max_logit]
    options = {
        "postprocessor": methods,
        "set": {"knn.K_list": [1, 20]},
        "sweep": True,
    } | replica_options
    direct = run(ood=["tin", "cifar100"], **options)
    options["replicas"] = (
        None if len(replica_options) == 1 else options["replicas"]
    )  # all that are stored
    stored = evaluate(features=feature_directory, device="cpu", **options)
    assert_reports_equal(stored, direct)
    assert stored.provenance["sets"] == direct.provenance["sets"]


@pytest.mark.slow
def test_extract_stores_guessed_recipe_and_probe(data_root, net, tmp_path, run):
    list_directory = data_root / "benchmark_imglist/cifar10"

    def describe_list(name):
        return {"list": list_directory / f"{name}.txt", "images": data_root / "images_classic"}

    id_data = {split: describe_list(f"{split}_cifar10") for split in ("train", "val", "test")}
    id_data |= {"near": {"../=tin": describe_list("test_tin")}, "image_size": 32}
    net.training_record = {k: v for k, v in net.training_record.items() if k != "recipe"}
    options = {"network": net, "id_data": id_data, "head": "probe", "precision": "fp32"}
    extraction.extract_features(create_config(**options, device="cpu"), 2, tmp_path)
    methods = ["replica_fusion", "knn"]
    direct = run(checkpoint=None, postprocessor=methods, replicas=2, **options)
    assert direct.runs[0][1].settings["recipe"]["name"] != "crop_flip"  # the digits cannot flip
    assert_reports_equal(
        evaluate(features=tmp_path, postprocessor=methods, sweep=False, device="cpu"), direct
    )


@pytest.mark.slow
def test_extract_keeps_cosine_heads_and_shifted_sets_of_each_seed(net, run, data_root, tmp_path):
    weights = {key: value for key, value in net.state_dict().items() if key != "fc.bias"}
    for seed in (0, 1):
        (directory := tmp_path / f"run/s{seed}").mkdir(parents=True)
        torch.save(
            weights | {"fc.weight": weights["fc.weight"] + seed / 9}, directory / "best.ckpt"
        )
    source = {"root": tmp_path / "run", "ood": ["tin"], "fsood": True, "temperature": 0.2}
    extraction.extract_features(
        create_config(**source, data_root=data_root, precision="fp32"), 0, tmp_path / "out"
    )
    for path in tmp_path.glob("out/**/logits.npy"):  # so that the stored head has to give them
        path.unlink()
    stored = evaluate(features=tmp_path / "out", postprocessor="fusion", fsood=True)
    direct = run(**source, checkpoint=None, postprocessor="fusion")
    expected = [{key: pytest.approx(value) for key, value in row.items()} for row in direct.rows]
    assert stored.rows == expected
    assert stored.rows[0]["AUROC_std"] > 0 and "csid/cifar10c" in stored.runs[1][0].sets


@pytest.mark.openood
def test_openood_methods_run_on_features(feature_directory, run):
    options = {"postprocessor": ["replica_react", "replica_vim", "she"], "replicas": 2}
    direct = run(ood=["tin", "cifar100"], **options)
    assert_reports_equal(
        evaluate(features=feature_directory, sweep=False, device="cpu", **options), direct
    )
    with pytest.raises(UserError, match="odin needs more than features"):
        evaluate(features=feature_directory, postprocessor="odin")
    with pytest.raises(UserError, match="react reads the head"):
        evaluate(
            features=create_feature_sets("features", "logits", "labels"), postprocessor="react"
        )


def test_extract_writes_plain_npy_files(feature_directory, data_root):
    test = {path.stem: np.load(path) for path in (feature_directory / "test").iterdir()}
    weight, bias = (np.load(feature_directory / f"head/{key}.npy") for key in ("weight", "bias"))
    assert test["replica_features"].shape == (40, 3, weight.shape[1])
    for prefix in ("", "replica_"):
        logits = test[f"{prefix}features"] @ weight.T + bias
        np.testing.assert_allclose(logits, test[f"{prefix}logits"], atol=1e-4)
    assert Path(test["paths"][3]) == data_root / "images_classic/cifar10/test/3.png"
    assert (np.load(feature_directory / "near/tin/labels.npy") == -1).all()
    assert json.loads((feature_directory / "features.json").read_text())["format_version"] == 1


def test_extract_keeps_existing_files_and_removes_partial_output(
    extract_flags, tmp_path, fails, monkeypatch
):
    (tmp_path / "notes.txt").write_text("notes")
    assert "not empty" in fails(*extract_flags, "-o", tmp_path)
    assert "is a file" in fails(*extract_flags, "-o", tmp_path / "notes.txt")

    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(extraction, "write_json", raise_disk_full)
    assert "No space" in fails(*extract_flags, "-o", tmp_path / "new")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--postprocessor replica_knn --replicas 4", "Give --replicas 3, or extract again"),
        ("--postprocessor replica_knn --seed 1", "--seed 1 conflicts with seed 0"),
        ("--postprocessor replica_knn --augment flip", "--augment flip conflicts"),
        ("--postprocessor cod --set cod.select_layers=true", "rotates images"),
        ("--checkpoint x.ckpt", "Omit --checkpoint"),
        ("--engine openood", "needs images"),
        ("--fsood", "no covariate-shifted sets"),
        ("--ood svhn", "Unknown OOD set"),
    ],
)
def test_eval_rejects_options_that_conflict_with_features(
    flags, expected, feature_directory, fails
):
    assert expected in fails("eval", "--features", feature_directory, *flags.split())


@pytest.mark.slow
def test_arrays_page_examples_run(data_root, checkpoint, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("data").symlink_to(data_root)
    shutil.copy(checkpoint, "model.ckpt")
    namespace = {}
    for language, code in read_code_blocks("docs/arrays.md"):
        if language == "python":
            exec(code, namespace)
        for line in code.splitlines() if language == "sh" else ():
            run_command(*shlex.split(line)[1:])
    assert "Gain(gain=" in capsys.readouterr().out


def test_scores_csv_lists_images_and_predictions(extract_flags, run, tmp_path, fails):
    flags = [
        "eval",
        *extract_flags[1:],
        "--postprocessor",
        "msp",
        "replica_ebo",
        "--replicas",
        1,
        2,
    ]
    for _ in range(2):  # it replaces its own file
        run_command(*flags, "--scores", tmp_path / "scores.csv")
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    [[msp]] = run(ood=["tin", "cifar100"]).runs
    assert list(rows[0])[-4:] == ["msp", "ebo", "replica_ebo_n1", "replica_ebo_n2"]
    np.testing.assert_allclose([float(row["msp"]) for row in rows], concatenate_scores(msp))
    assert [int(row["prediction"]) for row in rows[:40]] == msp.sets["test"].pred.tolist()
    assert rows[-1]["path"].endswith("tin/test/10.png")
    assert (rows[-1]["set"], rows[-1]["label"]) == ("near/tin", "-1")
    (tmp_path / "notes.csv").write_text("path,notes\n")
    assert "did not write it" in fails(*flags, "--scores", tmp_path / "notes.csv")
