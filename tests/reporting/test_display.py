"""`report --label` and `--rows`, and the default titles of custom methods."""

from pathlib import Path

import pytest

from openood_replicas.cli import main

METHODS = [("msp", 0, 0.5), ("knn", 0, 1), ("knn", 8, 1.1)]


def read_row_titles():
    body = Path("report/table.tex").read_text("utf-8").partition("\\midrule\n")[2]
    return [line.partition(" & ")[0] for line in body.splitlines() if " & " in line]


def test_rows_select_and_order_across_files(save_report, no_figures):
    save_report("a", *METHODS)
    save_report("b", ("mine:Score", 0, 2))
    save_report("c", ("ebo", 0, 2))
    flags = "--rows replica_knn mine:Score msp --label knn=k_NN mine:Score=Ours(T=1)"
    assert not main(["report", "a.json", "b.json", "c.json", *flags.split()])
    assert read_row_titles() == [r"k\_NN + 8 replicas", "Ours(T=1)", "MSP"]
    assert "Ours(T=1)." in Path("report/b/method.tex").read_text("utf-8")
    assert not Path("report/c").exists()


def test_rows_need_no_plain_method(save_report, no_figures):
    save_report("a", *METHODS, ("ebo", 0, 1), ("ebo", 8, 2))
    assert not main(["report", "a.json", "--rows", "replica_ebo", "replica_knn"])
    assert "against the second best" in Path("report/index.html").read_text("utf-8")


def test_custom_methods_have_short_distinct_titles(create_report):
    names = ["pro_gen_postprocessor:PRO_GENPostprocessor", "mine:KNNPostprocessor", "knn"]
    report = create_report(*((name, 0, 1) for name in names), (names[1], 8, 1))
    expected = ["PRO-GEN", "KNN (mine)", "KNN", "KNN (mine) + 8 replicas"]
    assert [method.title for method in report.methods] == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--rows kn", "Did you mean 'knn'"),
        ("--label knn", "NAME=TEXT"),
        ("--label knn=MSP", "both msp and knn"),
        ("--label knn=A --submission B", "Omit --label"),
    ],
)
def test_report_rejects_invalid_display_options(save_report, fails, flags, expected):
    save_report("a", *METHODS)
    assert expected in fails("report", "a.json", *flags.split())
