"""`evaluate`: the `eval` command, from Python."""

from collections.abc import Generator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from ..config.option_fields import accept_options
from ..config.options import EVAL_OPTIONS
from ..config.resolver import RunConfig, create_argument_layer, resolve_config
from ..device import choose_device
from ..engine.distributed import join_process_group
from ..engine.runner import collect_results, score_test_sets
from ..engine.selection import fit_and_select_methods
from ..errors import capture_warnings
from ..plugin.evaluator import run_in_evaluator
from ..reporting.details import (
    collect_details,
    collect_scores,
    compute_block_distances,
    find_selected_sampler,
)
from ..reporting.leaderboard import compute_leaderboard_provenance
from ..reporting.report import Report
from ..results import Result, SetScores, attach_image_names
from .checkpoints import add_released_network
from .feature_job import FeatureJob
from .job import Job
from .runs import Run, iter_image_runs, open_benchmark


@accept_options(EVAL_OPTIONS)
def evaluate(  # noqa: D417 (accept_options documents the options)
    network: nn.Module | None = None,
    id_data: str | Path | dict[str, Any] | None = None,
    engine: str = "native",
    details: bool = False,
    **options: Any,
) -> Report:
    """Score a benchmark with one or more OOD detectors, as the `eval` command does.

    Args:
        **options: The options.

    Returns:
        A report, which prints as a table and has the `rows` and each image's scores.
    """
    arguments = {"network": network, "id_data": id_data, "engine": engine, "details": details}
    with capture_warnings() as warnings:
        report = run_job(create_job(resolve_config(create_argument_layer(**arguments, **options))))
    report.logged = warnings
    return report


def create_job(config: RunConfig) -> Job | FeatureJob:
    """Return the job of an evaluation, on images or on stored features."""
    return Job(add_released_network(config)) if config.features is None else FeatureJob(config)


def run_job(job: Job | FeatureJob) -> Report:
    """Evaluate each checkpoint, or each directory of features, of `job`."""
    if isinstance(job, FeatureJob):
        return evaluate_runs(job, job.iter_runs())
    return evaluate_runs(job, iter_image_runs(job, open_benchmark(job)))


def evaluate_runs(job: Job | FeatureJob, runs: Generator[Run]) -> Report:
    """Fit, select and score the methods of `job` in each of its `runs`."""
    all_results: list[list[Result]] = []
    details: dict[str, np.ndarray] = {}
    run_provenance = []
    with join_process_group(), closing(runs):
        for run in runs:
            results, precision, run_details = _score_run(
                run, run.config.details and not all_results
            )
            all_results.append(results)
            details |= run_details
            config = run.config.with_overrides(
                *(x for method in job.methods for x in method.layers)
            )
            settings = {
                "sources": config.describe_sources(),
                "results": _describe_evaluation(results),
            }
            run_provenance.append(run.describe_run(precision) | settings)
    provenance = run.describe_job() | {"runs": run_provenance}
    provenance |= compute_leaderboard_provenance(all_results, provenance)
    return Report(all_results, provenance, details)


def _score_run(run: Run, keep_details: bool) -> tuple[list[Result], str, dict[str, np.ndarray]]:
    """Return the results, the precision that was used, and the details."""
    config, device, details = run.config, choose_device(run.config.device), {}
    if config.engine == "openood":
        assert run.model and run.benchmark
        results, precision = run_in_evaluator(run.methods, run.model, run.benchmark, device)
    else:
        precision = config.precision if run.model else "fp32"  # stored features have theirs
        selected, precision = fit_and_select_methods(
            run.methods, run.get_datasets, precision, device
        )
        results = collect_results(selected, partial(score_test_sets, run.get_datasets(precision)))
        if keep_details:
            details = compute_block_distances(run.get_datasets(precision), selected)
    attach_image_names(results, run.get_datasets("fp32"), run.class_names)
    source_hashes = {method.detector.name: method.detector.source_hash for method in run.methods}
    variants = (m.variants.get(specs[0], {}) for m in run.methods for specs in m.group_specs())
    for result, variant in zip(results, variants, strict=True):
        result.variant = variant
        if source_hashes[result.base]:
            result.settings["source_sha256"] = source_hashes[result.base]
        if not run.has_logits:  # so there is no prediction, and no accuracy
            for name, (_, scores, labels) in result.sets.items():
                result.sets[name] = SetScores(np.full_like(labels, -1), scores, labels)
    if keep_details and run.model and run.benchmark:
        samplers = (spec.sampler for method in run.methods for spec in method.specs)
        sampler = find_selected_sampler(samplers, results)
        details |= collect_details(run.model, run.benchmark, sampler, results, device)
    elif keep_details:
        details |= collect_scores(results)
    return results, precision, details


def _describe_evaluation(results: list[Result]) -> list[dict[str, Any]]:
    return [
        {"postprocessor": x.postprocessor, "replicas": x.replicas, **x.settings, "sweep": x.sweep}
        for x in results
    ]
