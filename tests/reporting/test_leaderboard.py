"""Ranking on OpenOOD's leaderboards, and submissions."""

import copy
import csv
from collections import Counter

import numpy as np
import pytest

from openood_replicas import UserError
from openood_replicas.cli import main
from openood_replicas.config.yaml_files import CONFIG_DIRECTORY, list_builtin_configs, read_yaml
from openood_replicas.reporting import leaderboard
from openood_replicas.reporting.report import Report
from openood_replicas.reporting.rows import GROUPS
from openood_replicas.results import Result, SetScores

BOARDS = read_yaml(CONFIG_DIRECTORY / "leaderboard/boards.yml")
RESNET = ("resnet50", 64, 256, 224, "bilinear")
REPLICAS = {"reduce": "median", "sampling": "stratified", "recipe": {"name": "crop"}}


def create_board_report(
    benchmark="imagenet", network=RESNET, fsood=False, base="msp", counts=(0,), **settings
):
    """Return a run on a built-in benchmark. Only ImageNet-ES has wrong scores and predictions."""
    config, board = read_yaml(list_builtin_configs("benchmarks")[benchmark]), BOARDS[benchmark]
    sizes = board["images"] | board.get("fsood", {}).get("images", {})
    groups = ["csid"] * fsood + ["near", "far"]
    names = ["test", *(f"{group}/{name}" for group in groups for name in config[group])]

    def create_scores(name):
        conf = -1 if name == "csid/imagenet_es" else int(name.startswith(("test", "csid")))
        return SetScores(np.full(2, conf), conf + np.array([0, 0.1]), np.ones(2))

    results = [Result(base, n, {name: create_scores(name) for name in names}) for n in counts]
    method_names = [{"postprocessor": r.postprocessor, "replicas": r.replicas} for r in results]
    run = dict.fromkeys(["checkpoint", "training_finished", "temperature", "layers"]) | {
        "arch": network[0],
        "width": network[1],
        "preprocessing": dict(
            zip(["pre_size", "image_size", "interpolation"], network[2:], strict=True)
        ),
        "results": [name | REPLICAS | settings | {"sweep": []} for name in method_names],
    }
    provenance = {
        "benchmark": benchmark,
        "shipped_benchmark": True,
        "fsood": fsood,
        "bank": "clean",
    }
    provenance["sets"] = {
        name: {"images": sizes.get(name, 1)} for name in ["val", "ood_val", *names]
    }
    return Report([results], provenance | {"runs": [run], "shared_images": [], "num_classes": 2})


def submit_reports(reports, training):
    return leaderboard.create_submission([report.methods for report in reports], training)


@pytest.fixture(scope="module")
def toy_report(run):
    return run(postprocessor="replica_mls", replicas=2)


@pytest.fixture
def official_report(toy_report):
    """The toy run, with the provenance of a run on the whole benchmark."""
    report = copy.deepcopy(toy_report)
    sizes = BOARDS["cifar10"]["images"]
    report.provenance["sets"] = {name: {"images": size} for name, size in sizes.items()}
    report.provenance["runs"][0]["width"] = 64
    return report


def test_reduced_run_is_unranked_and_cannot_be_submitted(toy_report):
    sources = [row["Source"] for row in leaderboard.create_leaderboard_table(toy_report.methods)]
    assert sources[-2:] == ["this run: not comparable"] * 2 and "2026-05-28" in sources[0]
    with pytest.raises(UserError, match="val has 40 images, not 1000"):
        submit_reports([toy_report], "CrossEntropy")


def test_official_run_is_ranked_and_submitted(official_report):
    official_report.rows[-1]["AUROC"], official_report.rows[10]["AUROC"] = 50, 99
    table = leaderboard.create_leaderboard_table(official_report.methods)
    assert table[0]["Method"] == "MLS + 2 replicas"
    plain, replicated = submit_reports([official_report], "CrossEntropy").rows
    assert len(leaderboard.SUBMISSION_COLUMNS) == len(plain) == 8 and plain[1] == "MLS"
    assert replicated[:4] == ["CrossEntropy", "MLS + ReplicaMedian", "99.00", "50.00"]
    assert (plain[7], replicated[7]) == ("", "median of 2 stratified crop replicas")


def test_ranked_row_lists_settings(official_report):
    [run] = official_report.provenance["runs"]
    official_report.provenance["bank"], run["results"][0]["hyperparameters"] = "augmented", {"K": 1}
    run.update(arch="resnet18_32x32_cosine", temperature=0.1, layers=["layer3"])
    expected = "K = 1; cosine head at T = 0.1; layers layer3; augmented bank"
    assert submit_reports([official_report], "CrossEntropy").rows[0][7] == expected
    table = leaderboard.create_leaderboard_table(official_report.methods)
    assert expected in [row["Settings"] for row in table]


@pytest.mark.parametrize(
    ("modify", "expected"),
    [
        (lambda provenance: provenance["sets"].pop("far/svhn"), "far/svhn is missing"),
        (lambda provenance: provenance["runs"][0].update(width=32), "full-width"),
        (lambda provenance: provenance["runs"][0].update(arch="resnet34_32x32"), "full-width"),
        (lambda provenance: provenance["runs"][0].update(width=None), "cannot be checked"),
        (lambda provenance: provenance.update(shipped_benchmark=False), "as shipped"),
        (lambda provenance: provenance["runs"][0].update(training_finished=False), "unfinished"),
        (lambda provenance: provenance.update(fsood=True), "full-spectrum"),
        (
            lambda provenance: provenance["runs"][0].update(extra_backbone="timm:a"),
            "second network",
        ),
        (lambda provenance: provenance["runs"][0].update(head="zero-shot"), "zero-shot"),
    ],
)
def test_ranking_violations_name_each_deviation(official_report, modify, expected):
    modify(official_report.provenance)
    [actual] = leaderboard.list_ranking_violations(official_report.provenance)
    assert expected in actual
    assert not leaderboard.compare_with_published(official_report.methods)[0]


def set_aurocs(report, plain, replicated):
    """Set the near and far AUROC of the two methods of `report`."""
    for row in report.rows:
        if row["dataset"] in GROUPS:
            row["AUROC"] = (replicated if row["replicas"] else plain)[GROUPS.index(row["dataset"])]


@pytest.mark.parametrize(
    ("plain", "expected"),
    [
        ((87.52, 91.10), "yes"),
        ((87.62, 91.00), "yes"),
        ((87.63, 91.10), "no (+0.11 / +0.00)"),
        ((87.52, 90.99), "no (+0.00 / -0.11)"),
    ],
)
def test_comparison_checks_both_published_aurocs(official_report, plain, expected):
    set_aurocs(official_report, plain, plain)
    (plain_row, replica_row), _ = leaderboard.compare_with_published(official_report.methods)
    assert (plain_row["Published"], plain_row["Reproduced"]) == ("87.52 / 91.10", expected)
    assert replica_row["Published"] == replica_row["Reproduced"] == ""


# The best published near AUROCs are 91.13 and 90.93, and 16 of the 32 are above MLS.
@pytest.mark.parametrize(("near", "expected"), [(91.2, 1), (91.134, 1), (91.0, 2), (50, 33)])
def test_text_ranks_replica_form_by_near_auroc(official_report, near, expected):
    set_aurocs(official_report, (87.52, 91.10), (near, 99))
    actual = " ".join(official_report.text().split())
    assert "mls 87.52 / 91.10 87.52 / 91.10 yes 17 of 32" in actual
    assert f"replica_mls_n2 {near:.2f} / 99.00 {expected} of 33" in actual
    assert "leaderboard of 2026-05-28" in actual


def test_text_says_why_run_is_not_comparable(toy_report):
    actual = toy_report.text()
    assert "Not comparable with OpenOOD's leaderboard: val has 40 images" in actual
    assert "Published" not in actual


def test_comparison_names_disputed_row():
    _, actual = leaderboard.compare_with_published(create_board_report().methods)
    assert "CombOOD (95.22), which is disputed" in actual


def test_published_rows_have_known_names():
    with (CONFIG_DIRECTORY / "leaderboard/published.csv").open() as file:
        rows = list(csv.DictReader(file))
    known_names = read_yaml(CONFIG_DIRECTORY / "leaderboard/names.yml")["known"]
    assert {row["method"] for row in rows} <= set(known_names)
    assert set(Counter((row["board"], row["arch"], row["method"]) for row in rows).values()) == {1}


def test_write_submissions_omits_published_and_incomparable_rows(
    official_report, toy_report, tmp_path
):
    rows_path, papers_path = leaderboard.write_submissions(
        [official_report.methods, toy_report.methods], "CrossEntropy", tmp_path
    )
    assert rows_path == tmp_path / "submission/results/cifar10.csv"
    actual = [line.split(",")[1] for line in rows_path.read_text().splitlines()]
    assert actual == ["Postprocessor", "MLS + ReplicaMedian"]
    assert papers_path.read_text().startswith("Alias,Link\nReplicaMedian,https://")
    assert not leaderboard.write_submissions([toy_report.methods], "CrossEntropy", tmp_path)
    assert not rows_path.exists()


def test_leaderboard_rows_keep_matched_baseline():
    report = create_board_report(fsood=True, counts=(0, 8))
    sets = report.runs[0][1].sets
    report.runs[0][1].matched = {name: s._replace(conf=-s.conf) for name, s in sets.items()}
    provenance = leaderboard.compute_leaderboard_provenance(report.runs, report.provenance)
    assert provenance["leaderboard"]["rows"][-1]["AUROC_gain"] == 100


@pytest.mark.parametrize(
    ("network", "title", "rmds"),
    [
        (RESNET, "ResNet50", "76.99"),
        (("swin-t", 96, 232, 224, "bicubic"), "Swin-T", "78.34"),
        (("vit-b-16", 768, 256, 224, "bilinear"), "ViT-B/16", "80.09"),
        (("regnet", 32, 384, 384, "bicubic"), "RegNet_Y_16GF", "84.92"),
    ],
)
def test_architecture_selects_published_rows_and_preprocessing(network, title, rmds):
    run = create_board_report(network=network)
    assert submit_reports([run], "CrossEntropy").rows[0][6:] == [title, ""]
    table = leaderboard.create_leaderboard_table(run.methods)
    assert [row["Near AUROC"] for row in table if row["Method"] == "RMDS"] == [rmds]
    other = create_board_report(network=(*network[:2], 300, *network[3:])).provenance
    assert "not resized to" in leaderboard.list_ranking_violations(other)[0]


@pytest.mark.parametrize("name", ["val", "ood_val", "csid/imagenet_r"])
def test_imagenet200_list_lengths_are_checked(name):
    run = create_board_report("imagenet200", ("resnet18_224x224", *RESNET[1:]), fsood=True)
    assert submit_reports([run], "CrossEntropy").file == "results/imagenet200_fsood.csv"
    run.provenance["sets"][name]["images"] = 9000
    assert f"{name} has 9000 images" in leaderboard.list_ranking_violations(run.provenance)[0]


def test_full_spectrum_board_excludes_imagenet_es(tmp_path):
    create_board_report(fsood=True).save_json(tmp_path / "run.json")
    run = Report.load(tmp_path / "run.json")
    assert (run.rows[-1]["AUROC"], run.rows[-1]["ACC"]) == pytest.approx((80, 80))
    file, [row], _ = submit_reports([run], "CrossEntropy")
    assert file == "results/imagenet1k_fsood.csv" and row[2:5] == ["100.00"] * 3
    with pytest.raises(UserError, match="does not count csid/imagenet_es"):
        submit_reports([create_board_report(fsood=True)], "CrossEntropy")  # as 0.1.0 saved it


@pytest.mark.parametrize(
    ("base", "alias", "new"),
    [
        ("vim", "VIM", False),
        ("temp_scaling", "TempScale", False),
        ("adascale_a", "AdaSCALE-A", False),
        ("nnguide", "NNGuide", False),
        ("cod", "COD", True),
    ],
)
def test_submission_uses_known_alias_or_adds_paper(base, alias, new):
    _, [row], papers = submit_reports([create_board_report(base=base)], "CrossEntropy")
    assert row[1] == alias and list(papers) == [alias] * new


def test_submission_prints_rows_to_stdout_and_papers_to_stderr(tmp_path, capsys):
    create_board_report(base="fusion", counts=(0, 8)).save_json(tmp_path / "run.json")
    assert not main(["report", str(tmp_path / "run.json"), "--submission", "CrossEntropy"])
    rows, message = capsys.readouterr()
    assert len(rows.splitlines()) == 3 and "FUSION + ReplicaMedian" in rows
    assert "\nFUSION,LINK_TO_THE_PAPER\nReplicaMedian,https://" in message
    assert "results/imagenet1k_ood.csv" in message and "Replace LINK" in message


def test_submission_rows_form_valid_unique_file_names():
    run = create_board_report(hyperparameters={"path": "a/<b>" + "é" * 200})
    [row] = submit_reports([run, run], "CrossEntropy").rows
    name = "_".join([*row[:2], *row[6:]]) + ".json"
    assert len(name.encode()) <= 255 and not set(name) & set("/<>")
    other = copy.copy(run)
    other.rows = [row | {"AUROC": 50} for row in run.rows]
    with pytest.raises(UserError, match="differ only in their metrics"):
        submit_reports([run, other], "CrossEntropy")
    with pytest.raises(UserError, match="one board at a time"):
        submit_reports(
            [run, create_board_report("imagenet200", ("resnet18_224x224", *RESNET[1:]))],
            "CrossEntropy",
        )
    with pytest.raises(UserError, match="cannot show"):
        submit_reports([run], "CE/OE")
