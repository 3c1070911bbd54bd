"""Running OpenOOD's own scripts with the plugin registered."""

import argparse
import hashlib
import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import __version__
from ..config.postprocessors import find_section
from ..errors import UserError
from ..files import back_up_if_settings_changed, get_settings_path
from ..names import split_name
from ..networks.checkpoint import check_consistent_records, check_distinct_checkpoints, read_record
from .factory import is_plugin_postprocessor
from .importer import MISSING_CONFIGS_HINT, find_openood_configs, find_openood_root
from .networks import script_record
from .registration import register
from .workarounds import SPECIAL_NETWORKS


def run_script(script: Path, arguments: list[str]) -> None:
    """Run `script` as `__main__`. Its path is relative to the working directory or to OpenOOD."""
    root = find_openood_root()
    search_paths = [script, root / script] if root else [script]
    path = next((path.resolve() for path in search_paths if path.is_file()), None)
    if path is None:
        message = f"There is no script {script}, in the working directory or in OPENOOD_ROOT."
        is_checkout = root and (root / "configs").is_dir()
        raise UserError(message if is_checkout else f"{message}\n{MISSING_CONFIGS_HINT}")
    for directory in path.parents:  # the script must import the checkout that contains it
        if (directory / "openood/postprocessors").is_dir():
            os.environ["OPENOOD_ROOT"] = str(directory)
            break
    os.environ["OPENOOD_REPLICAS_SCRIPT"] = str(path)
    register()
    if path.name == "eval_ood.py":
        _prepare_eval_ood(arguments)
    elif path.name == "eval_ood_imagenet.py":
        _prepare_imagenet(arguments, path.parents[1])
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.parent))
    runpy.run_module("openood_replicas.plugin.script", run_name="__main__", alter_sys=True)


def _parse_known_flags(arguments: list[str], **defaults: Any) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False)
    for name, default in (defaults | {"postprocessor": "msp"}).items():
        parser.add_argument(f"--{name.replace('_', '-')}", default=default)
    for flag in ("--tvs-pretrained", "--fsood", "--save-csv"):
        parser.add_argument(flag, action="store_true")
    options, _ = parser.parse_known_args(arguments)
    base, uses_replicas, _ = split_name(options.postprocessor)
    if uses_replicas and base in SPECIAL_NETWORKS:
        raise UserError(
            f"OpenOOD's script builds the network of {base} only under that exact name. "
            f"For {options.postprocessor}, give the same flags to `openood-replicas eval`."
        )
    return options


def _prepare_eval_ood(arguments: list[str]) -> None:
    options = _parse_known_flags(arguments, root=None, id_data="cifar10")
    checkpoints = sorted(Path(options.root).glob("s*/best.ckpt")) if options.root else []
    check_consistent_records([read_record(checkpoint) for checkpoint in checkpoints], options.root)
    check_distinct_checkpoints(checkpoints)
    for checkpoint in checkpoints:
        _back_up_stale_outputs(
            checkpoint.parent, options.postprocessor, options.id_data, checkpoint
        )


def _prepare_imagenet(arguments: list[str], checkout: Path) -> None:
    options = _parse_known_flags(arguments, arch="resnet50", tvs_version=1, ckpt_path=None)
    if options.tvs_pretrained:
        run = f"imagenet_{options.arch}_tvsv{options.tvs_version}_base_default"
        directory, checkpoint = checkout / "results" / run, None
    elif options.ckpt_path and Path(options.ckpt_path).is_file():
        directory, checkpoint = Path(options.ckpt_path).parent, Path(options.ckpt_path)
    else:
        raise UserError("Give --tvs-pretrained, or a checkpoint's file as --ckpt-path.")
    # This script does not overwrite an existing table either.
    table_directories = ["fsood" if options.fsood else "ood"] if options.save_csv else []
    _back_up_stale_outputs(
        directory, options.postprocessor, "imagenet", checkpoint, table_directories
    )


def _back_up_stale_outputs(
    directory: Path,
    name: str,
    id_data: str,
    checkpoint: Path | None,
    table_directories: Sequence[str] = (),
) -> None:
    """Rename outputs of other settings, since the scripts reload them by name alone."""
    script_record.update(record := read_record(checkpoint) if checkpoint else {})
    settings = {
        "postprocessor": find_section(name, [find_openood_configs()]),
        "id_data": id_data,
        "checkpoint_sha256": checkpoint and hashlib.sha256(checkpoint.read_bytes()).hexdigest(),
        "recipe": record.get("recipe"),
        "version": __version__,  # a pickle refers to classes by module path
    }
    paths = [directory / parent / f"{name}.pkl" for parent in ("postprocessors", "scores")]
    paths += [directory / parent / f"{name}.csv" for parent in table_directories]
    for path in paths:
        if is_plugin_postprocessor(name) or get_settings_path(path).exists():
            back_up_if_settings_changed(path, settings)
