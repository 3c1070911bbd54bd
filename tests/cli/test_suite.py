"""The `suite` command and its cases."""

import csv
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from support import create_config

from openood_replicas.cli import main
from openood_replicas.config.yaml_files import list_builtin_configs, read_yaml
from openood_replicas.reporting.suite import compute_margin_rows, describe_losses
from openood_replicas.results import Result, SetScores


def create_result(base, replicas, near, far):
    noise, labels = np.random.default_rng(0).normal(size=(3, 400)), np.zeros(400, int)
    sets = {"test": noise[0], "near/a": noise[1] - near, "far/b": noise[2] - far}
    return Result(base, replicas, {name: SetScores(labels, x, labels) for name, x in sets.items()})


def test_margin_rows_select_best_baseline_for_each_group():
    results = [
        create_result("a", 0, 1, 3),
        create_result("a", 8, 3, 2),
        create_result("b", 0, 2, 1),
    ]
    rows = {
        (row["postprocessor"], row["group"]): row for row in compute_margin_rows("toy", results)
    }
    near, far = rows["replica_a", "near"], rows["replica_a", "far"]
    assert (near["best_clean"], far["best_clean"]) == ("b", "a")
    assert near["margin"] == pytest.approx(near["AUROC"] - rows["b", "near"]["AUROC"])
    assert 0 < near["margin_interval"][0] < near["margin"] < near["gain"]
    [loss] = describe_losses(list(rows.values()))
    assert "replica_a loses" in loss and "far" in loss


def test_suite_prints_margins_of_custom_case(checkpoint, data_root, tmp_path, capsys):
    case = f"checkpoint: {checkpoint}\nood: [tin, svhn]\nreplicas: 1\n"
    case += "rivals: []\nlimit: {test: 20}"
    (tmp_path / "mine.yml").write_text(case)
    flags = [tmp_path / "mine.yml", "--data-root", data_root, "--csv", tmp_path / "rows.csv"]
    assert not main(["suite", *map(str, flags), "--precision", "fp32"])
    rows = csv.DictReader((tmp_path / "rows.csv").read_text().splitlines())
    near, far = (float(c["margin"]) for c in rows if c["postprocessor"] == "replica_fusion")
    [line] = [x for x in capsys.readouterr().out.splitlines() if "replica_fusion  " in x]
    assert [float(x) for x in line.split()[-3::2]] == pytest.approx([near, far], abs=0.06)


@pytest.mark.parametrize("name", list_builtin_configs("suite"))
def test_builtin_case_has_valid_options(name):
    case = read_yaml(list_builtin_configs("suite")[name])
    assert create_config(
        **{k: v for k, v in case.items() if k not in ("limit", "rivals")}
    ).has_network


def test_suite_extends_cases_and_keeps_user_csv(
    fails, checkpoint, data_root, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for directory, ood_set in (("a", "tin"), ("b", "svhn")):
        Path(directory).mkdir()
        case = f"checkpoint: {checkpoint}\nood: [{ood_set}]\npostprocessor: [mls, msp]"
        Path(directory, "task.yml").write_text(case)
    user_content = "case,group,diagnosis\n001,control,healthy\n"
    Path("groups.csv").write_text(user_content)
    assert "groups.csv" in fails("suite", "a/task.yml", "--csv", "groups.csv")
    assert Path("groups.csv").read_text() == user_content
    flags = "a/task.yml b/task.yml --postprocessor ebo --precision fp32 --csv rows.csv"
    assert not main(["suite", *flags.split(), "--data-root", str(data_root)])
    rows = csv.DictReader(Path("rows.csv").read_text().splitlines())
    actual = {(Path(row["case"]).as_posix(), row["postprocessor"]) for row in rows}
    assert actual == set(product(["a/task", "b/task"], ["mls", "msp", "ebo"]))
