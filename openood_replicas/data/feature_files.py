"""Validation, reading and writing of a directory of feature arrays."""

import json
import logging
import pickle
import re
import tempfile
import zipfile
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import count, takewhile
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
import safetensors.torch
import torch

from ..errors import UserError, get_first_line
from ..files import check_output_directory

log = logging.getLogger(__name__)
Arrays = dict[str, np.ndarray]
FORMAT_VERSION = 1
MANIFEST = "features.json"
SINGLE_SETS, SET_GROUPS = ("train", "val", "test", "ood_val"), ("csid", "near", "far")
_OUTPUT_KEY = re.compile(r"(replica_)?(features|logits|stage\d+)")
_OPENOOD_KEYS = {"feat_list": "features", "label_list": "labels"}
_ARRAY_FILE_NAME = re.compile(r"(.+?)[_.-]((?:replica_)?(?:features|logits)|labels|paths)")
_LABEL_FILE_NAME = re.compile(r"label|target|(^|[_.-])y($|[_.-])", re.IGNORECASE)
_ARRAY_SUFFIXES = (".npy", ".npz", ".safetensors", ".pt", ".pth")
_METADATA_SUFFIXES = ("", ".db", ".ini", ".json", ".log", ".md", ".yaml", ".yml")
_READ_ERRORS = (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


def get_output_names(stage_count: int) -> list[str]:
    """Return the array keys in the order of `Outputs.tensors`."""
    return ["logits", "features", *(f"stage{index}" for index in range(stage_count))]


def count_stages(arrays: Arrays) -> int:
    """Return the number of consecutive keys `stage0`, `stage1`, ... in `arrays`."""
    return len(list(takewhile(lambda index: f"stage{index}" in arrays, count())))


def is_ood(name: str) -> bool:
    """Return whether `name`, such as `far/svhn`, is an OOD set."""
    return name.partition("/")[0] in ("ood_val", "near", "far")


def as_array(value: Any, description: str) -> np.ndarray:
    """Convert `value` to NumPy, without a copy if NumPy has its dtype."""
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise UserError(f"{description} are not one array. Concatenate the batches.") from error


def as_numbers(value: Any, description: str, *axes: str) -> np.ndarray:
    """Convert `value` to a non-empty numeric array with one dimension for each of `axes`."""
    array = as_array(value, description)
    if array.shape[len(axes) :] == (1, 1):  # a CNN's pooled feature maps
        array = array[..., 0, 0]
    if array.dtype.kind not in "fiu" or array.ndim != len(axes) or not array.size:
        raise UserError(
            f"{description} must be numbers of shape ({', '.join(axes)}), not {array.dtype} of "
            f"shape {array.shape}."
        )
    return array


def validate_feature_set(name: str, content: Any) -> Arrays:
    """Return the validated arrays of the set `name`, from a mapping or the features alone."""
    if isinstance(content, tuple):
        raise UserError(f'Name the arrays of {name}, as in {{"features": x, "labels": y}}.')
    arrays, unknown_keys = {}, []
    for key, value in _get_named_arrays(content).items():
        description = f"The {key} of {name}"
        if match := _OUTPUT_KEY.fullmatch(key):
            axes = ["images", "replicas"] if match[1] else ["images"]
            if match[2] == "logits":
                logits = as_numbers(value, description, *axes, "classes")
                arrays[key] = _validate_logits(logits, description, is_ood(name))
            else:
                arrays[key] = as_numbers(value, description, *axes, "channels")
        elif key not in ("labels", "paths"):
            unknown_keys.append(key)
        elif key == "paths" or not is_ood(name):
            arrays[key] = _convert_to_vector(value, description)
    _check_keys(name, arrays, unknown_keys)
    first_key = "features" if "features" in arrays else "logits"
    for key, array in arrays.items():
        if len(array) != len(arrays[first_key]):
            raise UserError(
                f"{name} has {len(arrays[first_key]):,} rows of {first_key} and {len(array):,} of "
                f"{key}. Each array needs one row for each image."
            )
    return arrays


def _get_named_arrays(content: Any) -> dict[str, Any]:
    """Return the values of `content` that are not None, with OpenOOD's keys translated."""
    if not isinstance(content, Mapping):
        return {"features": content}
    arrays = {str(key): value for key, value in content.items() if value is not None}
    for openood_key, key in _OPENOOD_KEYS.items():
        if openood_key in arrays and key not in arrays:
            arrays[key] = arrays.pop(openood_key)
    return arrays


def _validate_logits(logits: np.ndarray, description: str, is_ood_set: bool) -> np.ndarray:
    """Reject normalized outputs, and convert one sigmoid logit z to (-z/2, z/2)."""
    rows = logits[:256].reshape(-1, logits.shape[-1]).astype(float)
    # Logits can pass for normalized by chance in a few rows, but not in many.
    has_many_rows = len(rows) >= 16
    tolerance = 1e-2 if has_many_rows else 1e-6  # the former admits bfloat16's rounding
    is_in_unit_range = rows.min() >= 0 and rows.max() <= 1
    activation = None
    if rows.shape[1] == 1:
        if is_in_unit_range and has_many_rows and np.ptp(rows) and not is_ood_set:
            activation = "sigmoid"
    elif is_in_unit_range and np.allclose(rows.sum(1), 1, rtol=0, atol=tolerance):
        activation = "softmax"
    elif rows.max() <= 0 and np.allclose(np.exp(rows).sum(1), 1, rtol=0, atol=tolerance):
        activation = "log-softmax"
    if activation:
        raise UserError(
            f"{description} are {activation} outputs, not logits. Save the network's outputs "
            f"before the {activation}."
        )
    return np.concatenate([logits / -2, logits / 2], -1) if rows.shape[1] == 1 else logits


def _convert_to_vector(value: Any, description: str) -> np.ndarray:
    array = as_array(value, description)
    if not array.ndim or array.shape[1:] not in ((), (1,)):
        raise UserError(
            f"{description} must be one value for each image, not of shape {array.shape}."
        )
    return array.reshape(-1).astype(str if array.dtype.kind in "OS" else array.dtype, copy=False)


def _check_keys(name: str, arrays: Arrays, unknown_keys: list[str]) -> None:
    # An ID set's unknown array may be its labels, and a fit without them is a different method.
    may_lack_labels = unknown_keys and "labels" not in arrays and not is_ood(name)
    if may_lack_labels or not arrays.keys() & {"features", "logits"}:
        raise UserError(
            f"{name} holds {', '.join(unknown_keys) or 'no features or logits'}. Name its arrays "
            "features, labels, logits and paths."
        )
    if unknown_keys:
        log.warning(f"Skipping these arrays of {name}: {', '.join(unknown_keys)}.")
    if sum(key.startswith("stage") for key in arrays) != count_stages(arrays):
        raise UserError(f"Number the stages of {name} from stage0 on, without a gap.")


def check_consistent_arrays(sets: Mapping[str, Arrays]) -> None:
    """Raise `UserError` unless all `sets` and their replicas have the same outputs and widths."""

    def get_widths(arrays: Arrays, prefix: str) -> list[str]:
        keys = (key for key in get_output_names(count_stages(arrays)) if prefix + key in arrays)
        return [f"{key} of width {arrays[prefix + key].shape[-1]}" for key in keys]

    first_name = next(iter(sets))
    expected = get_widths(sets[first_name], "")
    for name, arrays in sets.items():
        for prefix, description in (("", name), ("replica_", f"each replica in {name}")):
            if (actual := get_widths(arrays, prefix)) and actual != expected:
                raise UserError(
                    f"{first_name} has {', '.join(expected)}, and {description} has "
                    f"{', '.join(actual)}.\nAll need the same arrays, from the same network."
                )
        if len({array.shape[1] for array in arrays.values() if array.ndim == 3}) > 1:
            raise UserError(f"The replica arrays of {name} have different numbers of replicas.")


def read_manifest(directory: Path) -> dict[str, Any]:
    """Return the metadata that `extract` wrote, or an empty dict for other arrays."""
    if not (path := directory / MANIFEST).exists():
        return {}
    types = {"job": dict, "run": dict, "replicas": dict, "warnings": list, "follows_data": bool}
    try:
        manifest = json.loads(path.read_bytes())
        is_newer = manifest["format_version"] > FORMAT_VERSION
        if not (is_newer or all(isinstance(manifest[key], types[key]) for key in types)):
            raise TypeError
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is not as `extract` wrote it. Extract again, or move it out of the directory."
        ) from error
    if is_newer:
        raise UserError(f"{directory} is from a newer release. Upgrade the package.")
    return manifest


def read_feature_directory(directory: Path) -> dict[str, Any]:
    """Return the arrays of each set and of `head`. All but npz files are memory-mapped."""
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory. Name one with test.npz, far/ and so on.")
    names = (*SINGLE_SETS, *SET_GROUPS, "head")
    paths: dict[str, Path] = {}
    skipped_paths = []
    for name, path in _list_entries(directory, names).items():
        if name in SET_GROUPS and path.is_dir():
            members = _list_entries(path)
            if members.keys() & {"features", "logits"}:
                raise UserError(f"{path} needs a file or a directory per set, as {name}/svhn/.")
            paths |= {f"{name}/{member}": file for member, file in members.items()}
        elif _split_name(name, path)[0] in names:
            paths[name] = path
        else:
            skipped_paths.append(path)
    sets = _read_sets(paths)
    for path in skipped_paths:
        if _LABEL_FILE_NAME.search(path.stem) and "labels" not in sets.get("train", ["labels"]):
            raise UserError(f"train has no labels. If {path} has them, rename it to train_labels.")
        log.warning(
            f"Skipping {path}. An OOD set belongs in near/ or far/, and the other sets are "
            f"{', '.join(SINGLE_SETS)}."
        )
    return sets


def _split_name(name: str, path: Path) -> tuple[str, str | None]:
    """Return `(set name, array key)` for a file such as `train_labels.npy`, or `(name, None)`."""
    match = _ARRAY_FILE_NAME.fullmatch(name) if path.is_file() else None
    return (match[1], match[2]) if match else (name, None)


def _read_sets(paths: Mapping[str, Path]) -> dict[str, dict[str, Any]]:
    """Read each path, and merge the files that contain one array of a set into that set."""
    sets: dict[str, dict[str, Any]] = {}
    for name, path in paths.items():
        content = _read_arrays(path)
        set_name, key = _split_name(name, path)
        if isinstance(content, Mapping) and list(content) == ["arr_0"]:  # np.savez(path, array)
            content = content["arr_0"]
        if key and not isinstance(content, Mapping):
            content = {key: content}
        elif "/" in name and "features" in _get_named_arrays(content):  # a complete set
            set_name = name
        arrays, new_arrays = sets.setdefault(set_name, {}), _get_named_arrays(content)
        if duplicates := arrays.keys() & new_arrays.keys():
            raise UserError(f"{set_name} has {min(duplicates)} in {path} and in another file.")
        arrays |= new_arrays
    return sets


def _list_entries(directory: Path, expected_names: Container[str] | None = None) -> dict[str, Path]:
    """Return the subdirectories and array files by name, and report every other file.

    An unsupported file is an error if its name is in `expected_names` (by default, any name),
    since skipping a set or its labels would change the results.
    """
    entries: dict[str, Path] = {}
    unsupported_paths = []
    for path in sorted(directory.iterdir()):
        if path.name.startswith(".") or path.name == MANIFEST:
            continue
        if path.is_dir() or path.suffix.lower() in _ARRAY_SUFFIXES:
            name = unquote(path.name if path.is_dir() else path.stem, errors="surrogateescape")
            if entries.setdefault(name, path) != path:
                raise UserError(f"{entries[name]} and {path} have the same name. Keep one.")
        else:
            unsupported_paths.append(path)
    for path in unsupported_paths:
        is_expected = expected_names is None or _split_name(path.stem, path)[0] in expected_names
        is_metadata = path.suffix.lower() in _METADATA_SUFFIXES or path.stem.upper() == "README"
        if is_expected and not is_metadata and path.stem not in entries:
            raise UserError(
                f"Cannot read {path}: the formats are {', '.join(_ARRAY_SUFFIXES)} (no pickle or "
                "text).\nSave it with np.save or np.savez, or move it out of the directory."
            )
        log.warning(f"Skipping {path}, which is not one of {', '.join(_ARRAY_SUFFIXES)}.")
    return entries


def _read_arrays(path: Path) -> Any:
    if path.is_dir():
        entries = _list_entries(path, ("features", "logits", "labels", "weight", "bias"))
        return {name: _read_arrays(file) for name, file in entries.items() if file.is_file()}
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        if path.suffix.lower() in (".pt", ".pth"):
            return torch.load(path, "cpu", weights_only=True, mmap=True)
        if isinstance(content := np.load(path, mmap_mode="r"), np.ndarray):
            return content
        with content:
            return dict(content)
    except (*_READ_ERRORS, pickle.UnpicklingError, safetensors.SafetensorError) as error:
        if "object" in str(error).lower() or isinstance(error, pickle.UnpicklingError):
            raise UserError(
                f"{path} holds Python objects, whose loading could run code. Save plain arrays, "
                "with np.savez(FILE, features=..., labels=...), and text with .astype(str)."
            ) from error
        raise UserError(f"Cannot read the arrays in {path}: {get_first_line(error)}.") from error


def get_set_directory(name: str) -> Path:
    """Return the relative directory of the set `name`, with unsafe characters percent-encoded."""
    group, _, member = name.partition("/")
    member = quote(member, " ", errors="surrogateescape")
    return Path(group, "%2E" + member[1:] if member.startswith(".") else member)


def write_arrays(
    directory: Path, row_count: int, batches: Iterable[Mapping[str, np.ndarray]]
) -> None:
    """Stream `batches` into one npy file of `row_count` rows for each key."""
    directory.mkdir(parents=True, exist_ok=True)
    files: dict[str, Any] = {}
    with ExitStack() as stack:
        for batch in batches:
            for key, rows in batch.items():
                if key not in files:
                    files[key] = stack.enter_context((directory / f"{key}.npy").open("wb"))
                    shape = (row_count, *rows.shape[1:])
                    header = {"descr": rows.dtype.str, "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(files[key], header)
                files[key].write(np.ascontiguousarray(rows).data)


@contextmanager
def write_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, whose content moves to `directory` if the block succeeds.

    It is a subdirectory, since `directory` may be a mount point, which a rename cannot replace.
    """
    with tempfile.TemporaryDirectory(".partial", ".", directory) as temporary_directory:
        yield Path(temporary_directory)
        # `test` moves last, so that a reader rejects a partly moved directory.
        paths = sorted(Path(temporary_directory).iterdir(), key=lambda path: path.name == "test")
        if paths:  # under torchrun, only one process writes
            check_output_directory(directory, require_empty=True)
        for path in paths:
            path.rename(directory / path.name)
