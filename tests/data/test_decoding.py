"""The loader and its fast paths give Pillow's pixels and errors."""

import hashlib
import io
import multiprocessing
import struct
import sys
import zlib
from collections import UserList

import numpy as np
import pytest
import torch
from PIL import Image

from openood_replicas import UserError, progress
from openood_replicas.data import small_png, workers
from openood_replicas.data.images import ImageSet, iter_pixel_batches, load_image
from openood_replicas.data.preprocessing import ResizeCrop

SIZE = 8
NOISE = np.random.default_rng(0).integers(0, 256, (300, SIZE, SIZE, 3), np.uint8)


def encode_png(lines, filters):
    """Return a PNG with these filter types, whose data is split into two chunks."""

    def encode_chunk(name, data):
        checksum = zlib.crc32(name + data).to_bytes(4, "big")
        return struct.pack(">I", len(data)) + name + data + checksum

    data = zlib.compress(
        b"".join(bytes([f]) + x.tobytes() for f, x in zip(filters, lines, strict=False))
    )
    header = encode_chunk(b"IHDR", struct.pack(">IIBB3x", SIZE, SIZE, 8, 2))
    chunks = encode_chunk(b"IDAT", data[:50]) + encode_chunk(b"IDAT", data[50:])
    return b"\x89PNG\r\n\x1a\n" + header + chunks + encode_chunk(b"IEND", b"")


def load_individually(images, resize_crop):
    return np.stack([resize_crop.resize_and_crop(load_image(x, resize_crop)) for x in images])


def load_batches(images, resize_crop, **options):
    batches = iter_pixel_batches(images, resize_crop, 3, "reading", **options)
    return torch.cat(list(batches)).permute(0, 2, 3, 1).numpy()


@pytest.fixture(params=["threads", "processes"])
def worker_type(request, monkeypatch):
    if request.param == "processes":
        monkeypatch.setattr(workers, "MIN_PROCESS_IMAGE_COUNT", 1)
    yield request.param
    assert not multiprocessing.active_children()


@pytest.fixture
def paths(tmp_path):
    paths = [str(tmp_path / f"{index}.{('png', 'jpg')[index % 2]}") for index in range(8)]
    for path, image in zip(paths, NOISE, strict=False):
        Image.fromarray(image).save(path)
    return paths


def test_small_pngs_match_pillow_for_every_filter():
    files = [encode_png(image, (np.arange(SIZE) + i) % 5) for i, image in enumerate(NOISE)]
    actual = np.zeros_like(NOISE)
    assert small_png.fill_from_small_pngs(actual, files) == []
    assert (actual == [np.asarray(Image.open(io.BytesIO(file))) for file in files]).all()


@pytest.mark.parametrize("sizes", [(SIZE, SIZE), (80, 77), (SIZE, SIZE, "bilinear", 4)])
def test_loader_matches_individual_decoding(tmp_path, sizes, worker_type):
    image, exif = Image.fromarray(NOISE[0]), Image.Exif()
    exif[0x0112] = 6
    for mode in ("RGB", "RGBA", "L", "LA", "P", "1", "I;16"):
        image.convert(mode).save(tmp_path / f"{mode[:4]}.png")
    for suffix in ("png", "jpg"):
        image.save(tmp_path / f"rotated.{suffix}", exif=exif)
        image.resize((SIZE, 12)).save(tmp_path / f"tall.{suffix}")
    Image.new("RGB", (SIZE, SIZE)).save(tmp_path / "clear.png", transparency=(0, 0, 0))
    image.convert("CMYK").save(tmp_path / "print.jpg")
    paths, resize_crop = sorted(map(str, tmp_path.iterdir())), ResizeCrop(*sizes, pixel_rules="v2")
    tensor = torch.rand(3, 9, 9, dtype=torch.bfloat16, requires_grad=True)
    for source in (paths, NOISE[:7], UserList([NOISE[0], paths[0], NOISE[1, :, :, 0], tensor])):
        images = ImageSet.from_source(source).select_rows(slice(None, None, -1))
        actual = load_batches(images, resize_crop, worker_count=2)
        assert (actual[::-1] == load_individually(source, resize_crop)).all()


VALID_PNG = encode_png(NOISE[0], [0] * SIZE)
DAMAGED_FILES = {
    "truncated": VALID_PNG[:100],
    "flipped bit": VALID_PNG[:60] + bytes([VALID_PNG[60] ^ 1]) + VALID_PNG[61:],
    "unknown filter": encode_png(NOISE[0], [5] * SIZE),
    "not a JPEG": b"\xff\xd8 and so on",
}


@pytest.mark.parametrize("name", DAMAGED_FILES)
def test_load_pixels_names_damaged_file(tmp_path, name):
    (path := tmp_path / "bad.png").write_bytes(DAMAGED_FILES[name])
    with pytest.raises(UserError, match=r"Cannot read the image .*bad\.png"):
        ImageSet.from_source([str(path)]).load_pixels(ResizeCrop(SIZE, SIZE))


def test_loader_raises_or_records_read_errors(paths, worker_type):
    resize_crop, errors = ResizeCrop(SIZE, SIZE), {}
    expected = load_individually(paths, resize_crop)
    expected[4], paths[4] = 0, paths[4] + ".missing"
    assert (load_batches(ImageSet.from_source(paths), resize_crop, errors=errors) == expected).all()
    assert list(errors) == [4] and paths[4] in str(errors[4])
    with pytest.raises(UserError, match=r"4\.png\.missing"):
        load_batches(ImageSet.from_source(paths), resize_crop)


def test_hash_files_does_not_read_decoded_files_again(paths, tmp_path, worker_type):
    expected = [hashlib.sha256(path.read_bytes()).digest() for path in sorted(tmp_path.iterdir())]
    assert ImageSet.from_source(paths * 2).hash_files() == expected * 2
    load_batches(images := ImageSet.from_source(paths), ResizeCrop(SIZE, SIZE))
    for path in tmp_path.iterdir():
        path.unlink()
    assert images.hash_files() == expected


@pytest.mark.skipif(sys.platform != "linux", reason="workers are threads")
def test_worker_pool_reports_killed_process(paths):
    with workers.WorkerPool(1) as pool:
        pool.scale_to(workers.MIN_PROCESS_IMAGE_COUNT)
        [process] = multiprocessing.active_children()
        process.kill()
        process.join()
        with pytest.raises(UserError, match="decoding process exited"):
            ImageSet.from_source(paths).load_pixels(ResizeCrop(SIZE, SIZE), pool)


def test_loader_logs_remaining_time_without_terminal(paths, monkeypatch, capsys):
    load_batches(ImageSet.from_source(paths), ResizeCrop(SIZE, SIZE), worker_count=0)
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    load_batches(ImageSet.from_source(paths), ResizeCrop(SIZE, SIZE))
    first_line, _ = capsys.readouterr().err.splitlines()
    assert first_line.startswith("reading: 3 of 8 images") and first_line.endswith("remaining")
