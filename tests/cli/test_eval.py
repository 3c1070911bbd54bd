"""The `eval` command and `evaluate`: outputs, settings and invalid flags."""

import csv
import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import run_python

from openood_replicas import UserError
from openood_replicas.cli import main
from openood_replicas.networks.base import build_network

SCRIPT = Path(__file__).parents[2] / "scripts/eval_ood.py"


@pytest.mark.slow
def test_eval_script_defaults_to_demo(tmp_path):
    process = run_python(
        SCRIPT, "--postprocessor", "replica_knn", "--json", "rows.json", cwd=tmp_path
    )
    assert "built-in demo" in process.stdout and "--id-data cifar10" in process.stdout
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    means = [row for row in rows if row["dataset"] in ("nearood", "farood")]
    assert [(row["postprocessor"], row["replicas"]) for row in means[::2]] == [
        ("knn", 0),
        ("replica_knn", 8),
    ]
    assert len(means) == 4 and all(row["AUROC"] > 70 for row in means)


def test_help_and_list_do_not_import_torch():
    code = "from openood_replicas.cli import main; main(['list']); import sys; "
    code += "print('torch' in sys.modules)"
    output = run_python("-c", code).stdout
    assert "crop_flip_pixel" in output and output.endswith("False\n")


def test_eval_saves_openood_tables_and_scores(checkpoint, data_root, tmp_path):
    for seed in ("s0", "s1"):
        shutil.copytree(checkpoint.parent, tmp_path / seed)
    weights = torch.load(checkpoint)
    weights["fc.bias"] += 1  # another checkpoint with the same probabilities
    torch.save(weights, tmp_path / "s1/best.ckpt")
    flags = (
        "--postprocessor replica_msp --replicas 2 8 --save-csv --save-score --fsood --ood tin svhn"
    )
    assert not main(
        ["eval", "--root", str(tmp_path), "--data-root", str(data_root), *flags.split()]
    )
    assert {p.name for p in tmp_path.glob("fsood/*.csv")} == {
        "msp.csv",
        "replica_msp.csv",
        "replica_msp_n2.csv",
    }
    header, *rows = csv.reader((tmp_path / "fsood/replica_msp.csv").read_text("utf-8").splitlines())
    assert header == ["", "FPR@95", "AUROC", "AUPR_IN", "AUPR_OUT", "ACC"]
    assert [row[0] for row in rows] == ["tin", "nearood", "svhn", "farood"]
    assert rows[0][2].endswith(" ± 0.00")
    scores = pickle.loads((tmp_path / "s1/scores/replica_msp_n2.pkl").read_bytes())
    assert len(scores["csid"]["cifar10c"][1]) == 10 and set(scores["ood"]["far"]["svhn"][2]) == {-1}
    assert (tmp_path / "s1/scores/replica_msp_n2.settings.json").exists()


def test_save_csv_backs_up_table_with_other_settings(checkpoint, data_root, tmp_path):
    shutil.copytree(checkpoint.parent, tmp_path / "s0")
    path_flags = ["--root", str(tmp_path), "--data-root", str(data_root)]
    for ood in ("tin", "tin", "svhn"):
        assert not main(["eval", *path_flags, "--save-csv", "--ood", ood])
    tables = {path.name: path.read_text("utf-8") for path in tmp_path.glob("ood/*.csv")}
    assert len(tables) == 2 and "svhn" in tables["msp.csv"] and "tin" in tables["msp.old1.csv"]


def test_evaluate_isolates_postprocessor_yaml(run, tmp_path):
    (tmp_path / "postprocessors").mkdir()
    text = "postprocessor: {postprocessor_args: {K: 3}, replica_args: {reduce: mean}}"
    (tmp_path / "postprocessors/replica_knn.yml").write_text(text)
    names = ["replica_knn", "knn", "replica_mds"]
    report = run(postprocessor=names, config_root=tmp_path, replicas=1, ood=["tin"])
    actual = {result.postprocessor: result.settings for result in report.runs[0]}
    assert [actual[name]["hyperparameters"]["K"] for name in ("knn", "replica_knn")] == [50, 3]
    assert [actual[name]["reduce"] for name in ("replica_knn", "replica_mds")] == ["mean", "median"]


def test_evaluate_accepts_zero_mean(run):
    assert run(mean=0, ood=["tin"]).provenance["runs"][0]["preprocessing"]["mean"] == (0, 0, 0)


@pytest.mark.parametrize("final_layer", [torch.nn.Softmax(1), torch.nn.LogSoftmax(1)])
def test_evaluate_rejects_softmax_output(run, net, final_layer):
    with pytest.raises(UserError, match="softmax"):
        run(network=torch.nn.Sequential(net, final_layer), checkpoint=None)


def test_evaluate_warns_on_chance_accuracy(run):
    assert "normalization" in repr(run(mean=[1], std=[0.01], ood=["tin"]))
    assert "WARNING" not in repr(run(ood=["tin"]))


def test_evaluate_prefers_argument_to_replica_yaml(run, tmp_path):
    (tmp_path / "postprocessors").mkdir()
    text = "postprocessor: {replica_args: {replicas: 3, seed: 5, reduce: mean}}"
    (tmp_path / "postprocessors/replica.yml").write_text(text)
    result = run(postprocessor="replica_msp", config_root=tmp_path, seed=6, ood=["tin"]).runs[0][1]
    assert (result.replicas, result.settings["seed"], result.settings["reduce"]) == (3, 6, "mean")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--postprocessor replica_knn --replicas 0", "--replicas must be at least 1, not 0"),
        ("--postprocessor replica_knn_n99999", "at most 1024, not 99999"),
        ("--postprocessor replica_knnn", "Did you mean 'knn'"),
        ("--ood svnh", "Did you mean 'svhn'"),
        ("--id-data cifar1", "Did you mean 'cifar10'"),
        ("--id-data demo", "10 classes, and demo has 6"),
        ("--arch densenet3", "does not fit densenet3"),
        ("--mean 125 123 114", "pixels from 0 to 1"),
        ("--device tpu", "Unknown device"),
        ("--data-root nowhere", "Missing sets"),
        ("--batch-size 0", "--batch-size must be at least 1"),
        ("--json .", "is a directory"),
        ("--layers layer9", "Unknown layer"),
    ],
)
def test_eval_rejects_invalid_flag(fails, checkpoint, data_root, flags, message):
    assert message in fails(
        "eval", "--checkpoint", checkpoint, "--data-root", data_root, *flags.split()
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_eval_rejects_cuda_without_gpu(fails):
    assert "no cuda device" in fails("eval", "--device", "cuda")


def test_eval_rejects_openood_method_without_openood(fails, monkeypatch):
    monkeypatch.setattr("openood_replicas.plugin.evaluator.find_openood_root", lambda: None)
    assert "needs OpenOOD" in fails("eval", "--postprocessor", "replica_odin")


def create_network():
    layers = [torch.nn.Conv2d(3, 4, 3), torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(16, 10))


@pytest.mark.parametrize("arch", [f"{__name__}:create_network", "timm:test_resnet"])
def test_evaluate_external_architecture_matches_module(run, arch, tmp_path):
    import timm

    net = (
        create_network()
        if "create_network" in arch
        else timm.create_model("test_resnet", num_classes=10)
    )
    torch.save(net.state_dict(), tmp_path / "net.pt")
    report = run(arch=arch, checkpoint=tmp_path / "net.pt", postprocessor="mls", ood=["tin"])
    preprocessing = report.provenance["runs"][0]["preprocessing"]
    assert preprocessing["image_size"] == (32 if "create_network" in arch else 160)
    options = {"postprocessor": "mls", "ood": ["tin"], "size": 32, "mean": 0.5, "std": 0.25}
    actual = run(arch=arch, checkpoint=tmp_path / "net.pt", **options)
    assert actual.rows == run(network=net, checkpoint=None, **options).rows


def test_cod_warns_on_linear_head(run, caplog):
    cosine = build_network("resnet18_32x32_cosine", 10, 4)
    run(network=cosine, checkpoint=None, postprocessor="cod", ood=["tin"])
    assert "cosine" not in caplog.text
    run(postprocessor="cod", ood=["tin"])
    assert "designed for a cosine head" in caplog.text


def test_cache_clears_features_and_doctor_reports_status(capsys, tmp_path, run):
    run(ood=["tin"], cache_dir=tmp_path)
    assert not main(["cache", "--clear", "--cache-dir", str(tmp_path)]) and not main(["doctor"])
    assert "OpenOOD: " in capsys.readouterr().out and not list(tmp_path.glob("features/*"))


def test_eval_rejects_identical_seeds(fails, checkpoint, data_root, tmp_path):
    for seed in ("s0", "s1"):
        shutil.copytree(checkpoint.parent, tmp_path / seed)
    assert "are identical" in fails("eval", "--root", tmp_path, "--data-root", data_root)


def test_save_csv_backs_up_table_of_edited_method(checkpoint, data_root, tmp_path, monkeypatch):
    shutil.copytree(checkpoint.parent, tmp_path / "s0")
    monkeypatch.syspath_prepend(tmp_path)
    flags = ["--root", str(tmp_path), "--data-root", str(data_root), "--ood", "tin", "--save-csv"]
    expected = []
    for expression in ("logits.logsumexp(1)", "-logits.std(1)"):
        (tmp_path / "edited.py").write_text(f"def compute_score(logits):\n    return {expression}")
        assert not main(["eval", *flags, "--postprocessor", "edited:compute_score"])
        del sys.modules["edited"]
        [path] = tmp_path.glob("ood/*score.csv")
        expected.append(path.read_bytes())
    actual = [path.with_suffix(".old1.csv").read_bytes(), path.read_bytes()]
    assert actual == expected and expected[0] != expected[1]


def test_details_hold_replicas_of_selected_recipe(run, tmp_path):
    (path := tmp_path / "destructive.yml").write_text("steps:\n  - crop: {padding: 28}\n")
    options = {"postprocessor": ["replica_ebo", "msp"], "replicas": 1, "ood": ["tin"]}
    actual = run(augment=[str(path), "identity"], sweep=True, details=True, **options)
    expected = run(augment="identity", details=True, **options)
    assert actual.runs[0][1].settings["recipe"]["name"] == "identity"
    np.testing.assert_equal(actual.details, expected.details)
