"""The commands `eval`, `extract` and `suite`."""

import argparse
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..config.options import EVAL_OPTIONS, EXTRACT_OPTIONS, get_options
from ..config.resolver import RunConfig
from ..config.yaml_files import list_builtin_configs
from ..errors import UserError, capture_warnings
from .parser import add_option_flags, read_config

_DEMO_NOTICE = """
This is the built-in demo (handwritten digits 0 to 5), not a benchmark.{unused_data}
For OpenOOD's released checkpoints and any missing data, add --id-data {name} --download.
For your own network, add --id-data {name} --root <run directory with s0/best.ckpt>."""


def add_eval_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `eval`."""
    parser.usage = "%(prog)s [--id-data NAME] [--root DIR] [--postprocessor NAME ...] [options]"
    add_option_flags(parser, EVAL_OPTIONS)
    add = parser.add_argument_group("output").add_argument
    add("--per-set", action="store_true", help="With several methods, print each one's table too.")
    add(
        "--compare",
        nargs="+",
        metavar="NAME",
        help="Print the paired difference of two methods, or of one and its best baseline.",
    )
    add("--json", type=Path, metavar="FILE", help="Save the results and their provenance.")
    add(
        "--scores",
        type=Path,
        metavar="FILE.csv",
        help="Save a row for each image, with its path and each method's score.",
    )
    add("--save-csv", action="store_true", help="Save the table as OpenOOD does, in ood/NAME.csv.")
    add("--save-score", action="store_true", help="Save OpenOOD's s0/scores/NAME.pkl.")


def run_eval(flags: argparse.Namespace) -> None:
    """Score a benchmark with one or more OOD detectors."""
    from ..api.checkpoints import add_released_network
    from ..api.evaluation import create_job, run_job
    from ..api.methods import list_result_keys
    from ..engine.distributed import is_main_process
    from ..reporting.comparison import validate_compare_names
    from ..reporting.eval_outputs import EvalOutputs, check_eval_outputs, save_eval_outputs

    with capture_warnings() as warnings:
        config = add_released_network(read_config(flags))
        values = {field.name: getattr(flags, field.name) for field in fields(EvalOutputs)}
        values["root"] = config.root
        if config.tvs_pretrained:
            values["arch"] = config.arch or "resnet50"
        outputs = EvalOutputs(**values)
        check_eval_outputs(outputs)
        job = create_job(config)
        if flags.compare:
            validate_compare_names(flags.compare, list_result_keys(job.methods, job.config))
        report = run_job(job)
    report.logged = warnings
    if is_main_process():
        save_eval_outputs(report, outputs)
        print(report.text(flags.per_set, flags.compare))
        if job.config.id_data == "demo":
            print(_format_demo_notice(config))


def _format_demo_notice(config: RunConfig) -> str:
    from ..api.checkpoints import list_local_boards

    names, unused_data = list_local_boards(config.data_root), ""
    if names and config.id_data is None and not config.has_network:
        unused_data = (
            f"\nThe {', '.join(names)} data in {config.data_root} was not used, since neither a "
            "network nor --id-data was named."
        )
    return _DEMO_NOTICE.format(unused_data=unused_data, name=names[0] if names else "cifar10")


def add_extract_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `extract`."""
    parser.usage = "%(prog)s --output DIR [--id-data NAME] [--checkpoint FILE] [options]"
    add = parser.add_argument
    add("--output", "-o", type=Path, required=True, metavar="DIR", help="A new or empty directory.")
    add(
        "--replicas",
        type=int,
        default=0,
        metavar="N",
        help="Also store the outputs of this many replicas of each image. The default is none.",
    )
    add_option_flags(parser, EXTRACT_OPTIONS)


def run_extract(flags: argparse.Namespace) -> None:
    """Write a network's features, logits and head as arrays, for `eval --features`."""
    from ..api.extraction import extract_features
    from ..engine.distributed import is_main_process
    from ..reporting.tables import format_set_sizes
    from ..reporting.titles import format_count

    manifest = extract_features(read_config(flags), flags.replicas, flags.output)
    replicas = "no replicas"
    if flags.replicas:
        recipe = manifest["replicas"]["recipe"].get("name", "your transform")
        replicas = f"{format_count(flags.replicas, 'replica')} of each ({recipe})"
    if is_main_process():
        print(format_set_sizes(manifest["job"]["sets"]))
        print(
            f"{flags.output} holds their features and logits, from the network in "
            f"{manifest['run']['precision']}, with {replicas}."
        )


def add_suite_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `suite`."""
    add = parser.add_argument
    add(
        "cases",
        nargs="*",
        metavar="CASE",
        help="Tasks from `list`, or YAML files. The default is all the built-in ones.",
    )
    add(
        "--postprocessor",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="More methods to compare, such as mine:Class.",
    )
    add("--csv", type=Path, metavar="FILE", help="Also save each result, with its paired interval.")
    add_option_flags(parser, get_options("data_root", "cache_dir", "device", "precision"))


def run_suite(flags: argparse.Namespace) -> None:
    """Compare all detectors on several tasks, each against the best one without replicas."""
    from ..api.suite import load_case
    from ..files import check_outputs, write_output
    from ..reporting.suite import compute_margin_rows, format_suite_csv, format_suite_text

    check_outputs(flags.csv)
    sources = flags.cases or list(list_builtin_configs("suite"))
    names = [Path(source).stem for source in sources]
    if len(set(names)) < len(names):
        names = [str(Path(source).with_suffix("")) for source in sources]
    if len(set(names)) < len(names):
        raise UserError(f"A case is named twice among {', '.join(sources)}.")
    # All are opened first, so that a missing set does not wait for the cases before it.
    cases = [load_case(source, read_config(flags), flags.postprocessor) for source in sources]
    rows: list[Any] = []
    for name, case in zip(names, cases, strict=True):
        print(f"Case {name}", file=sys.stderr)
        rows += compute_margin_rows(name, case.evaluate().runs[0])
    if flags.csv:
        write_output(flags.csv, format_suite_csv(rows).encode())
    print(format_suite_text(rows))
