"""The command and the function `audit`, and the notices of `fit` and `score` about known images."""

import csv
import shutil
from pathlib import Path

import pytest

from openood_replicas import UserError, audit, fit_detector
from openood_replicas.cli import main

pytestmark = pytest.mark.usefixtures("tiny_backbone")
MARKUP_NAME = "<img src=x onerror=alert(1)>.png"


def test_audit_command_reports_injected_errors(write_tiles, tmp_path):
    directory = write_tiles(tmp_path / "known", 20)
    write_tiles(tmp_path, 1, {"odd": (230, 230, 20)}, seed=5)
    (tmp_path / "odd/slide0_0.png").rename(directory / "red" / MARKUP_NAME)
    (directory / "red/slide0_0.png").rename(directory / "blue/wrong.png")
    shutil.copy(directory / "red/slide1_1.png", directory / "red/copy.png")
    output, page = tmp_path / "audit.csv", tmp_path / "audit.html"
    assert not main(["audit", str(directory), "--output", str(output), "--html", str(page)])
    rows = {Path(row["image"]).name: row for row in csv.DictReader(output.read_text().splitlines())}
    expected = "image,label,score,is_outlier,suggested_label,is_mislabeled,duplicate_group"
    assert output.read_text().splitlines()[0] == expected
    assert next(iter(rows)) == MARKUP_NAME and rows[MARKUP_NAME]["is_outlier"] == "True"
    actual = {name: row["suggested_label"] for name, row in rows.items() if row["suggested_label"]}
    assert actual == {"wrong.png": "red"}
    assert rows["copy.png"]["duplicate_group"] == "1"
    assert "Duplicates (2)" in page.read_text()
    assert MARKUP_NAME not in page.read_text() and "&lt;img src=x" in page.read_text()


def test_audit_accepts_directory_without_classes(write_tiles, tmp_path):
    write_tiles(tmp_path, 30, {".": (190, 70, 70)})
    write_tiles(tmp_path, 1, {".": (70, 70, 190)}, seed=5)
    rows = audit(tmp_path).rows
    actual = min(rows, key=lambda row: row.score)
    assert (Path(actual.image).name, actual.label, actual.is_outlier) == ("slide0_0.png", "", True)
    assert not any(row.is_mislabeled for row in rows)


def test_audit_rejects_missing_and_small_directories(write_tiles, tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        audit(tmp_path / "missing")
    with pytest.raises(UserError, match="at least 20 images, and there are 6"):
        audit(write_tiles(tmp_path, 2))


def test_fit_and_score_report_outliers_and_seen_images(write_tiles, tmp_path):
    directory = write_tiles(tmp_path / "known", 20)
    write_tiles(tmp_path, 2, {"odd": (230, 230, 20)}, seed=5)
    shutil.copy(tmp_path / "odd/slide0_0.png", directory / "red/outlier.png")
    shutil.copy(tmp_path / "odd/slide1_1.png", directory / "blue/outlier.png")
    detector = fit_detector(id_train=directory, pictures=False, precision="fp32")
    assert f"  {directory / 'red/outlier.png'}" in detector.report
    assert any(line.startswith("False alarms by class") for line in detector.report)
    notice = detector.score_batch(directory).seen_notice
    assert f"fitted on {len(detector.seen_hashes)} of these images" in notice
    assert not detector.score_batch(tmp_path / "odd").seen_notice
