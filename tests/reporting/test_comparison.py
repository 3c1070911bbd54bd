"""Paired comparisons between methods."""

import re
from pathlib import Path

import pytest

from openood_replicas import UserError
from openood_replicas.cli import main
from openood_replicas.reporting.comparison import compare_methods, compute_method_difference
from openood_replicas.reporting.method_results import mark_ambiguous_names

CUSTOM = "my_module:A_rather_long_Class"
BASELINES = [("msp", 0, 0.5), ("knn", 0, 1), ("knn", 8, 1.1)]


def test_difference_across_files_equals_gain_in_one_run(create_report, save_report):
    _, baseline = save_report("a", ("msp", 0, 0), ("knn", 0, 1), seeds=2).methods
    [method] = save_report("b", (CUSTOM, 0, 1.1), seeds=2).methods
    for row in create_report(("knn", 0, 1), ("knn", 8, 1.1), seeds=2).rows[5:]:
        actual = compute_method_difference(method, baseline, row["dataset"])
        assert actual.gain == pytest.approx(row["AUROC_gain"])
        assert [actual.low, actual.high] == pytest.approx(row["AUROC_gain_interval"], abs=1e-4)
        assert 0 < actual.low < actual.high < 5


@pytest.mark.parametrize("name", [CUSTOM, f"replica_{CUSTOM}"])
def test_best_baseline_excludes_variants_of_custom_method(name, save_report, capsys):
    save_report("a", *BASELINES, (CUSTOM, 0, 2), (CUSTOM, 2, 3))
    assert not main(["report", "a.json", "--compare", name]) and not Path("report").exists()
    assert re.findall(rf"{CUSTOM}\S* +(\S+)", capsys.readouterr().out) == ["replica_knn"] * 2


def test_compare_rejects_unpaired_methods(save_report, fails):
    first, same = save_report("a", *BASELINES), save_report("same", ("knn", 0, 2))
    save_report("other", ("ebo", 0, 2), image_hash="b")
    for flags, expected in {
        "other.json --compare ebo knn": "different images in test",
        "other.json --compare knn": "different images in test",
        "other.json --plot ebo knn": "different images in test",
        "same.json --compare knn msp": "knn@a or knn@same",
        "--compare knnn": "Did you mean 'knn'",
        "--compare knn knn": "twice",
    }.items():
        assert expected in fails("report", "a.json", *flags.split())
    methods = mark_ambiguous_names(first.methods + same.methods)
    assert compare_methods(methods, ["knn@same.json", "knn@a"]).table[0]["Against"] == "knn@a"
    same.resamples = same.resamples._replace(draws="another generator")
    with pytest.raises(UserError, match="different resamples"):
        compare_methods(first.methods + same.methods, ["knn@same", "msp"])


def test_eval_compare_checks_names_before_reading_data(checkpoint, data_root, capsys, fails):
    command = ["eval", "--postprocessor", "msp", "mls", "--ood", "tin", "--precision", "fp32"]
    command += ["--checkpoint", str(checkpoint), "--compare", "mls"]
    assert "Unknown method: 'ebo'" in fails(*command, "ebo", "--data-root", "nowhere")
    assert not main([*command, "msp", "--per-set", "--data-root", str(data_root)])
    actual = capsys.readouterr().out
    assert re.search(r"\ntin +\S+ \[.*\] +mls +msp\n", actual) and actual.count("AUPR_IN") == 2
