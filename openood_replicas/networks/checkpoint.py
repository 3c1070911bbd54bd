"""Strict loading of checkpoints and their records, without running code from them."""

import argparse
import hashlib
import json
import logging
import re
import warnings
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from ..config.yaml_files import list_builtin_configs
from ..data.preprocessing import Normalization, ResizeCrop
from ..errors import UserError, validate_choices, validate_types
from ..files import write_json
from .base import Network, build_network, list_architectures
from .legacy_format import (
    IGNORED_GLOBALS,
    ForbiddenGlobalError,
    IgnoredValue,
    read_legacy_checkpoint,
)
from .run_config import RUN_CONFIG_NAME, read_run_config
from .state_dicts import Weights as Weights
from .state_dicts import (
    adapt_input_channels,
    find_head_name,
    list_key_mismatches,
    list_shape_mismatches,
    rename_keys,
    select_state_dict,
)

RECORD_VERSION = 1
_LARGE_ARCHITECTURES = ("resnet50", "swin", "vit", "regnet")
# Types that training scripts save beside the weights.
_SAFE_GLOBALS: list[Any] = [
    argparse.Namespace,
    type(Path()),
    *((IgnoredValue, name) for name in IGNORED_GLOBALS),
]


def read_checkpoint_file(path: Path) -> dict[str, Any]:
    """Return the dict in a safetensors or torch file, or an empty dict for any other content."""
    if not path.is_file():
        raise UserError(f"The checkpoint {path} does not exist.")
    with path.open("rb") as file:
        header = file.read(512)
    if header.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise UserError(f"{path} is a web page, not a checkpoint. Download it again.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        if header.startswith(b"PK"):
            header = _verify_archive(path)
            with torch.serialization.safe_globals(_SAFE_GLOBALS), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected pickle protocol")
                content = torch.load(path, map_location="cpu", weights_only=True)
        else:
            content = read_legacy_checkpoint(path)
    except Exception as error:  # the three readers raise many exception types
        if reason := _describe_unsafe_content(error, header):
            raise UserError(
                f"{path} {reason}. If you trust it, load it yourself and save its weights with "
                "torch.save(model.state_dict(), path)."
            ) from error
        raise UserError(f"{path} is damaged or is not a checkpoint. Copy it again.") from error
    return content if isinstance(content, dict) else {}


def _describe_unsafe_content(error: Exception, header: bytes) -> str | None:
    """Return why the pickle that starts with `header` is unsafe, or None if it is damaged."""
    if header[257:262] == b"ustar":
        return "is a tar archive, as the first versions of torch wrote, which could run code"
    is_forbidden = isinstance(error, ForbiddenGlobalError) and header.startswith(b"\x80")
    if is_forbidden or "GLOBAL" in str(error) or "TorchScript" in str(error):
        return "holds pickled Python objects, which could run code"
    if header[:2] in (b"\x80\x03", b"\x80\x04", b"\x80\x05") and "Unsupported op" in str(error):
        return f"is in pickle protocol {header[1]}, which torch cannot read safely"
    return None


def _verify_archive(path: Path) -> bytes:
    """Check each member's CRC, which torch writes but does not check, and return the pickle."""
    pickle_bytes = b""
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.filename.endswith("/constants.pkl"):
                raise ValueError("TorchScript")
            if member.CRC:  # 0 if it was saved without checksums
                content = archive.read(member)
                if member.filename.endswith("/data.pkl"):
                    pickle_bytes = content
    return pickle_bytes


def read_weights(path: Path, key: str | None = None) -> Weights:
    """Return the state_dict under `key` in the checkpoint at `path`, or its default one."""
    return select_state_dict(read_checkpoint_file(path), key, path)


def _reject_mismatches(mismatches: list[str], arch: str, origin: object) -> None:
    if not mismatches:
        return
    suffix = f", and {len(mismatches) - 3} more" if len(mismatches) > 3 else ""
    message = f"{origin} does not fit {arch}: {'; '.join(mismatches[:3])}{suffix}."
    if isinstance(origin, Path) and read_run_config(origin).get("arch") == arch:
        message += (
            f" {origin.with_name(RUN_CONFIG_NAME)} names that network. If that is wrong, give "
            "--arch. If a method such as godin added layers in training, name it as "
            "--postprocessor."
        )
    raise UserError(message)


def load_weights_strictly(network: nn.Module, weights: Weights, arch: str, origin: object) -> None:
    """Load `weights` into `network`. Errors name the architecture `arch` and the file `origin`."""
    weights = rename_keys(network, weights)
    _reject_mismatches(list_key_mismatches(network, weights), arch, origin)
    adapt_input_channels(network, weights)
    _reject_mismatches(list_shape_mismatches(network, weights), arch, origin)
    network.load_state_dict(weights, strict=False)


def add_zero_bias(network: nn.Module, weights: Weights, arch: str, origin: object) -> Weights:
    """Return `weights` with `network`'s keys, and a zero head bias if only that is missing."""
    weights, head_name = rename_keys(network, weights), find_head_name(network)
    if list_key_mismatches(network, weights) != [f"'{head_name}.bias' is missing"]:
        return weights
    logging.getLogger(__name__).warning(
        f"{origin} has no head bias, so {arch} gets a linear head without one. "
        "That is wrong if it was trained with a cosine head."
    )
    return weights | {f"{head_name}.bias": torch.zeros(weights[f"{head_name}.weight"].shape[:1])}


def _build_template(arch: str) -> Network:
    """Return a network with the keys of `arch` and arbitrary shapes."""
    # Initializing the meta device takes a second, more than building a small network.
    device = "meta" if arch.startswith(_LARGE_ARCHITECTURES) else "cpu"
    with torch.random.fork_rng(devices=[]), torch.device(device):
        return build_network(arch, 1)


def infer_architecture(weights: Weights) -> str:
    """Return the architecture whose keys match best. A head without a bias is a cosine head."""
    names = [name for name in list_architectures() if not name.endswith("_cosine")]
    # The 32 px architectures go first: they are the common case, and need no torchvision.
    names.sort(key=lambda name: name.startswith(_LARGE_ARCHITECTURES))
    names.sort(key=lambda name: not re.search("18_32x32|densenet", name))
    mismatch_counts = {}
    for name in names:
        template = _build_template(name)
        mismatches = list_key_mismatches(template, rename_keys(template, weights))
        if mismatches == [f"'{template.head_name}.bias' is missing"]:
            return f"{name}_cosine"
        if not mismatches:
            return name
        mismatch_counts[name] = len(mismatches)
    return min(mismatch_counts, key=mismatch_counts.__getitem__)


def create_network_from_weights(
    weights: Weights, arch: str, origin: object, temperature: float | None = None
) -> Network:
    """Build `arch` with the width, class count and input channels of `weights`, and load them."""
    template = _build_template(arch)
    weights = add_zero_bias(template, weights, arch, origin)
    _reject_mismatches(list_key_mismatches(template, weights), arch, origin)
    head_weight, stem_weight = torch.atleast_1d(
        weights[f"{template.head_name}.weight"], weights[template.stem_weight]
    )
    network = build_network(arch, len(head_weight), len(stem_weight), temperature)
    load_weights_strictly(network, weights, arch, origin)
    return network.eval()


def get_record_path(checkpoint: Path) -> Path:
    """Return the path of the JSON record beside `checkpoint`."""
    return checkpoint.with_name(checkpoint.name + ".json")


def write_record(checkpoint: Path, record: dict[str, Any]) -> None:
    """Write `record` and its format version beside `checkpoint`."""
    write_json(get_record_path(checkpoint), {"format_version": RECORD_VERSION, **record})


def list_seed_directories(root: Path) -> list[Path]:
    """Return the subdirectories s0, s1, ... of `root`."""
    return [path for path in sorted(root.glob("s*")) if re.fullmatch(r"s\d+", path.name)]


def check_consistent_records(records: Sequence[dict[str, Any]], root: object) -> None:
    """Raise a UserError if the `records` of the seeds in `root` differ in a training setting."""
    first_values: dict[str, Any] = {}
    for record in records:
        settings = record | record.get("optimisation", {}) | record.get("openood_settings", {})
        for key, value in settings.items():
            if key in ("finished", "id_data", "optimisation", "openood_settings"):
                continue
            first_value = first_values.setdefault(key, value)
            if value is not first_value and value != first_value:
                is_scalar = isinstance(value, int | float | str)
                values = f" ({first_value} and {value})" if is_scalar else ""
                raise UserError(
                    f"The seeds in {root} differ in {key}{values}, so their results cannot be "
                    "averaged. Evaluate each with --checkpoint."
                )


def check_distinct_checkpoints(paths: Iterable[Path | None]) -> None:
    """Raise a UserError if two of the files at `paths` have identical content."""
    files = [path for path in paths if path and path.is_file()]
    if len(files) < 2:
        return
    paths_by_digest: dict[bytes, Path] = {}
    for path in files:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
        if digest in paths_by_digest:
            raise UserError(
                f"{paths_by_digest[digest]} and {path} are identical, so they cannot be averaged "
                "as separate seeds. Remove one, or evaluate it with --checkpoint."
            )
        paths_by_digest[digest] = path


def read_record(checkpoint: Path) -> dict[str, Any]:
    """Return the architecture, preprocessing and other settings that training recorded, if any."""
    path = get_record_path(checkpoint)
    if not path.is_file():
        return read_run_config(checkpoint)
    try:
        record = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(record, dict) or record.get("format_version") != RECORD_VERSION:
        raise UserError(f"{path} is not a record of format {RECORD_VERSION}. Upgrade the package.")
    _validate_record(record, path)
    # A record written under OpenOOD's main.py holds only what its config.yml lacks.
    return record if "framing" in record else read_run_config(checkpoint) | record


def _validate_record(record: dict[str, Any], path: Path) -> None:
    """Check the types, and that the untrusted `record` names no code to import."""
    validate_types(
        path, record, temperature=float, id_data=str, size=int, layers=list, finished=bool
    )
    names = record.get("classes", [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise UserError(f"{path}: `classes` must be a list of names.")
    validate_choices(
        f"architecture in {path}", filter(None, [record.get("arch")]), list_architectures()
    )
    if not isinstance(recipe := record.get("recipe"), dict | None):
        validate_choices(f"recipe in {path}", [recipe], list_builtin_configs("recipes"))
    for key in ("framing", "normalisation"):
        try:
            if key == "framing" and key in record:
                ResizeCrop.from_record(record[key])
            elif key in record:
                Normalization(**record[key])
        except (TypeError, ValueError) as error:
            raise UserError(
                f"{path}: `{key}` is not as training wrote it. Restore the file, or remove it and "
                "give --size, --mean and --std."
            ) from error
