"""Every format of a set gives the same pixels, labels and class names."""

import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from openood_replicas import UserError
from openood_replicas.data.listing import list_image_files
from openood_replicas.data.preprocessing import ResizeCrop
from openood_replicas.data.sources import Source, Storage, open_image_set

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8)
TENSOR = torch.from_numpy(PIXELS).permute(0, 3, 1, 2)
LABELS = [0, 0, 1, 1]
NAMES = ["cat", "cat", "dog", "dog"]
PATHS = [f"set/{name}/{index}.png" for index, name in enumerate(NAMES)]


@pytest.fixture(autouse=True)
def image_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path, pixels in zip(PATHS, PIXELS, strict=True):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def write_table(name, row_format, header=""):
    rows = map(row_format.format, PATHS, LABELS, NAMES, strict=True)
    Path(name).write_text(header + "\n".join(rows), newline="")
    return name


def write_npz(images):
    np.savez("set.npz", images=images, labels=LABELS)
    return "set.npz"


class DictRows(list):
    """Rows and features as in a Hugging Face dataset."""

    def __init__(self):
        rows = zip(map(Image.fromarray, PIXELS), LABELS, strict=True)
        super().__init__({"img": image, "label": label} for image, label in rows)
        self.features = {"img": None, "label": SimpleNamespace(names=["cat", "dog"])}


NUMBERED_ENTRIES = {
    "list": lambda: write_table("set.txt", "{0} {1}"),
    "csv": lambda: write_table("set.csv", "{0},{1}", "image,label\n"),
    "csv_of_floats": lambda: write_table("set.csv", "{0},{1}.0"),
    "csv_of_exponents": lambda: write_table("set.csv", "{0},{1:e}"),
    "npz": lambda: write_npz(PIXELS),
    "npz_nchw": lambda: write_npz(TENSOR.numpy()),
    "array": lambda: (PIXELS, LABELS),
    "array_in_list": lambda: [PIXELS, np.array(LABELS)[:, None]],
    "tensor": lambda: (TENSOR, torch.tensor(LABELS)),
    "paths_and_labels": lambda: (PATHS, LABELS),
    "path_items": lambda: list(zip(map(Path, PATHS), LABELS, strict=True)),
    "tensor_dataset": lambda: TensorDataset(TENSOR, torch.tensor(LABELS)),
}
NAMED_ENTRIES = {
    "directory": lambda: "set",
    "csv_of_names": lambda: write_table("set.csv", "{2},x,{0}", "Class,note,File Name\n"),
    "csv_without_header": lambda: write_table("set.csv", "{0},{2}"),
    "csv_with_other_header": lambda: write_table("set.csv", "{0},{2}", "Foto,Tier\n"),
    "csv_with_title": lambda: write_table("set.csv", "{0} ; {2};\r\n", "a, b\n\nimage;label;\n"),
    "tsv": lambda: write_table("set.tsv", '"{0}"\t{2}', "\ufeffpath\tspecies\n"),
    "array_and_names": lambda: (PIXELS, NAMES),
    "path_items_of_names": lambda: tuple(zip(PATHS, NAMES, strict=True)),
    "image_folder": lambda: ImageFolder("set"),
    "subset": lambda: Subset(ImageFolder("set", transforms.ToTensor()), range(4)),
    "dict_rows": DictRows,
    "data_frame": lambda: pd.DataFrame({"path": PATHS, "label": NAMES}, index=[9, 8, 7, 6]),
}
ENTRIES = NUMBERED_ENTRIES | NAMED_ENTRIES


def parse_source(entry):
    return Source.parse(entry, "test", Path(), Storage(Path(), Path(), 28))


@pytest.mark.parametrize("name", ENTRIES)
def test_open_image_set_reads_format(name):
    entry = ENTRIES[name]()
    for labeled, expected in ((True, LABELS), (False, [-1] * 4)):
        actual = pickle.loads(pickle.dumps(open_image_set(entry, labeled=labeled)))
        assert torch.equal(actual.load_pixels(ResizeCrop(8, 8)), TENSOR)
        assert actual.labels.tolist() == expected
        assert len(set(actual.hash_files())) == 4
    source = parse_source(entry)
    assert source.exists()
    assert source.list_class_names() == (["cat", "dog"] if name in NAMED_ENTRIES else None)


@pytest.mark.parametrize("name", NAMED_ENTRIES)
def test_open_image_set_maps_labels_by_name(name):
    entry = ENTRIES[name]()
    actual = open_image_set(entry, labeled=True, class_names=["Dog", "elk", "cat"])
    assert actual.labels.tolist() == [2, 2, 0, 0]
    with pytest.raises(UserError, match=r"'dog'\. Did you mean 'dogs'"):
        open_image_set(entry, labeled=True, class_names=["cat", "dogs"])


@pytest.mark.parametrize(
    "create_entry",
    [
        lambda: PATHS,
        lambda: np.array(PATHS),
        lambda: PIXELS,
        lambda: list(PIXELS),
        lambda: write_table("set.txt", "{0}"),
        lambda: write_table("set.csv", "{0}", "image\n"),
    ],
)
def test_open_image_set_needs_labels_only_if_labeled(create_entry):
    assert torch.equal(open_image_set(create_entry()).load_pixels(ResizeCrop(8, 8)), TENSOR)
    with pytest.raises(UserError, match="label"):
        open_image_set(create_entry(), labeled=True)


def test_open_image_set_matches_csv_numbers_with_numeric_class_names():
    entry = NUMBERED_ENTRIES["csv"]()
    actual = open_image_set(entry, labeled=True, class_names=["1", "0"])
    assert actual.labels.tolist() == [1, 1, 0, 0]
    assert open_image_set(entry, labeled=True, class_names=["1", "2"]).labels.tolist() == LABELS


def test_open_image_set_applies_target_transform():
    dataset = ImageFolder("set", target_transform=lambda label: 1 - label)
    assert open_image_set(dataset, labeled=True).labels.tolist() == [1, 1, 0, 0]


def test_source_selects_classes_of_dataset():
    source = parse_source({"dataset": ImageFolder("set"), "classes": [1]})
    actual = source.open(1, source.list_class_names())
    assert source.list_class_names() == ["dog"]
    assert (actual.rows.tolist(), actual.labels.tolist()) == ([2, 3], [0, 0])


@pytest.mark.parametrize(
    ("create_entry", "expected"),
    [
        (lambda: "missing.csv", "missing.csv does not exist"),
        (lambda: [], "in-memory dataset contains no images"),
        (lambda: ["missing.png"], "missing.png does not exist"),
        (lambda: (PIXELS / 255, LABELS), r"float64 images of shape \(4, 8, 8, 3\)"),
        (lambda: PIXELS[0], r"shape \(8, 8, 3\)"),
        (lambda: (PIXELS, LABELS[:3]), r"4 images and labels of shape \(3,\)"),
        (lambda: (PIXELS, [0, 0.5, 1, 1]), "fractional"),
        (lambda: (PIXELS, ["cat", "Cat", "dog", "dog"]), "'Cat' and 'cat'"),
        (lambda: (PIXELS, ["cat", "cat.", "dog", "dog"]), "one spelling"),
        (lambda: (PIXELS, ["cat", None, "dog", "dog"]), "missing value"),
        (lambda: (PIXELS, ["0", "1", "1", "#DIV/0!"]), "'#DIV/0!' among integers"),
        (lambda: TensorDataset(TENSOR / 127.5 - 1), "Remove any Normalize"),
        (lambda: ImageFolder("set", transforms.ColorJitter(0.9)), "random transforms"),
        (lambda: DataLoader(PIXELS), "of type DataLoader"),
        (lambda: {"train": PIXELS, "test": PIXELS}, "got train, test"),
        (lambda: [{"photo": PIXELS[0]}], "keys photo"),
        (lambda: write_table("set.csv", "{0},{1},{2}"), "needs a header row"),
        (lambda: write_table("set.csv", "{0},", "image,label\n"), "line 2: .* has no value"),
        (lambda: write_table("set.csv", "x{0},{1}", "image,label\n"), "line 2: the image .*xset"),
    ],
)
def test_open_image_set_names_cause_of_error(create_entry, expected):
    with pytest.raises(UserError, match=expected) as error:
        open_image_set(create_entry(), labeled=True)
    assert len(str(error.value)) < 250


def test_list_image_files_reports_unknown_suffixes(caplog):
    for path, name in zip(PATHS[1:], ["IM0001", "slide.svs", "scan.dicom"], strict=True):
        Path(path).rename(f"set/{name}")
    Path("set/Thumbs.db").touch()
    actual = [Path(path).name for path in list_image_files(Path("set"))]
    assert actual == ["IM0001", "0.png"]
    [message] = caplog.messages
    assert "Skipping 2 " in message
    assert "scan.dicom" in message
