"""The output files of `eval`."""

import io
import json
import logging
import os
import pickle
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from openood_replicas import UserError
from openood_replicas.api import evaluation
from openood_replicas.cli import main
from openood_replicas.reporting.eval_outputs import (
    EvalOutputs,
    check_eval_outputs,
    save_eval_outputs,
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(checkpoint, data_root):
    """The arguments of `eval` for a benchmark of image directories in the working directory."""
    shutil.copy(checkpoint, "net.ckpt")
    for index, directory in enumerate(["id/a", "id/b", "ood", "ood"]):
        os.makedirs(directory, exist_ok=True)
        shutil.copy(data_root / f"images_classic/cifar10/train/{index}.png", directory)
    benchmark = {"test": "id", "classes": [*"abcdefghij"], "image_size": 32, "far": {"ood": "ood"}}
    Path("custom.yml").write_text(json.dumps(benchmark | {"mean": 0.5, "std": 0.25}))
    return ["eval", "--checkpoint", "net.ckpt", "--id-data", "custom.yml", "--precision", "fp32"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"details": True}, "add --json"),
        ({"json": Path("a"), "scores": Path("a")}, "same file"),
        ({"features": "features", "save_csv": True}, "--features has none"),
        ({"json": Path("user.json"), "details": True}, "did not write it"),
        ({"scores": Path("user.details.safetensors")}, "did not write it"),
        ({"root": "user.details.safetensors", "save_score": True}, "Cannot write to"),
    ],
)
def test_check_eval_outputs_rejects_invalid_flags(options, expected):
    Path("user.details.safetensors").write_text("path,set,label,prediction,other_model\n")
    with pytest.raises(UserError, match=expected):
        check_eval_outputs(EvalOutputs(**options))


def test_save_eval_outputs_writes_requested_files(create_report, tmp_path):
    report = create_report(("knn", 0, 1), ("knn", 2, 1.1), checkpoint="root/s0/best.ckpt")
    report.runs[0][0].paths = {name: ["a.png"] * 100 for name in report.runs[0][0].sets}
    outputs = EvalOutputs(
        json=Path("r.json"), scores=Path("s.csv"), save_csv=True, save_score=True, root="root"
    )
    for source in ("default", "flag"):  # The source of a value is not a change of settings.
        report.provenance["runs"][0]["sources"] = {"seed": source}
        check_eval_outputs(outputs)
        save_eval_outputs(report, outputs)
    actual = {path.as_posix() for path in Path("root").rglob("[!.]*.*")}
    expected = {
        f"root/{directory}/{stem}.{suffix}"
        for directory, data_suffix in (("ood", "csv"), ("s0/scores", "pkl"))
        for stem in ("knn", "replica_knn_n2")
        for suffix in (data_suffix, "settings.json")
    }
    assert actual == expected and Path("r.json").exists()
    lines = Path("s.csv").read_text().splitlines()
    assert lines[0] == "path,set,label,prediction,knn,replica_knn" and len(lines) == 401
    scores = pickle.loads(Path("root/s0/scores/replica_knn_n2.pkl").read_bytes())
    expected_scores = report.runs[0][1].sets["far/svhn"].conf.astype(np.float32)
    np.testing.assert_array_equal(scores["ood"]["far"]["svhn"][1], expected_scores, strict=True)


def test_save_csv_backs_up_on_changed_images_but_not_on_warnings(command, tmp_path, capsys):
    def count_tables(*flags):
        assert not main([*command, "--save-csv", *flags])
        return len(list(tmp_path.glob("*/ood/*.csv")))

    assert count_tables() == 1
    Path("ood/notes.txt").touch()
    assert count_tables("--replicas", "2", "--json", "r.json") == 1
    assert not main(["report", "r.json"])
    html = Path("report/index.html").read_text("utf-8")
    expected = "Images: test 2; far/ood 2 (skipped 1 non-image file)."
    assert expected in capsys.readouterr().out and expected in html
    assert '"notice">--replicas applies only' in html
    os.rename("id/b", "id/c")
    assert count_tables() == 2
    shutil.copy("ood/2.png", "ood/3.png")
    assert count_tables() == 3


def test_save_csv_backs_up_on_changed_weights_key(command, net, tmp_path):
    torch.save({"model": net.state_dict(), "ema": net.state_dict()}, "net.ckpt")
    assert not main([*command, "--save-csv"])
    assert not main([*command, "--save-csv", "--weights", "ema"])
    paths = sorted(tmp_path.glob("*/ood/*.settings.json"))
    assert [json.loads(path.read_bytes())["runs"][0]["weights"] for path in paths] == [None, "ema"]


@pytest.mark.parametrize(
    ("flags", "name", "content"),
    [
        ("eval --json r.json", "r.json", '{"format_version": 1, "rows": [], "provenance": {}}'),
        ("fit -o r.yml", "r.yml", "false_alarm_rate: 0.05"),
        ("score a b -o r.csv", "r.csv", "image,class,score,p_value,verdict,replicas,error,notes"),
    ],
)
def test_command_rejects_similar_user_file(fails, flags, name, content):
    Path(name).write_text(content)
    assert "did not write it" in fails(*flags.split())
    assert Path(name).read_text() == content and os.listdir() == [name]


def test_sigterm_leaves_no_temporary_files(command, tmp_path, monkeypatch):
    def raise_sigterm(*_):
        assert os.listdir("temporary") and callable(signal.getsignal(signal.SIGTERM))
        signal.raise_signal(signal.SIGTERM)

    os.mkdir("temporary")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setattr(evaluation, "score_test_sets", raise_sigterm)
    with pytest.raises(SystemExit, match="143"):
        main(command)
    assert not os.listdir("temporary") and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject non-UTF-8 file names")
def test_latin_1_file_name_is_kept_in_csv_and_replaced_in_report(command, data_root, monkeypatch):
    name = os.fsdecode(b"caf\xe9")
    monkeypatch.setattr(logging.root, "handlers", [logging.NullHandler()])  # xdist cannot send it.
    shutil.copy("id/a/0.png", f"ood/{name}.png")  # The duplicate's warning contains the name.
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True))
    fit = ["fit", "--checkpoint", "net.ckpt", "--data-root", str(data_root), "--precision", "fp32"]
    assert not main([*fit, "--postprocessor", "msp", "-o", "d"]) and not main(["score", "d", "ood"])
    assert b"ood/caf\xe9.png," in sys.stdout.buffer.getvalue()
    assert not main([*command, "--json", f"{name}.json"]) and not main(["report", f"{name}.json"])
    assert "caf?.png" in Path("report/index.html").read_text("utf-8")
