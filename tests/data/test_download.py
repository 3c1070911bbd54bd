"""Downloads, against a server on the loopback interface."""

import hashlib
import io
import re
import shutil
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import SimpleHTTPRequestHandler

import gdown
import numpy as np
import pytest

from openood_replicas import UserError
from openood_replicas.config.yaml_files import CONFIG_DIRECTORY, read_yaml
from openood_replicas.data import array_readers, download
from openood_replicas.data.benchmark import load_benchmark
from openood_replicas.plugin.importer import find_openood_root

DRIVE_IDS = read_yaml(CONFIG_DIRECTORY / "archives.yml")


def create_archive():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("large", bytes(2_000_000))
    return content.getvalue()


ARCHIVE = create_archive()


@pytest.fixture(autouse=True)
def skip_backoff(monkeypatch):
    monkeypatch.setattr("random.uniform", lambda low, high: low)


@pytest.fixture
def drive(server, data_root, monkeypatch):
    """Serve archives with OpenOOD's layout, and return their directory."""
    directory, url = server
    monkeypatch.setattr(download, "DRIVE_URL", url + "/{}.zip")
    for name, drive_id in DRIVE_IDS.items():
        if name == "benchmark_imglist":
            shutil.make_archive(directory / drive_id, "zip", data_root, name)
        elif (data_root / name).exists():
            shutil.make_archive(directory / drive_id, "zip", data_root / name)
    return directory


def test_download_requires_flag(drive, tmp_path):
    with pytest.raises(UserError, match=r"Missing sets: train.*\n.*--download"):
        load_benchmark("cifar10", tmp_path / "data")
    assert not (tmp_path / "data").exists()


def test_download_completes_directory_and_keeps_files(drive, tmp_path):
    root = tmp_path / "data"
    assert len(load_benchmark("cifar10", root, download=True).train) == 240
    (root / "images_classic/tin/test/0.png").unlink()
    (root / "images_classic/tin/test/1.png").write_text("edited")
    assert len(load_benchmark("cifar10", root, download=True).near["tin"]) == 11
    assert (root / "images_classic/tin/test/1.png").read_text() == "edited"


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda zipped: zipped[:-300],
        lambda _: b"<html>Quota</html>",
        lambda z: z[:900] + bytes(99) + z[999:],
    ],
    ids=["truncated", "web page", "corrupt"],
)
def test_corrupt_archive_leaves_no_files(drive, tmp_path, corrupt):
    archive = drive / f"{DRIVE_IDS['images_classic/cifar10']}.zip"
    archive.write_bytes(corrupt(archive.read_bytes()))
    with pytest.raises(UserError, match="download of cifar10 failed"):
        load_benchmark("cifar10", tmp_path / "data", download=True)
    assert not list((tmp_path / "data/images_classic").iterdir())


@pytest.fixture
def range_starts(monkeypatch):
    """Make the server disconnect after 1.5 MB of `ARCHIVE`, and return each request's offset."""
    starts = []

    def send_partial_response(self):
        starts.append(start := int(self.headers.get("Range", "bytes=0-")[6:-1]))
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(ARCHIVE) - start))
        self.send_header("Content-Range", f"bytes {start}-{len(ARCHIVE) - 1}/{len(ARCHIVE)}")
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(ARCHIVE[start : start + 1_500_000])

    monkeypatch.setattr(SimpleHTTPRequestHandler, "do_GET", send_partial_response)
    return starts


def test_download_resumes_in_next_call(drive, range_starts, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "RETRY_COUNT", 0)
    directory = tmp_path / "images_classic/tin"
    with pytest.raises(UserError, match="The next attempt resumes"):
        download.download_directory(directory, tmp_path)
    download.download_directory(directory, tmp_path)
    assert range_starts[-1] > 1_000_000
    assert (directory / "large").read_bytes() == bytes(2_000_000)
    assert list(directory.parent.iterdir()) == [directory]


def test_download_file_retries_from_offset(server, range_starts, tmp_path):
    path = tmp_path / "set.npz"
    download.download_file(f"{server[1]}/set.npz", hashlib.md5(ARCHIVE).hexdigest(), path)
    assert range_starts[-1] > 1_000_000
    assert path.read_bytes() == ARCHIVE


def test_download_file_times_out(server, tmp_path, monkeypatch):
    finished = threading.Event()
    monkeypatch.setattr(SimpleHTTPRequestHandler, "do_GET", lambda _: finished.wait(30))
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.02)
    with pytest.raises(UserError, match=r"after 5 retries.*timed out"):
        download.download_file(f"{server[1]}/set.npz", "", tmp_path / "set.npz")
    finished.set()


def test_download_error_keeps_drive_reason(tmp_path, monkeypatch):
    def raise_quota_error(*_, **__):
        raise gdown.exceptions.FileURLRetrievalError(
            "Failed to retrieve file url:\n\n\tToo many users have\n\tviewed this file.\n\n"
            "You may still be able to access the file from the browser:\n\n\tURL"
        )

    monkeypatch.setattr(gdown, "download", raise_quota_error)
    with pytest.raises(UserError, match=r"Too many users have viewed this file\)\.\nTry"):
        download.download_directory(tmp_path / "images_classic/tin", tmp_path)


def test_concurrent_downloads_fetch_each_archive_once(drive, tmp_path, monkeypatch):
    requests, barrier = [], threading.Barrier(2, timeout=30)
    lock_downloads = download._lock_downloads

    def lock_together(directory):
        barrier.wait()  # both callers have now seen that the files are missing
        return lock_downloads(directory)

    monkeypatch.setattr(download, "_lock_downloads", lock_together)
    monkeypatch.setattr(
        SimpleHTTPRequestHandler, "log_request", lambda s, _: requests.append(s.path)
    )
    arguments = tmp_path / "benchmark_imglist/cifar10/test_tin.txt", tmp_path / "images_classic"
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: download.download_for_list(*arguments, tmp_path), range(2)))
    expected = [f"/{DRIVE_IDS[name]}.zip" for name in ("benchmark_imglist", "images_classic/tin")]
    assert requests == expected


def test_archive_survives_full_disk(drive, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    directory = tmp_path / "images_classic/tin"
    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(zipfile.ZipFile, "extractall", raise_disk_full)
        download.download_directory(directory, tmp_path)
    assert list(directory.parent.glob("*/archive.zip"))


def test_imagenet_training_list_downloads_nothing(tmp_path, monkeypatch):
    fetched = []
    monkeypatch.setattr(
        download, "_download_archive", lambda _, directory: fetched.append(directory.name)
    )
    for split, expected in (("train", []), ("val", ["imagenet_1k"])):
        (tmp_path / "list.txt").write_text(f"imagenet_1k/{split}/a.JPEG 0")
        download.download_for_list(tmp_path / "list.txt", tmp_path / "images_largescale", tmp_path)
        assert fetched == expected


def test_download_includes_csid_sets(drive, tmp_path):
    assert load_benchmark("cifar10", tmp_path / "data", only=["csid"], download=True).csid


@pytest.mark.openood
def test_archive_ids_match_openood():
    files = ("scripts/download/download.py", "openood/evaluation_api/datasets.py")
    text = "".join((find_openood_root() / name).read_text() for name in files)
    openood_ids = set(re.findall(r"'([\w.]+)': '([\w-]{33})'", text))
    for directory, drive_id in DRIVE_IDS.items():
        name = re.sub(r"_resnet18_.*", "_res18_v1.5", directory.rpartition("/")[2])
        assert (name, drive_id) in openood_ids


def test_archive_members_stay_inside_target(drive, tmp_path):
    with zipfile.ZipFile(drive / f"{DRIVE_IDS['images_classic/tin']}.zip", "a") as archive:
        archive.writestr("../../../escaped.txt", "")
    download.download_directory(tmp_path / "data/images_classic/tin", tmp_path / "data")
    assert list(tmp_path.rglob("escaped.txt")) == [tmp_path / "data/images_classic/tin/escaped.txt"]


def test_medmnist_download_verifies_md5(server, tmp_path, monkeypatch):
    directory, url = server
    content = io.BytesIO()
    np.savez(content, test_images=np.zeros((2, 28, 28, 3), np.uint8), test_labels=[[0], [1]])
    info = array_readers.load_medmnist_catalog()["pathmnist"]
    monkeypatch.setitem(info, "url", f"{url}/pathmnist.npz")
    monkeypatch.setitem(info, "MD5", hashlib.md5(content.getvalue()).hexdigest())
    (directory / "pathmnist.npz").write_bytes(content.getvalue()[:-1])
    with pytest.raises(UserError, match=r"download of .* failed.*MD5"):
        load_benchmark("pathmnist", tmp_path, only=["test"], download=True)
    assert not list((tmp_path / "medmnist").glob("*pathmnist*"))
    (directory / "pathmnist.npz").write_bytes(content.getvalue())
    assert load_benchmark("pathmnist", tmp_path, only=["test"], download=True).test.official
