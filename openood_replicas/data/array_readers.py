"""Image sets stored as arrays (npz, MedMNIST, SVHN, the demo), and their covariate shifts."""

import hashlib
import io
import shutil
import zipfile
import zlib
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..errors import UserError, get_first_line, validate_choices
from ..files import write_atomically
from .download import compute_md5, download_file
from .images import OOD_LABEL, ImageSet
from .in_memory import validate_image_array

IN_MEMORY_BYTES = 256 << 20  # larger npz members are memory-mapped
MEDMNIST_SIZES = (28, 64, 128, 224)
_BLOCK_BYTES = 1 << 24


def read_npz(path: Path, split: str, cache_directory: Path) -> ImageSet:
    """Read `images` and `labels`, or MedMNIST's `<split>_images` and `<split>_labels`."""
    try:
        with zipfile.ZipFile(path) as archive:
            keys = [name.removesuffix(".npy") for name in archive.namelist()]
            prefix = "" if "images" in keys else f"{split}_"
            validate_choices(f"array in {path}", [f"{prefix}images"], keys)
            images = _read_member(archive, f"{prefix}images", cache_directory)
            labels = np.full(images.shape[:1], OOD_LABEL)
            if f"{prefix}labels" in keys:
                labels = _read_member(archive, f"{prefix}labels", cache_directory)
    except UserError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise UserError(f"{path} is not a valid npz file: {get_first_line(error)}.") from error
    images = validate_image_array(images, str(path))
    if labels.size != len(images) or labels.dtype.kind not in "iuf" or (labels % 1).any():
        # A multi-label set, such as ChestMNIST, is valid as OOD and is rejected as ID.
        return ImageSet.from_source(images)
    return ImageSet.from_source(images, labels.ravel())


def _read_member(archive: zipfile.ZipFile, key: str, cache_directory: Path) -> np.ndarray:
    """Read one array. A large one is extracted first, since NumPy cannot map a zip member."""
    info = archive.getinfo(f"{key}.npy")
    if info.file_size <= IN_MEMORY_BYTES:
        with archive.open(info) as member:
            return np.lib.format.read_array(member)
    path = cache_directory / "arrays" / f"{key}-{info.CRC:08x}-{info.file_size}.npy"
    if not path.is_file() or _compute_crc(path) != info.CRC:
        with (
            write_atomically(path) as temporary_path,
            archive.open(info) as member,
            temporary_path.open("wb") as file,
        ):
            shutil.copyfileobj(member, file, _BLOCK_BYTES)
    return np.load(path, mmap_mode="r")


def _compute_crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            crc = zlib.crc32(block, crc)
    return crc


def load_medmnist_catalog() -> dict[str, dict[str, Any]]:
    """Return the metadata of the 2D MedMNIST sets, by name."""
    from medmnist import INFO  # slow to import

    return {name: info for name, info in INFO.items() if not name.endswith("3d")}


def _get_size_suffix(size: int) -> str:
    if size not in MEDMNIST_SIZES:
        raise UserError(
            f"MedMNIST has the sizes {', '.join(map(str, MEDMNIST_SIZES))}, not {size}."
        )
    return "" if size == 28 else f"_{size}"


def get_medmnist_path(data_root: Path, name: str, size: int) -> Path:
    """Return the path of the MedMNIST set `name` at the resolution `size`."""
    validate_choices("MedMNIST set", [name], load_medmnist_catalog())
    return data_root / "medmnist" / f"{name}{_get_size_suffix(size)}.npz"


def download_medmnist(path: Path, name: str, size: int) -> None:
    """Download the MedMNIST set `name` at the resolution `size` to `path`."""
    info, suffix = load_medmnist_catalog()[name], _get_size_suffix(size)
    download_file(info[f"url{suffix}"], info[f"MD5{suffix}"], path)


def read_medmnist(path: Path, name: str, size: int, split: str, cache_directory: Path) -> ImageSet:
    """Read one split, and record whether `path` has the published checksum."""
    images = read_npz(path, split, cache_directory)
    if len(images) and (actual_size := len(images.source[0])) != size:
        raise UserError(f"{path} has images of {actual_size} px, but its name says {size}.")
    expected_md5 = load_medmnist_catalog()[name][f"MD5{_get_size_suffix(size)}"]
    return replace(images, official=compute_md5(path) == expected_md5)


def get_svhn_path(directory: Path, split: str) -> Path:
    """Return the file in `directory` that contains `split`."""
    return directory / ("test_32x32.mat" if split == "test" else "train_32x32.mat")


def download_svhn(path: Path) -> None:
    """Download the SVHN file with the name of `path`."""
    from torchvision.datasets import SVHN

    url, _, md5 = SVHN.split_list[path.name.partition("_")[0]]
    download_file(url, md5, path)


def read_svhn(path: Path, split: str) -> ImageSet:
    """Read one split. Every 50th image of the training file is a validation image."""
    from scipy.io import loadmat

    try:
        content = loadmat(path)
        pixels = np.ascontiguousarray(content["X"].transpose(3, 0, 1, 2))
        images = ImageSet.from_source(
            pixels, content["y"].ravel() % 10
        )  # the digit 0 has the label 10
    except Exception as error:  # SciPy's errors have no common base class
        raise UserError(f"{path} is not an SVHN file: {get_first_line(error)}.") from error
    is_validation = np.arange(len(images)) % 50 == 0
    return images if split == "test" else images.select_rows(is_validation == (split == "val"))


@cache
def load_demo_sets() -> dict[str, ImageSet]:
    """Return the demo's sets, from the samples in scikit-learn and scikit-image."""
    from skimage import data
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    digits = ImageSet.from_source(
        (pixels.reshape(-1, 8, 8) * 255 / 16).round().astype(np.uint8), labels
    )
    id_digits = digits.select_rows(labels < 6)
    fold = np.arange(len(id_digits)) % 10
    textures = np.stack([data.brick(), data.grass(), data.gravel()])
    tiles = textures.reshape(3, 8, 64, 8, 64).swapaxes(2, 3).reshape(-1, 64, 64)
    return {
        "train": id_digits.select_rows(fold < 6),
        "val": id_digits.select_rows((fold == 6) | (fold == 7)),
        "test": id_digits.select_rows(fold > 7),
        "digit_6": digits.select_rows(labels == 6),
        "digits_7_to_9": digits.select_rows(labels > 6),
        "textures": ImageSet.from_source(tiles),
        "faces": ImageSet.from_source((data.lfw_subset()[:100] * 255).round().astype(np.uint8)),
    }


def _shift_stain(pixels: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """Scale the hematoxylin and eosin concentrations, each by a factor from 0.71 to 1.41."""
    from skimage.color import hed_from_rgb, rgb_from_hed  # slow to import

    # `rgb2hed` clips negative concentrations, which changes colors even at a factor of 1.
    concentrations = -np.log((pixels + 1.0) / 256) @ hed_from_rgb
    concentrations[..., :2] *= 2 ** rng.uniform(-0.5, 0.5, 2)
    return 256 * np.exp(-concentrations @ rgb_from_hed) - 1


def _apply_blur(pixels: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """Blur with a sigma proportional to the image size, for equal effect at every resolution."""
    from scipy.ndimage import gaussian_filter

    sigma = rng.uniform(0.015, 0.025) * min(pixels.shape[:2])
    return gaussian_filter(pixels.astype(float), (sigma, sigma, 0))


def _compress_jpeg(pixels: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=rng.randint(50, 91))
    return np.asarray(Image.open(buffer))


SHIFTS = {"stain": _shift_stain, "blur": _apply_blur, "jpeg": _compress_jpeg}


@dataclass(frozen=True)
class _ShiftedArray:
    """The array of `original`, with each image shifted on access."""

    original: ImageSet
    shift: str
    seed: int

    def __len__(self) -> int:
        return len(self.original.source)

    def __getitem__(self, row: int) -> np.ndarray:
        pixels = np.asarray(Image.fromarray(np.asarray(self.original.source[row])).convert("RGB"))
        key = hashlib.sha256(f"{self.shift} {self.seed} ".encode() + pixels.tobytes()).digest()
        rng = np.random.RandomState(np.frombuffer(key, "<u4"))  # stable across NumPy versions
        return SHIFTS[self.shift](pixels, rng).round().clip(0, 255).astype(np.uint8)


def apply_shift(images: ImageSet, shift: str, seed: int) -> ImageSet:
    """Return `images` under `shift`, whose strength depends only on `seed` and the pixels."""
    source: Any = _ShiftedArray(images, shift, seed)
    return replace(images, source=source, hashes={})
