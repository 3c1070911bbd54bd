"""Runs one of OpenOOD's postprocessors in each front end, and compares the scores."""

import io
import shutil
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import yaml

from openood_replicas import evaluate, load_classifier
from openood_replicas.errors import capture_warnings
from openood_replicas.names import REPLACED
from openood_replicas.plugin import factory, workarounds
from openood_replicas.plugin.importer import find_openood_configs
from openood_replicas.replicas.draws import seed_globals


def write_short_configs(name, directory):
    """Copy OpenOOD's YAML, with each sweep cut to its first value, and one identity replica."""
    shutil.copytree(find_openood_configs() / "postprocessors", directory / "postprocessors")
    path = directory / "postprocessors" / f"{name}.yml"
    config = (
        yaml.safe_load(path.read_text()) if path.exists() else {"postprocessor": {"name": name}}
    )
    section = config["postprocessor"]
    if name == "vim":  # its largest dimension is above the feature size of any ResNet-18
        section["postprocessor_args"]["dim"], section["postprocessor_sweep"]["dim_list"] = 32, [32]
    if name == "residual":
        section["postprocessor_args"]["dim"] = 16  # at the feature size, every score is 0
        section["APS_mode"] = False  # v1.5 fails without this key
    for key, values in (section.get("postprocessor_sweep") or {}).items():
        section["postprocessor_sweep"][key] = values[:1]
    path.write_text(yaml.safe_dump(config, sort_keys=False))
    replica = {"replicas": 1, "augment": "identity", "bank": "clean", "precision": "fp32"}
    (directory / "postprocessors/replica.yml").write_text(
        yaml.safe_dump({"postprocessor": {"replica_args": replica}})
    )


def create_network(name, checkpoint):
    torch.manual_seed(0)
    network = load_classifier(checkpoint)
    if name in workarounds.SPECIAL_NETWORKS:
        return workarounds.build_special_network(name, 10, network).eval()
    return network


def try_scoring(compute_scores, *arguments):
    """Return the scores, or a string that describes the failure."""
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            scores = compute_scores(*arguments)
    except Exception as error:
        return f"no ({type(error).__name__})"
    return scores if np.isfinite(scores).all() else "no (not finite)"


def compare_scores(actual, expected, is_random):
    if isinstance(actual, str):
        return actual
    if isinstance(expected, str) or is_random:
        return "runs"
    tolerance = 2e-3 * np.ptp(expected) + 1e-5 * np.abs(expected).max()
    return "same scores" if np.abs(actual - expected).max() <= tolerance else "other scores"


def compare_front_ends(name, checkpoint, data_root):
    """Return one row of the table that scripts/check_postprocessors.py prints."""
    from openood.evaluation_api import Evaluator

    def score_in_evaluator(postprocessor_name, seed=0):
        network = create_network(name, checkpoint).cuda()
        seed_globals(seed)
        options = {"postprocessor_name": postprocessor_name, "num_workers": 0}
        evaluator = Evaluator(network, "cifar10", str(data_root), config_root, **options)
        loader = evaluator.dataloader_dict["id"]["test"]
        return evaluator.postprocessor.inference(evaluator.net, loader)[1].ravel()

    def score_with_original(seed):
        with (
            patch.dict(factory.get_registry(), {name: factory.builtin[name]}),
            patch.dict(REPLACED),
        ):
            REPLACED.pop(name, None)
            return score_in_evaluator(name, seed)

    def score_in_runner():
        options = {"config_root": config_root, "data_root": data_root, "ood": ["tin"]}
        report = evaluate(
            create_network(name, checkpoint), postprocessor=f"replica_{name}", **options
        )
        return report.runs[0][-1].sets["test"].conf

    with tempfile.TemporaryDirectory() as config_root:
        write_short_configs(name, Path(config_root))
        original, reseeded = (try_scoring(score_with_original, seed) for seed in (0, 1))
        with patch("openood_replicas.engine.precision.get_fastest_precision", lambda _: "fp32"):
            expected = try_scoring(score_in_evaluator, name) if name in REPLACED else original
        evaluator_scores = try_scoring(score_in_evaluator, f"replica_{name}")
        with capture_warnings() as warnings:
            runner_scores = try_scoring(score_in_runner)
    is_random = not (isinstance(original, str) or np.array_equal(original, reseeded))
    reads_images = any("needs more than features" in warning for warning in warnings)
    return {
        "Runs in OpenOOD": original if isinstance(original, str) else "yes",
        "Random": "yes" if is_random else "",
        "replica_ in the Evaluator": compare_scores(evaluator_scores, expected, is_random),
        "replica_ in our runner": compare_scores(runner_scores, expected, is_random),
        "Shares forward passes": "" if reads_images or isinstance(runner_scores, str) else "yes",
    }
