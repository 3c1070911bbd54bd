"""High-bit-depth and transparent images give the pixels of their 8-bit equivalents."""

import json
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import tifffile
import torch
from PIL import Image
from support import create_config

from openood_replicas import UserError, fit_detector, load_detector
from openood_replicas.data.benchmark import load_benchmark
from openood_replicas.data.images import load_image
from openood_replicas.data.pixel_range import infer_pixel_range
from openood_replicas.data.precedence import add_network_layers, resolve_resize_crop
from openood_replicas.data.preprocessing import ResizeCrop
from openood_replicas.engine.cache import compute_checksum

GRAY = np.arange(256, dtype=np.uint8).reshape(16, 16)
COLOR = np.dstack([GRAY, GRAY.T, 255 - GRAY])
DRAWING = np.dstack([0 * COLOR, GRAY])
RESIZE_CROP = ResizeCrop(16, 16, pixel_rules="v2")


def scale_pixels(pixels, low, high, dtype="uint16"):
    return (low + pixels / 255 * (high - low)).round().astype(dtype)


@pytest.fixture
def read_ood_pixels(tmp_path):
    """Return a function that loads the OOD image of a benchmark of one ID and one OOD image."""

    def load_ood_image(id_values, ood_values, record=None, **keys):
        for directory, values in (("test/a", id_values), ("far", ood_values)):
            (tmp_path / directory).mkdir(parents=True, exist_ok=True)
            tifffile.imwrite(tmp_path / directory / "1.tif", values)
        config = {"base": tmp_path, "image_size": 16, "test": "test", "far": {"x": "far"}}
        benchmark = load_benchmark(config | keys)
        run_config = add_network_layers(create_config(), record or {}, benchmark)
        resize_crop = resolve_resize_crop(run_config, record or {}, benchmark)
        return benchmark.far["x"].load_pixels(resize_crop)[0].permute(1, 2, 0).numpy()

    return load_ood_image


@pytest.mark.parametrize(
    ("pixels", "low", "high", "dtype"),
    [
        (GRAY, 0, 1023, "uint16"),
        (GRAY, 0, 4095, ">u2"),
        (GRAY, 0, 16383, "uint16"),
        (GRAY, 31744, 35839, "uint16"),
        (COLOR, 0, 4095, "uint16"),
        (GRAY, -1024, 3071, "int16"),
        (GRAY, 0, 32767, "int16"),
        (GRAY, 0, 255, "int32"),
        (GRAY, -500, 500, "float32"),
    ],
)
def test_partial_dtype_range_requires_pixel_range(read_ood_pixels, pixels, low, high, dtype):
    deep = scale_pixels(pixels, low, high, dtype)
    for id_values in (deep, GRAY):
        with pytest.raises(UserError, match=rf"from {low} to {high},.*\n.*--pixel-range"):
            read_ood_pixels(id_values, deep)
    assert (read_ood_pixels(deep, deep, pixel_range=[low, high]) == np.atleast_3d(pixels)).all()


@pytest.mark.parametrize("dtype", ["uint16", "int8", "int16", "int32", "uint32"])
def test_full_dtype_range_is_inferred(read_ood_pixels, dtype):
    deep = scale_pixels(GRAY, np.iinfo(dtype).min, np.iinfo(dtype).max, dtype)
    assert (read_ood_pixels(GRAY, deep) == GRAY[..., None]).all()


def test_pixel_range_applies_to_all_sets_without_stretching(read_ood_pixels):
    dark, expected = (GRAY // 16).astype(np.uint16) * 257, GRAY[..., None] // 16
    assert (read_ood_pixels(scale_pixels(GRAY, 0, 65535), dark) == expected).all()
    record = {"framing": {"pre_size": 16, "image_size": 16, "pixel_range": [0, 65535]}}
    assert (read_ood_pixels(dark, dark, record) == expected).all()
    assert (read_ood_pixels(dark, GRAY, pixel_range=4095) == GRAY[..., None]).all()


def load_array(path, pixel_range):
    return np.asarray(load_image(path, replace(RESIZE_CROP, pixel_range=pixel_range)))


@pytest.mark.parametrize("compression", [None, "zlib", "lzw"])
@pytest.mark.parametrize("planar", [False, True])
def test_16_bit_color_tiff_keeps_low_bytes(tmp_path, compression, planar):
    values, path = scale_pixels(COLOR, 0, 4095), tmp_path / "a.tif"
    layout = {"photometric": "rgb", "planarconfig": "separate" if planar else "contig"}
    values = values.transpose(2, 0, 1) if planar else values
    tifffile.imwrite(path, values, compression=compression, **layout)
    assert (load_array(path, 4095) == COLOR).all()


@pytest.mark.parametrize("pixels", [GRAY, COLOR])
def test_16_bit_tiff_is_rotated_once(tmp_path, pixels):
    values, orientation = np.rot90(scale_pixels(pixels, 0, 4095)), (274, "H", 1, 6)
    tifffile.imwrite(path := tmp_path / "a.tif", values, extratags=[orientation])
    assert (load_array(path, 4095) == np.atleast_3d(pixels)).all()


@pytest.mark.parametrize("white", [4095, 65535])
def test_white_is_zero_tiff_is_inverted(tmp_path, white):
    values = scale_pixels(GRAY, 0, white)
    tifffile.imwrite(path := tmp_path / "a.tif", values, photometric="miniswhite")
    assert (load_array(path, white) == 255 - GRAY[..., None]).all()


@pytest.mark.parametrize(
    ("color_type", "pixels", "expected"),
    [(2, COLOR, COLOR), (4, np.dstack([GRAY, GRAY.T]), GRAY[..., None])],
    ids=["color", "gray_alpha"],
)
def test_16_bit_png_keeps_low_bytes(tmp_path, color_type, pixels, expected):
    def encode_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(b"\0" + row.tobytes() for row in scale_pixels(pixels, 0, 4095, ">u2"))
    header = b"IHDR" + struct.pack(">IIBB3x", 16, 16, 16, color_type)
    chunks = map(encode_chunk, [header, b"IDAT" + zlib.compress(rows), b"IEND"])
    (path := tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    assert (load_array(path, 4095) == expected).all()
    path.write_bytes(path.read_bytes()[:-60])
    with pytest.raises(UserError, match=r"a\.png"):
        load_array(path, 4095)


@pytest.mark.parametrize("maximum", [4095, 65535])
@pytest.mark.parametrize("magic", ["P2", "P3", "P5", "P6"])
def test_netpbm_values_follow_pixel_range_or_maxval(tmp_path, magic, maximum):
    pixels = GRAY[..., None] if magic in ("P2", "P5") else COLOR
    values = scale_pixels(pixels, 0, 4095, ">u2")
    is_binary = magic in ("P5", "P6")
    content = values.tobytes() if is_binary else " ".join(map(str, values.ravel())).encode()
    (path := tmp_path / "test/a/1.pnm").parent.mkdir(parents=True)
    path.write_bytes(f"{magic} 16 16 {maximum}\n".encode() + content)
    assert (load_array(path, 4095) == pixels).all()

    benchmark = load_benchmark({"test": tmp_path / "test", "image_size": 16})
    if maximum == 4095:
        pixel_range = infer_pixel_range(RESIZE_CROP, benchmark).pixel_range
        assert (load_array(path, pixel_range) == pixels).all()
    else:
        with pytest.raises(UserError, match="--pixel-range 0 4095"):
            infer_pixel_range(RESIZE_CROP, benchmark)


@pytest.mark.parametrize(
    "values", [scale_pixels(GRAY, 0, 4095), scale_pixels(COLOR, 0, 4095), DRAWING]
)
def test_openood_rules_match_pillow_conversion(read_ood_pixels, tmp_path, values):
    actual = read_ood_pixels(values, values, pixel_rules="openood")
    with Image.open(tmp_path / "far/1.tif") as image:
        assert (actual == np.asarray(image.convert("RGB"))).all()
    assert load_benchmark("cifar10", only=()).resize_crop.pixel_rules == "openood"


def test_alpha_only_image_gets_background():
    black, white = Image.fromarray(DRAWING), np.dstack([0 * COLOR + 255, GRAY])
    palette = Image.fromarray(GRAY)
    palette.putpalette([0] * 768)
    palette.info["transparency"] = bytes(range(256))
    for image in (black, black.convert("LA"), palette, DRAWING):
        assert (np.asarray(load_image(image, RESIZE_CROP)) == 255 - GRAY[..., None]).all()
    assert (np.asarray(load_image(white, RESIZE_CROP)) == GRAY[..., None]).all()
    assert (np.asarray(load_image(np.dstack([COLOR, GRAY]), RESIZE_CROP)) == COLOR).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_load_image_accepts_float_tensor(dtype):
    tensor = (torch.tensor(COLOR).permute(2, 0, 1) / 255).to(dtype)
    assert (np.asarray(load_image(tensor, RESIZE_CROP)) == COLOR).all()


def test_saved_detector_keeps_pixel_rules(net, data_root, tmp_path):
    lists, images = data_root / "benchmark_imglist/cifar10", data_root / "images_classic"
    config = {"val": {"list": lists / "val_cifar10.txt", "images": images}, "num_classes": 10}
    path = tmp_path / "detector"
    fit_detector(net, config, "msp", pixel_range=4095, false_alarm_rate=0.1).save(path)
    detector = load_detector(path)
    assert detector(scale_pixels(GRAY, 0, 4095)) == detector(GRAY)
    assert detector(DRAWING) == detector(255 - GRAY)

    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata()["format_version"] == "3"
        settings = json.loads(file.metadata()["settings"])
    for key in ("pixel_range", "pixel_rules"):
        del settings["model"]["framing"][key]
    tensors, text = dict(sorted(safetensors.torch.load_file(path).items())), json.dumps(settings)
    header = {"format_version": "1", "settings": text}
    header["crc"] = str(compute_checksum(list(tensors.values()), text))
    safetensors.torch.save_file(tensors, tmp_path / "first", header)
    v1_detector = load_detector(tmp_path / "first")
    assert v1_detector(DRAWING) == v1_detector(0 * GRAY)
    assert v1_detector(Image.fromarray(scale_pixels(GRAY, 0, 65535, "int32"))) == v1_detector(GRAY)
