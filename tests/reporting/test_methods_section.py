"""The generated methods paragraph."""

import re

from openood_replicas.detectors.fusion import DEFAULT_TERMS
from openood_replicas.reporting.methods_section import MethodsSection
from openood_replicas.reporting.titles import format_bibtex

CUSTOM = "my_module:A_rather_long_Class"


def update_settings(report, index, **settings):
    """Change the settings of method `index`, and return the new paragraph."""
    report.provenance["runs"][0]["results"][index].update(settings)
    return MethodsSection(report).to_text()


def test_paragraph_formats_fusion_terms_and_shrinkage(create_report):
    report = create_report(("fusion", 0, 1), ("mds", 0, 1), ("mds", 8, 1), precision="int8")
    assert "Fusion is z(KNN) + z(EBO) + z(COD)," in update_settings(report, 0, hyperparameters={})
    text = update_settings(report, 0, hyperparameters={"terms": DEFAULT_TERMS})
    assert "Alignment is the cosine" in text and "terms" not in text + repr(report)
    terms = [{"score": "ebo", "weight": 0.5}, {"score": "knn", "knee": 2, "K": 5}]
    text = update_settings(report, 0, hyperparameters={"terms": terms})
    assert "0.5 z(EBO) + min(0, z(KNN with K = 5) + 2)," in text and "quantized to int8" in text
    text = update_settings(report, 2, hyperparameters={"shrinkage": 0.1, "alpha": 1.0})
    assert "For MDS with replicas, covariances are shrunk" in text and "alpha" not in text
    summary = repr(report)
    assert "fusion: 2 custom terms." in summary and "covariance shrinkage = 0.1." in summary


def test_paragraph_defines_baseline_of_gain(create_report):
    text = MethodsSection(create_report(("mds", 0, 1), ("mds", 8, 1, 1))).to_text()
    assert "at the same fit and hyperparameters. For MDS + 8 replicas, that baseline is not" in text


def test_paragraph_describes_selections_and_cites_papers(create_report):
    methods = ("msp", 0, 0.5), ("knn", 0, 1), ("knn", 8, 1.1), (CUSTOM, 0, 2)
    report = create_report(*methods, head="probe", probe={"images": 90}, recipe_is_guess=True)
    sweep = [{"hyperparameters": {"K": k, "ridge": 0.1}} for k in (5, 9)]
    update_settings(report, 1, hyperparameters={"K": 9, "ridge": 0.1}, sweep=sweep)
    update_settings(
        report, 2, hyperparameters={"K": 5, "ridge": 0.1}, sweep=sweep, bank="augmented"
    )
    paragraph = MethodsSection(report)
    for expected in (
        "ResNet-50 (linear probe)",
        "For KNN with replicas we use one augmented copy of each image instead, because replicas",
        "crop (crop with padding = 4) with stratified sampling and seed 0",
        "the recipe is a guess",
        "chose K = 9 for KNN without replicas; K = 5 for KNN with replicas.",
        "we set ridge = 0.1 for KNN.",
        "fp32 on a CPU. We used openood-replicas 0.2.0 and PyTorch 2.6.",
    ):
        assert expected in paragraph.to_text()
    summary, latex = repr(report), paragraph.to_latex()
    assert "linear probe, guessed recipe" in summary
    assert "replica_knn: median of 8 stratified crop replicas, augmented bank, K = 5" in summary
    cited = re.findall(r"\\cite\{(\w+)\}", latex)
    assert cited == re.findall(r"@\w+\{(\w+),", format_bibtex(paragraph.citation_keys))
    assert len(cited) == 4 and r"KNN~\cite{sun2022knn}" in latex and r"a\_\&\%$\$$" in latex
    assert paragraph.uncited == ["A-rather-long-Class"]
