"""The report directory and an experiment's summary."""

import json
import shutil
from pathlib import Path

import pytest

from openood_replicas.cli import main
from openood_replicas.reporting import page
from openood_replicas.reporting.report import Report
from openood_replicas.reporting.tables import format_metric

SET_NAME = "<b>$x_1|&%"
BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)
VERSION_1_RESULTS = Path(__file__).parents[1] / "released/results.json"


def list_files(directory):
    return {p.relative_to(directory).as_posix() for p in directory.rglob("[!.]*") if p.is_file()}


def test_report_has_every_figure_and_escapes_names(checkpoint, data_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images, lists = data_root / "images_classic", data_root / "benchmark_imglist/cifar10"
    benchmark = {
        split: {"list": str(lists / f"{split}_cifar10.txt"), "images": str(images)}
        for split in ("train", "val", "test")
    }
    benchmark |= {"ood_val": str(images / "tin/val"), "far": {SET_NAME: str(images / "svhn")}}
    Path("custom.yml").write_text(json.dumps(benchmark))
    flags = "--postprocessor replica_cod --replicas 1 2 --augment crop@crop.padding=1,3 --details"
    flags += " --id-data custom.yml --json r.json"
    assert not main(["eval", *flags.split(), "--checkpoint", str(checkpoint)])
    assert not main(["report", "r.json", "-o", "."])
    expected = {"roc", "histograms", "replicas", "compute", "strength", "contact_sheet"}
    expected |= {"scores_replica_cod_n2", "errors_replica_cod_n2", "feature_norm", "blocks"}
    for extension in ("png", "pdf"):
        assert {path.stem for path in tmp_path.glob(f"r/*.{extension}")} == expected
    html = Path("index.html").read_text("utf-8")
    assert "&lt;b&gt;$x_1|&amp;%" in html and "<b>" not in html
    assert "http" not in html.split("base64")[0]
    assert html.count("data:image/png") == len(expected) and "Not comparable" in html
    assert r"$\$$x\_1\textbar{}\&\%" in Path("r/results.tex").read_text("utf-8")
    assert r"\<b\>\$x\_1\|\&%" in Path("r/results.md").read_text("utf-8")
    details = Report.load(Path("r.json")).details
    assert details["mixup_norms"].shape == (11, 8) and details["flops"][0] > 1e7


def test_report_of_version_1_names_missing_data(no_figures, tmp_path, fails):
    assert not main(["report", str(VERSION_1_RESULTS), "-o", str(tmp_path)])
    assert "no bootstrap resamples" in (tmp_path / "index.html").read_text("utf-8")
    assert "COD + 2 replicas" in (tmp_path / "table.tex").read_text("utf-8")
    message = fails("report", VERSION_1_RESULTS, "--compare", "replica_cod")
    assert "run `eval --json` again" in message
    assert "--details" in fails("report", VERSION_1_RESULTS, "--plot", "cod", "-o", tmp_path)


def test_tables_note_rows_that_differ_in_more_than_replicas(save_report, no_figures, tmp_path):
    report = save_report("a", ("mds", 0, 0.5), ("mds", 8, 1.1, 1))
    page.write_report([report], tmp_path)
    page.write_summary([({"data": "toy"}, report)], tmp_path)
    for name in ("index.html", "a/results.md", "a/results.tex", "summary.md", "AUROC.tex"):
        assert "in more than replicas" in Path(name).read_text("utf-8")
    html = Path("index.html").read_text("utf-8")
    assert "<td>covariance shrinkage = 0.1 " in html and "<td>MDS + 8 replicas†</td>" in html
    summary = html.partition('class="summary"')[2].partition("</table>")[0]
    assert format_metric(report.rows[-1], "AUROC_gain") in summary
    assert format_metric(report.rows[-1], "AUROC_over_plain") not in summary


def test_page_has_latex_paragraph_and_one_name_for_each_method(save_report, no_figures, tmp_path):
    report = save_report("a", ("msp", 0, 0.5), ("knn", 0, 1), ("knn", 8, 1.1))
    html = page.write_report([report], tmp_path).read_text("utf-8")
    paragraph = html.partition('class="paragraph">')[2].partition("</pre>")[0]
    assert r"95\%" in paragraph and r"a\_" in paragraph
    assert html.partition("Provenance")[0].count("replica_knn") == 1


@pytest.mark.parametrize(
    ("shift", "expected"),
    [(2, "which is beyond"), (1.001, "which is within"), (1, "MSP ties with KNN")],
)
def test_page_says_whether_lead_exceeds_noise(save_report, no_figures, tmp_path, shift, expected):
    report = save_report("a", ("msp", 0, 1), ("ebo", 0, 0), ("knn", 0, shift), seeds=2)
    html = page.write_report([report], tmp_path).read_text("utf-8")
    assert expected in html
    assert "AUROC of each checkpoint" in html
    if shift == 2:
        assert "KNN leads the runner-up, MSP, by +" in html and "on 2 of 2 checkpoints" in html


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_long_table_keeps_header_on_phone(save_report, no_figures, tmp_path):
    report = save_report("a", *(("knn", count, 1) for count in range(6)))
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER)
        tab = browser.new_page(viewport={"width": 375, "height": 500})
        tab.goto(page.write_report([report], tmp_path).as_uri())
        tab.get_by_text("Every OOD set and metric").click()
        container = tab.locator(".scrollable:has(.full)")
        assert container.evaluate("x => { x.scrollTop = 200; return x.scrollTop }") == 200
        actual = container.locator("thead").bounding_box()["y"]
        assert actual == pytest.approx(container.bounding_box()["y"], abs=1)
        assert tab.evaluate("document.documentElement.scrollWidth") == 375


@pytest.mark.parametrize("name", ["index.html", "a/results.md"])
def test_report_rejects_user_file(save_report, no_figures, fails, tmp_path, name):
    save_report("a", ("msp", 0, 1))
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("user")
    expected = list_files(tmp_path)
    assert "did not write it" in fails("report", "a.json", "-o", ".")
    assert Path(name).read_text() == "user" and list_files(tmp_path) == expected


def test_report_removes_only_unmodified_earlier_files(save_report, no_figures):
    reports = [save_report(name, ("msp", 0, 1)) for name in ("a", "b&c")]
    page.write_report(reports, Path("report"))
    Path("report/a/user.png").write_text("user")
    Path("report/b&c/results.tex").write_text("edited")
    page.write_report(reports[:1], Path("report"))
    expected = {"index.html", "table.tex", "references.bib", "b&c/results.tex", "a/user.png"}
    expected |= {"a/results.md", "a/results.tex", "a/table.tex", "a/method.tex"}
    assert list_files(Path("report")) == expected
