"""The commands `train` and `reproduce`."""

import argparse
import itertools
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from ..config.options import get_options
from ..config.yaml_files import CONFIG_DIRECTORY, find_yaml, read_yaml
from ..errors import StrictModel, UserError, parse_model, validate_choices, validate_range
from .evaluate import add_eval_flags, run_eval
from .parser import Parser, add_option_flags, read_config

Variant = dict[str, Any]  # a value for each key of an experiment's `each`


def add_train_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `train`."""
    parser.allow_abbrev = False
    parser.set_defaults(overrides=[])
    parser.epilog = (
        "Any other flag overrides a key of the config, as in --dataset.name cifar100, "
        "--optimizer.num_epochs 30 or --seed 1. configs/training_defaults.yml lists the keys."
    )
    parser.add_argument(
        "--config",
        nargs="+",
        action="extend",
        required=True,
        help="Names from `list`, or YAML files. Later ones take precedence.",
    )
    add_option_flags(parser, get_options("data_root", "download", "device", "precision"))


def run_train(flags: argparse.Namespace) -> None:
    """Train or fine-tune a classifier."""
    _train_network(flags)


def _train_network(flags: argparse.Namespace) -> Path:
    from ..data.benchmark import load_benchmark
    from ..device import choose_device
    from ..engine.distributed import is_main_process, join_process_group
    from ..training.batches import disable_memory_trimming
    from ..training.settings import read_settings
    from ..training.trainer import Trainer

    config = read_config(flags)
    if config.precision == "int8":
        raise UserError("--precision int8 is for evaluation only. Train with auto or fp32.")
    settings, directory = read_settings(flags.config, flags.overrides, config.data_root)
    device = choose_device(config.device)
    benchmark = load_benchmark(
        settings.id_data,
        config.data_root,
        size=settings.size,
        only=["train", "val"],
        download=config.download,
    )
    disable_memory_trimming()
    with join_process_group():
        trainer = Trainer(settings, benchmark, device, config.precision)
        checkpoint = trainer.run(directory)
    if is_main_process():
        accuracy = max(entry["val_acc"] or 0 for entry in trainer.history)
        print(f"{checkpoint}: validation accuracy {accuracy:.2f}%" if benchmark.val else checkpoint)
    return checkpoint


class Experiment(StrictModel):
    """An experiment: the `train` and `eval` flags of each of its variants."""

    # The flags of each stage. `{checkpoint}` stands for the result of the stage before.
    train: list[str] = Field([])
    eval: str
    each: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field({})  # values for `{name}`
    only: list[str] = Field([])  # the default of --only
    seeds: Annotated[int, Field(ge=1, le=100)] = 1
    submission: str | None = None  # the Training column of the leaderboard rows to write

    def list_variants(self, only: list[str] | None = None) -> list[Variant]:
        """Return the combinations of `each` that hold one of the values `only`, or all."""
        values = {str(value) for values in self.each.values() for value in values}
        validate_choices("variant", only or (), values)
        combinations = itertools.product(*self.each.values())
        return [
            dict(zip(self.each, combination, strict=True))
            for combination in combinations
            if not only or set(only) & set(map(str, combination))
        ]


def load_experiment(name: str) -> Experiment:
    """Read a built-in experiment or a YAML file."""
    path = find_yaml(name, "experiments", "experiment")
    return parse_model(Experiment, read_yaml(path), str(path))


def format_flags(template: str, **values: Any) -> list[str]:
    """Split `template` and then fill in `values`, so that a path with spaces stays one word."""
    values["experiments"] = CONFIG_DIRECTORY / "experiments"
    try:
        return [word.format(**values) for word in shlex.split(template)]
    except (KeyError, IndexError, ValueError) as error:
        raise UserError(f"Cannot fill in {error} in the experiment's flags: {template}") from error


def _format_variant_name(variant: Variant) -> str:
    return "_".join(f"{key}-{Path(str(value)).name}" for key, value in variant.items()) or "results"


def add_reproduce_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `reproduce`."""
    add = parser.add_argument
    add("experiment", help="A name from `list`, or a YAML file.")
    add(
        "--output",
        "-o",
        type=Path,
        default=Path("results"),
        metavar="DIR",
        help="Where to write networks and tables. The default is ./results.",
    )
    add("--checkpoint", metavar="FILE", help="Evaluate this checkpoint, and skip training.")
    add("--only", nargs="+", action="extend", metavar="VALUE", help="Run only these variants.")
    add("--seeds", type=int, metavar="N", help="How many networks to train, if not the paper's.")
    for command, example in (("train", "--device cpu"), ("eval", "--ood svhn")):
        flag = f"--{command}-flags"
        description = f'More flags for `{command}`, as in {flag}="{example}".'
        add(flag, type=shlex.split, default=[], metavar="FLAGS", help=description)
    add_option_flags(parser, get_options("data_root", "download"))


def run_reproduce(flags: argparse.Namespace) -> None:
    """Run a paper's experiment, or the leaderboard's: train, evaluate and report."""
    from ..api.job import Job
    from ..api.runs import open_benchmark
    from ..reporting.leaderboard import write_submissions
    from ..reporting.page import check_experiment_outputs, write_report, write_summary
    from ..reporting.report import Report

    experiment = load_experiment(flags.experiment)
    directory = flags.output / Path(flags.experiment).stem
    data_flags = ["--data-root", str(read_config(flags).data_root)]
    if flags.download:
        data_flags.append("--download")
    variants = experiment.list_variants(flags.only or experiment.only)
    commands = [
        _override_flags([*format_flags(experiment.eval, **variant), *data_flags], flags.eval_flags)
        for variant in variants
    ]
    for arguments in commands:  # a missing OOD set must not wait for days of training
        open_benchmark(Job(read_config(_parse_flags(add_eval_flags, arguments))))
    paths = [directory / f"{_format_variant_name(variant)}.json" for variant in variants]
    check_experiment_outputs(directory, paths)
    reports = []
    for variant, arguments, path in zip(variants, commands, paths, strict=True):
        if flags.checkpoint:
            arguments += ["--checkpoint", flags.checkpoint]
        elif experiment.train:
            arguments += ["--root", str(_train_seeds(experiment, variant, data_flags, flags))]
        arguments += ["--json", str(path), "--details"]
        print(f"openood-replicas eval {shlex.join(arguments)}", file=sys.stderr)
        run_eval(_parse_flags(add_eval_flags, arguments))
        reports.append(Report.load(path))
    print(write_summary(list(zip(variants, reports, strict=True)), directory))
    print(write_report(reports, directory))
    if experiment.submission:
        methods = [report.methods for report in reports]
        for path in write_submissions(methods, experiment.submission, directory):
            print(path)


def _override_flags(arguments: list[str], overrides: list[str]) -> list[str]:
    """Append `overrides`, without the flags that they repeat, since list flags would accumulate."""
    overridden = {word.partition("=")[0] for word in overrides if word.startswith("--")} - {"--set"}
    kept, flag = [], ""
    for word in arguments:
        flag = word.partition("=")[0] if word.startswith("--") else flag
        if flag not in overridden:
            kept.append(word)
    return kept + overrides


def _train_seeds(
    experiment: Experiment, variant: Variant, data_flags: list[str], flags: argparse.Namespace
) -> Path:
    """Return the directory that holds each seed's. A finished run is not trained again."""
    from ..networks.checkpoint import list_seed_directories
    from ..training.settings import read_settings

    seed_count = experiment.seeds if flags.seeds is None else flags.seeds
    validate_range("--seeds", seed_count, 1, 100, whole=True)

    def format_arguments(stage: str, seed: int, checkpoint: Path | None) -> list[str]:
        arguments = [*format_flags(stage, **variant, checkpoint=checkpoint), *data_flags]
        arguments += ["--seed", str(seed), "--output_dir", str(flags.output.resolve())]
        return _override_flags(arguments, flags.train_flags)

    last = _parse_flags(
        add_train_flags, format_arguments(experiment.train[-1], 0, Path("best.ckpt"))
    )
    root = read_settings(last.config, last.overrides, read_config(last).data_root)[1].parent
    expected_names = {f"s{seed}" for seed in range(seed_count)}
    if others := [x.name for x in list_seed_directories(root) if x.name not in expected_names]:
        raise UserError(
            f"{root} also holds {others[0]}, which would count in the mean. "
            "Raise --seeds, or move that directory away."
        )
    for seed in range(seed_count):
        checkpoint = None
        for stage in experiment.train:
            arguments = format_arguments(stage, seed, checkpoint)
            print(f"openood-replicas train {shlex.join(arguments)}", file=sys.stderr)
            checkpoint = _train_network(_parse_flags(add_train_flags, arguments))
    return root


def _parse_flags(add_flags: Callable[[Parser], None], arguments: list[str]) -> argparse.Namespace:
    parser = Parser()
    add_flags(parser)
    return parser.parse_options(arguments)
