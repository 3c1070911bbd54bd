"""Atomic writes, and protection of existing files at output paths."""

import json
import os
import stat
import sys

import pytest

from openood_replicas import files
from openood_replicas.errors import UserError

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes and symlinks")


def read_files(directory):
    paths = [path for path in directory.rglob("[!.]*") if path.is_file()]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scores.csv"


def test_write_output_replaces_unmodified_output(path, caplog):
    files.write_output(path, b"first")
    files.write_output(path.with_name("other.csv"), b"other")
    files.check_outputs(path)
    assert files.write_output(path, b"second") is None
    assert read_files(path.parent) == {"scores.csv": b"second", "other.csv": b"other"}
    assert not caplog.messages


def test_write_output_backs_up_user_file_and_edited_output(path):
    path.write_bytes(b"user")
    assert files.write_output(path, b"first") == path.with_name("scores.old1.csv")
    path.write_bytes(b"first,edited")
    files.check_outputs(path)
    files.write_output(path, b"second")
    expected = {
        "scores.csv": b"second",
        "scores.old1.csv": b"user",
        "scores.old2.csv": b"first,edited",
    }
    assert read_files(path.parent) == expected


def test_write_output_keep_previous_backs_up_earlier_output(path):
    files.write_output(path, b"first")
    assert files.write_output(path, b"second", keep_previous=True).read_bytes() == b"first"


def test_write_output_backs_up_with_corrupt_manifest(path):
    files.write_output(path, b"first")
    path.with_name(files.MANIFEST_NAME).write_text("{")
    assert files.write_output(path, b"second").read_bytes() == b"first"


def test_write_output_backs_up_once_when_settings_change(path):
    files.write_output(path, b"first", settings={"K": 1})
    assert files.write_output(path, b"second", settings={"K": 1}) is None
    path.write_bytes(b"edited")
    files.write_output(path, b"third", settings={"K": 2})
    actual = read_files(path.parent)
    assert json.loads(actual.pop("scores.old1.settings.json"))["K"] == 1
    assert json.loads(actual.pop("scores.settings.json"))["K"] == 2
    assert actual == {"scores.csv": b"third", "scores.old1.csv": b"edited"}


def test_back_up_if_settings_changed_removes_outdated_file(path):
    files.back_up_if_settings_changed(path, {"K": 1})
    path.write_bytes(b"first")
    files.back_up_if_settings_changed(path, {"K": 1})
    assert path.exists()
    files.back_up_if_settings_changed(path, {"K": 2})
    assert not path.exists()
    assert path.with_name("scores.old1.csv").read_bytes() == b"first"


@posix_only
def test_write_output_keeps_mode_and_symlink(path):
    target = path.with_name("target.csv")
    target.write_bytes(b"user")
    target.chmod(0o600)
    path.symlink_to(target)
    backup_path = files.write_output(path, b"first")
    assert path.is_symlink() and target.read_bytes() == b"first"
    assert backup_path.read_bytes() == b"user"
    assert {stat.S_IMODE(file.stat().st_mode) for file in (target, backup_path)} == {0o600}


def test_write_output_failure_keeps_previous_content(path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    files.write_output(path, b"first")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"scores\.csv"):
        files.write_output(path, b"second")
    assert path.read_bytes() == b"first"
    assert not list(path.parent.glob("*.partial"))


def test_write_output_group_removes_only_unmodified_stale_files(tmp_path):
    first_files = {"index.html": b"1", "table.tex": b"1", "a/stale.png": b"1", "b/edited.tex": b"1"}
    files.write_output_group(tmp_path, "report", first_files)
    files.write_output_group(tmp_path, "summary", {"summary.md": b"1"})
    (tmp_path / "b/edited.tex").write_bytes(b"edited")
    (tmp_path / "table.tex").write_bytes(b"user")
    files.write_output_group(tmp_path, "report", {"index.html": b"2", "table.tex": b"2"})
    expected = {
        "index.html": b"2",
        "table.tex": b"2",
        "table.old1.tex": b"user",
        "b/edited.tex": b"edited",
        "summary.md": b"1",
    }
    assert read_files(tmp_path) == expected
    assert not (tmp_path / "a").exists()


def test_check_outputs_rejects_invalid_paths(path):
    with pytest.raises(UserError, match="is a directory"):
        files.check_outputs(path.parent)
    with pytest.raises(UserError, match="same file"):
        files.check_outputs(path, None, path.parent / "a/../scores.csv")
    path.write_bytes(b"user")
    with pytest.raises(UserError, match="did not write it"):
        files.check_outputs(path)
    with pytest.raises(UserError, match="did not write it"):
        files.write_output_group(path.parent, "report", {path.name: b"report"})
    assert path.read_bytes() == b"user"
    with pytest.raises(UserError, match="Cannot write to"):
        files.check_outputs(path / "results.json")


def test_check_output_directory_require_empty_ignores_hidden_files(path):
    path.with_name(".hidden").touch()
    files.check_output_directory(path.parent, require_empty=True)
    path.touch()
    with pytest.raises(UserError, match="not empty"):
        files.check_output_directory(path.parent, require_empty=True)


def test_format_csv_escapes_formulas():
    assert files.format_csv([["=1+1", "a,b", -1.5]]) == '\'=1+1,"a,b",-1.5\n'
