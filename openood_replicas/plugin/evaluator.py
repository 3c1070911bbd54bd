"""What a job needs from OpenOOD: its postprocessors, or its Evaluator as the engine."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch

from ..backbones.model import Model
from ..config.postprocessors import MethodConfig
from ..config.resolver import RunConfig, create_argument_layer
from ..data.benchmark import Benchmark
from ..data.images import reject_truncated_images
from ..detectors.base import DETECTORS
from ..device import get_loader_worker_count
from ..engine.runner import collect_results
from ..engine.scoring import Candidate
from ..engine.selection import Method
from ..errors import UserError, validate_choices
from ..networks.copies import copy_for_inference
from ..results import Result, SetScores
from . import benchmarks, factory
from .importer import INSTALL_HINT, find_openood_root
from .postprocessors import DetectorPostprocessor
from .registration import register


def require_openood(names: Sequence[str] = ()) -> None:
    """Import OpenOOD and register the plugin. Raise unless it has the postprocessors `names`."""
    if names and not find_openood_root():
        try:
            validate_choices("postprocessor", names, DETECTORS)
        except UserError as error:
            raise UserError(
                f"{error} Any other name needs OpenOOD, which is not found. {INSTALL_HINT}"
            ) from None
    with reject_truncated_images():  # which undoes OpenOOD's change to Pillow on exit
        register()
    for name in names:
        factory.check_registered(name)


class _JobPostprocessor(DetectorPostprocessor):
    """One fit for all `methods`, so that a gain and its baseline share their code and precision."""

    def __init__(self, methods: list[Method], config: RunConfig, model: Model) -> None:
        layer = create_argument_layer(precision=config.precision, layers=model.layers)
        super().__init__(MethodConfig("job", None, {}, layers=(layer,)))
        self.methods = methods

    def _create_methods(self, *_: Any) -> list[Method]:
        return self.methods


def run_in_evaluator(
    methods: list[Method], model: Model, benchmark: Benchmark, device: torch.device
) -> tuple[list[Result], str]:
    """Score `benchmark` with OpenOOD's Evaluator. Return the results and the precision used."""
    require_openood()
    from openood.evaluation_api import Evaluator

    preprocessing = {"resize_crop": model.resize_crop, "normalization": model.normalization}
    benchmark = replace(benchmark, name=f"{benchmark.name}-job", **preprocessing)  # type: ignore[arg-type]
    benchmarks.add_benchmark(benchmark, lambda _: benchmark)
    postprocessor = _JobPostprocessor(methods, model.config, model)
    with redirect_stdout(sys.stderr):
        evaluator = Evaluator(
            copy_for_inference(model.network).to(device),
            benchmark.name,
            postprocessor=postprocessor,
            batch_size=model.config.loader_batch_size,
            num_workers=get_loader_worker_count(device),
        )
        initial_state = evaluator.scores, evaluator.metrics

        def score_candidate(candidate: Candidate) -> Result:
            postprocessor._candidate = candidate
            evaluator.scores, evaluator.metrics = deepcopy(initial_state)
            evaluator.eval_ood(fsood=bool(benchmark.csid))
            sets = _convert_scores(evaluator.scores)
            return Result(candidate.detector.name, candidate.spec.count, sets)

        results = collect_results(
            postprocessor._selected, lambda candidates: {x: score_candidate(x) for x in candidates}
        )
    return results, postprocessor.precision


def _convert_scores(scores: dict[str, Any]) -> dict[str, SetScores]:
    # The accuracy is the classifier's, as in the Evaluator's own table.
    sets = {"test": SetScores(scores["id_preds"].numpy(), *scores["id"]["test"][1:])}
    for name, arrays in scores["csid"].items():
        sets[f"csid/{name}"] = SetScores(scores["csid_preds"][name].numpy(), *arrays[1:])
    for group in ("near", "far"):
        for name, arrays in scores["ood"][group].items():
            sets[f"{group}/{name}"] = SetScores(*arrays)
    return sets
