"""The text of a report, and its JSON format."""

import json
import logging
import re
from pathlib import Path

import numpy as np
import pytest

from openood_replicas.errors import capture_warnings
from openood_replicas.reporting.methods_section import MethodsSection
from openood_replicas.reporting.paper_table import format_paper_table
from openood_replicas.reporting.report import Report
from openood_replicas.reporting.tables import format_metric

CUSTOM = "my_module:A_rather_long_Class"
BASELINES = [("msp", 0, 0.5), ("knn", 0, 1), ("knn", 8, 1.1)]
MISMATCHED = [("mds", 0, 0.5), ("mds", 8, 1.1, 1)]


def test_text_summarizes_several_detectors_in_100_columns(create_report):
    report = create_report(*BASELINES, (CUSTOM, 0, 2), (CUSTOM, 32, 0), seeds=2)
    text = repr(report)
    assert max(map(len, text.splitlines())) <= 100 and "AUPR_IN" not in text
    [best] = [line for line in text.splitlines() if re.search(r"\d\*", line)]
    near, far = (row for row in report.rows[15:20] if row["dataset"] in ("nearood", "farood"))
    expected = [f"{row[key]:.2f}*" for row in (near, far) for key in ("AUROC", "FPR@95")]
    assert best.split()[-5:] == [*expected, "100.00"] and f"±{near['AUROC_std']:.2f}" in text
    assert re.search(rf"nearood +\+.*\] +{CUSTOM} +replica_knn\n", text)
    assert "favors the baseline" in " ".join(text.split())
    assert report.text(per_set=True).count("AUPR_IN") == 5
    assert repr(create_report(*BASELINES[1:])).count("AUPR_IN") == 2
    assert "†" not in text and "more than replicas" not in text


@pytest.mark.parametrize("other_methods", [[], BASELINES[:1]], ids=["tables", "summary"])
def test_text_shows_matched_gain_and_names_difference(create_report, other_methods):
    report = create_report(*other_methods, *MISMATCHED)
    text, expected = report.text(), "in more than replicas: covariance shrinkage = 0.1 instead of"
    assert "replica_mds†" in text and expected in " ".join(text.split())
    assert format_metric(report.rows[-1], "AUROC_gain") in text
    comparison = report.text(compare=["replica_mds", "mds"]).partition("AUROC difference")[2]
    assert expected in " ".join(comparison.split())


def test_text_omits_accuracy_and_network_for_external_features(create_report):
    report = create_report(*BASELINES, arch="stored features", preprocessing=None)
    for result in report.runs[0]:
        result.sets["test"] = result.sets["test"]._replace(pred=np.full(100, -1))
    texts = report.text(True), format_paper_table([report]), MethodsSection(report).to_text()
    assert not re.search("ACC|chance|fp32 on a|network is", " ".join(texts))


def test_save_json_round_trips(create_report, tmp_path):
    expected = create_report(*MISMATCHED)
    expected.save_json(tmp_path / "run.json")
    actual = Report.load(tmp_path / "run.json")
    assert json.loads((tmp_path / "run.json").read_bytes())["format_version"] == 3
    assert actual.rows == expected.rows and actual.text() == expected.text()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("settings", "has_matched", "expected"),
    [
        ({}, False, {"AUROC_gain": 5}),
        ({"hyperparameters": {"K": 1}}, False, {"AUROC_over_plain": 5}),
        (
            {"hyperparameters": {"K": 1}},
            True,
            {"AUROC_gain": 2, "AUROC_gain_matched": 2, "AUROC_over_plain": 5},
        ),
        ({"bank": "augmented"}, False, {"AUROC_over_plain": 5}),
        ({"bank": "augmented", "hyperparameters": {"K": 1}}, True, {"AUROC_over_plain": 5}),
    ],
)
def test_load_relabels_old_gains(save_report, version, settings, has_matched, expected):
    save_report("old", *BASELINES[1:])
    content = json.loads(Path("old.json").read_bytes()) | {"format_version": version}
    content["provenance"]["runs"][0]["results"][1] |= settings
    for row in content["rows"][5:]:
        row |= {"AUROC_gain": 5, "AUROC_gain_interval": [4, 6]}
        if has_matched:
            row |= {"AUROC_gain_matched": 2, "AUROC_gain_matched_interval": [1, 3]}
    Path("old.json").write_text(json.dumps(content))
    report = Report.load(Path("old.json"))
    actual = {key: v for key, v in report.rows[-1].items() if re.search("gain|plain", key)}
    intervals = {f"{key}_interval": [value - 1, value + 1] for key, value in expected.items()}
    assert actual == expected | intervals
    assert ("run eval again" in " ".join(report.text().split())) == ("AUROC_gain" not in expected)


def test_load_rejects_other_files(save_report, fails):
    save_report("run", *BASELINES[:1])
    Path("run.details.safetensors").write_text("from another run")
    assert "not from the same run" in fails("report", "run.json")
    Path("run.json").write_text('{"format_version": 4}')
    assert "newer release" in fails("report", "run.json")
    Path("run.json").write_text("[]")
    assert "not a file that `eval --json` wrote" in fails("report", "run.json")


def test_save_json_records_precision_fallback(run, tmp_path, monkeypatch):
    monkeypatch.setattr("openood_replicas.engine.precision.get_fastest_precision", lambda _: "bf16")
    monkeypatch.setattr("openood_replicas.engine.precision.AurocDifference.is_too_large", True)
    run(precision="auto", ood=["tin"]).save_json(tmp_path / "run.json")
    [warning] = Report.load(tmp_path / "run.json").provenance["warnings"]
    assert warning.startswith("Falling back to fp32")


def test_capture_warnings_prints_without_logging_configuration(monkeypatch, capsys):
    monkeypatch.setattr(logging.getLogger("openood_replicas"), "propagate", False)
    with capture_warnings() as logged:
        logging.getLogger("openood_replicas.api.job").warning("careful")
    assert logged == ["careful"] and capsys.readouterr().err == "careful\n"
