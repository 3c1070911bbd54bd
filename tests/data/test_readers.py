"""Readers of image files, list files, directories and npz files."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile
from scipy.io import savemat
from torchvision import transforms

from openood_replicas import UserError
from openood_replicas.config.yaml_files import list_builtin_configs, read_yaml, resolve_references
from openood_replicas.data import array_readers
from openood_replicas.data.benchmark import load_benchmark
from openood_replicas.data.images import ImageSet
from openood_replicas.data.listing import iter_list_entries, read_list
from openood_replicas.data.preprocessing import Normalization, ResizeCrop

RNG = np.random.default_rng(0)
GRAY = RNG.integers(0, 256, (12, 12), np.uint8)


@pytest.mark.parametrize("shape", [(32, 32), (28, 28), (301, 200), (97, 333), (35, 32), (5, 9)])
@pytest.mark.parametrize(("pre_size", "size"), [(32, 32), (256, 224)])
def test_resize_crop_matches_torchvision(shape, pre_size, size):
    array = RNG.integers(0, 256, (*shape, 3), np.uint8)
    mean, std = (0.49, 0.48, 0.44), (0.24, 0.25, 0.26)
    steps = [transforms.Resize(pre_size), transforms.CenterCrop(size), transforms.ToTensor()]
    expected = transforms.Compose([*steps, transforms.Normalize(mean, std)])(Image.fromarray(array))
    pixels, normalization = (
        ImageSet.from_source(array[None]).load_pixels(ResizeCrop(pre_size, size)),
        Normalization(mean, std),
    )
    assert torch.equal(normalization(pixels)[0], expected)
    assert torch.equal(normalization.denormalize(expected[None]), pixels)


def save_rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GRAY)).save(path, exif=exif)


SAVERS = {
    "gray.PNG": lambda p: Image.fromarray(GRAY).save(p),
    "palette.gif": lambda p: Image.fromarray(GRAY).convert("P").save(p),
    "alpha.png": lambda p: Image.fromarray(GRAY).convert("RGBA").save(p),
    "cmyk.tif": lambda p: Image.fromarray(GRAY).convert("CMYK").save(p),
    "deep.png": lambda p: Image.fromarray(GRAY.astype(np.uint16) * 257).save(p),
    "deep.tiff": lambda p: Image.fromarray(GRAY.astype(np.uint16) * 257).save(p),
    "lossless.webp": lambda p: Image.fromarray(GRAY).save(p, lossless=True),
    "rotated.png": save_rotated,
}


@pytest.mark.parametrize("name", SAVERS)
def test_load_pixels_reads_format(name, tmp_path):
    SAVERS[name](tmp_path / name)
    pixels = ImageSet.from_source([str(tmp_path / name)]).load_pixels(ResizeCrop(12, 12))
    assert (pixels.numpy() == GRAY).all()


def test_load_pixels_rejects_truncated_image(tmp_path, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # as importing OpenOOD does
    Image.fromarray(GRAY).save(path := tmp_path / "truncated.png")
    path.write_bytes(path.read_bytes()[:-60])
    with pytest.raises(UserError, match=r"truncated\.png"):
        ImageSet.from_source([str(path)]).load_pixels(ResizeCrop(12, 12))


# `from_regex` and `text` would first build hypothesis's Unicode tables, which takes seconds.
FILE_NAMES = st.builds(
    lambda first, rest: f"{first}{''.join(rest)}.png",
    st.sampled_from("aé1"),
    st.lists(st.sampled_from("a é1/."), max_size=9),
)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    st.lists(st.tuples(FILE_NAMES, st.integers(-1, 999))),
    st.sampled_from(["\n", "\r\n", "\r", "  \n\n"]),
    st.sampled_from([" ", "\t", "   "]),
    st.sampled_from(["/", "\\"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_list_entries_ignore_whitespace_and_encoding(
    tmp_path_factory, entries, newline, separator, slash, encoding
):
    path = tmp_path_factory.getbasetemp() / "list.txt"
    lines = [f"{name.replace('/', slash)}{separator}{label}" for name, label in entries]
    path.write_bytes(newline.join(lines).encode(encoding))
    assert [entry[1:] for entry in iter_list_entries(path)] == entries


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a.png", "expected `path label`"),
        ("a.png 3", "the label 3"),
        ("b.png 0", "the image .*b.png"),
    ],
)
def test_read_list_names_invalid_line(tmp_path, line, message):
    (tmp_path / "a.png").touch()
    (tmp_path / "list.txt").write_text(f"a.png 0\n\n{line}\n")
    with pytest.raises(UserError, match=rf"list\.txt, line 3: {message}"):
        read_list(tmp_path / "list.txt", tmp_path, 3)


def test_directory_labels_ignore_hidden_files(tmp_path):
    for name in ("train/cat/1.png", "train/dog/1.PNG", "train/elk/1.png", "test/elk/deep/1.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        Image.fromarray(GRAY).save(tmp_path / name)
    for name in ("train/.DS_Store", "train/cat/._1.png", "train/cat/Thumbs.db"):
        (tmp_path / name).touch()
    (tmp_path / "empty").mkdir()
    config = {"train": tmp_path / "train", "test": tmp_path / "test"}
    benchmark = load_benchmark(config)
    assert (benchmark.train.labels.tolist(), benchmark.test.labels.tolist()) == ([0, 1, 2], [2])
    with pytest.raises(UserError, match="empty contains no images"):
        load_benchmark(config | {"far": {"x": tmp_path / "empty"}})
    (tmp_path / "test/elk").rename(tmp_path / "test/Elk")
    assert load_benchmark(config).test.labels.tolist() == [2]
    (tmp_path / "test/Elk").rename(tmp_path / "test/elks")
    with pytest.raises(UserError, match="Did you mean 'elk'"):
        load_benchmark(config)


@pytest.mark.parametrize("limit", [0, 10**6])
@pytest.mark.parametrize("channels", [(), (1,), (3,)])
@pytest.mark.parametrize("labels", [[2, 0], [[2], [0]]])
def test_read_npz_accepts_layout(tmp_path, monkeypatch, limit, channels, labels):
    monkeypatch.setattr(array_readers, "IN_MEMORY_BYTES", limit)
    images = np.broadcast_to(GRAY[..., None] if channels else GRAY, (2, 12, 12, *channels))
    np.savez_compressed(tmp_path / "set.npz", images=images, labels=labels)
    for _ in range(2):
        actual = array_readers.read_npz(tmp_path / "set.npz", "test", tmp_path)
        assert isinstance(actual.source, np.memmap) == (limit == 0)
        assert (actual.load_pixels(ResizeCrop(12, 12)).numpy() == GRAY).all()
        assert actual.labels.tolist() == [2, 0]
        for extracted_path in tmp_path.glob("arrays/*"):  # corruption must be detected
            extracted_path.write_bytes(extracted_path.read_bytes()[:-1] + b"\x07")


def test_read_npz_rejects_truncated_file(tmp_path):
    np.savez(path := tmp_path / "set.npz", images=GRAY[None])
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(UserError, match="not a valid npz"):
        array_readers.read_npz(path, "test", tmp_path)


def test_read_svhn_maps_label_ten_to_zero(tmp_path):
    (tmp_path / "svhn").mkdir()
    content = {"X": RNG.integers(0, 256, (32, 32, 3, 100), np.uint8), "y": np.arange(100) % 10 + 1}
    savemat(tmp_path / "svhn/train_32x32.mat", content)
    benchmark = load_benchmark("svhn", tmp_path, only=["train", "val"])
    assert (len(benchmark.train), len(benchmark.val), benchmark.train.labels[8]) == (98, 2, 0)
    assert (
        benchmark.val.load_pixels(benchmark.resize_crop)[1, 2].numpy() == content["X"][:, :, 2, 50]
    ).all()


def test_read_yaml_resolves_references_and_rejects_duplicates(tmp_path):
    text = "a: {lr: 1e-3}\r\nb: '@{a.lr}'\r\nc: \"x_'@{b}'\"\r\n"
    (path := tmp_path / "c.yml").write_bytes(text.encode("utf-8-sig"))
    config = read_yaml(path)
    assert resolve_references(config, config) == {"a": {"lr": 0.001}, "b": 0.001, "c": "x_0.001"}
    path.write_text("far: {a: x}\nfar: {b: y}\n")
    with pytest.raises(UserError, match=r"line 2.*'far' is repeated"):
        read_yaml(path)


@pytest.mark.parametrize("name", list_builtin_configs("benchmarks"))
def test_builtin_benchmark_is_complete(name, tmp_path):
    benchmark = load_benchmark(name, tmp_path, only=())
    assert (
        benchmark.resize_crop
        and benchmark.normalization
        and benchmark.augment in list_builtin_configs("recipes")
    )


@pytest.mark.parametrize(("size", "resolution"), [(None, 28), (32, 28), (64, 64)])
def test_medmnist_benchmark_sets_source_size(size, resolution):
    config = {"num_classes": 9, "test": {"medmnist": "pathmnist"}}
    assert load_benchmark(config, size=size, only=()).resize_crop.source_size == resolution


def test_class_names_fall_back_to_test_directory(tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / "test" / name).mkdir(parents=True)
        Image.fromarray(GRAY).save(tmp_path / "test" / name / "1.png")
    config = {"base": tmp_path, "train": "train", "test": "test"}
    assert load_benchmark(config, only=["test"]).test.labels.tolist() == [0, 1]


def test_load_pixels_reads_heic(tmp_path):
    pytest.importorskip("pillow_heif")
    Image.new("RGB", (64, 64), (200, 100, 50)).save(path := tmp_path / "photo.heic")
    actual = ImageSet.from_source([str(path)]).load_pixels(ResizeCrop(8, 8))[0, :, 4, 4]
    assert actual.tolist() == pytest.approx([200, 100, 50], abs=3)


def test_resize_crop_from_record_defaults_to_v1():
    fields = {"pre_size": 8, "image_size": 8}
    assert ResizeCrop(**fields).pixel_rules == "v2"
    assert ResizeCrop.from_record(fields).pixel_rules == "v1"
    assert ResizeCrop.from_record(fields | {"pixel_rules": "v2"}).pixel_rules == "v2"


def test_normalization_tensors_are_reusable_after_inference_mode():
    normalization = Normalization(0.123, 0.456)
    with torch.inference_mode():
        inputs = normalization(torch.full((1, 3, 2, 2), 7, dtype=torch.uint8))
    assert (normalization.denormalize(inputs.clone().requires_grad_()) == 7).all()
    with pytest.raises(UserError, match="not normalized with"):
        normalization.denormalize(inputs + 9)
