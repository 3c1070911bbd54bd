"""The LaTeX table for a paper."""

import re

from openood_replicas.reporting.method_results import find_method, mark_ambiguous_names
from openood_replicas.reporting.paper_table import format_paper_table
from openood_replicas.reporting.tables import format_metric

CUSTOM = "my_module:A_rather_long_Class"
BASELINES = [("msp", 0, 0.5), ("knn", 0, 1), ("knn", 8, 1.1)]


def parse_body(table):
    lines = table.partition("\\midrule\n")[2].partition("\n\\bottomrule")[0].splitlines()
    rows = [line.removesuffix(r" \\").split(" & ") for line in lines]
    return {name: cells for name, *cells in rows}


def test_paper_table_merges_files_of_one_network_and_marks_best_two(save_report):
    reports = save_report("a", *BASELINES, seeds=2), save_report("b", (CUSTOM, 0, 2), seeds=2)
    rows = parse_body(table := format_paper_table(reports))
    assert list(rows) == ["MSP", "KNN", "KNN + 8 replicas", "A-rather-long-Class"]
    headers = re.findall(r"\\multicolumn\{2\}\{c\}\{(.*?)\} ", table)
    assert headers == ["Near-OOD", "TIN", "SVHN", r"a\_\&\%$\$$", "Average"]
    msp, _, second, best = rows.values()
    assert all("textbf" in cell for cell in best[:-1]) and "underline" in second[1]
    far = reports[0].rows[4]
    expected = [rf"{far[k]:.2f}$_{{\pm{far[k + '_std']:.2f}}}$" for k in ("FPR@95", "AUROC")]
    assert msp[6:8] == expected and "dagger" not in table
    actual = parse_body(format_paper_table(reports, "id"))["MSP"][6]
    assert actual.startswith(f"{far['FPR@95_ID_positive']:.2f}")


def test_paper_table_ranks_each_network_separately(save_report):
    resnet = save_report("a", *BASELINES)
    swin = save_report("b", ("ebo", 0, 0), ("msp", 0, 0.2), arch="swin-t")
    rows = parse_body(table := format_paper_table([resnet, swin]))
    assert "own, ResNet-50" in table and "own, Swin-T" in table
    assert rows["EBO"][:5] == rows["KNN"][5:] == ["--"] * 5
    assert "textbf" in rows["MSP"][6] and "textbf" not in rows["MSP"][1]


def test_paper_table_deduplicates_shared_baseline(save_report):
    first, second = save_report("a", *BASELINES[:2]), save_report("b", BASELINES[0], ("knn", 0, 2))
    assert list(parse_body(format_paper_table([first, second]))) == ["MSP", "KNN (a)", "KNN (b)"]
    assert find_method(mark_ambiguous_names(first.methods + second.methods), "msp").name == "msp@a"


def test_paper_table_marks_rows_that_differ_in_more_than_replicas(save_report):
    resnet = save_report("a", ("mds", 0, 0.5), ("mds", 8, 1.1, 1))
    swin = save_report("b", ("mds", 0, 0.5), ("mds", 8, 1), arch="swin-t")
    for reports in ([resnet], [resnet, swin]):
        table = format_paper_table(reports)
        assert list(parse_body(table)) == ["MDS", r"MDS + 8 replicas$^\dagger$"]
        assert "differs from MDS in more than replicas: covariance shrinkage = 0.1" in table
        assert format_metric(resnet.rows[-1], "AUROC_gain").removesuffix("]").split("[")[1] in table
    assert "On own, ResNet-50, MDS" in table and "On own, Swin-T" not in table
