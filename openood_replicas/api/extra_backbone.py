"""`--extra-backbone`: its validation, and the model with its linear probe."""

import logging
from dataclasses import replace

from ..backbones.extra import load_extra_model
from ..backbones.model import Model
from ..config.postprocessors import MethodConfig
from ..config.resolver import RunConfig
from ..data.benchmark import Benchmark
from ..errors import UserError
from ..networks.hub import is_hub
from .linear_probe import DatasetOpener, add_probe


def check_extra_backbone(config: RunConfig, methods: list[MethodConfig]) -> None:
    """Raise if `config` names an extra backbone that its job cannot use."""
    if (arch := config.extra_backbone) is None:
        return
    if not is_hub(arch):
        raise UserError(
            f"--extra-backbone expects timm:NAME, hf:NAME or torchvision:NAME, got '{arch}'."
        )
    if not any(method.source == "fusion" for method in methods):
        raise UserError(
            "--extra-backbone adds a term to fusion, which needs classes. Add --postprocessor "
            "replica_fusion, or omit --extra-backbone."
        )
    if config.engine != "native":
        raise UserError(
            "OpenOOD's Evaluator runs one network, so --extra-backbone takes no --engine."
        )
    if config.precision == "int8":
        raise UserError("--extra-backbone does not run in --precision int8. Use auto or fp32.")


def fit_extra_model(
    arch: str, classifier: Model, benchmark: Benchmark, open_datasets: DatasetOpener
) -> Model:
    """Return the frozen network `arch` with a probe that is fitted on `benchmark.train`."""
    if not benchmark.train:
        raise UserError("--extra-backbone needs a training set. Add `train:` or --id-train.")
    if not benchmark.val:
        raise UserError("--extra-backbone needs an ID validation set. Add `val:` or --id-val.")
    extra = load_extra_model(arch, classifier, benchmark.num_classes)
    logging.getLogger(__name__).warning(
        f"The extra backbone is {arch}, at {extra.notes['input_size']} px, with a head of its "
        "own. Only fusion uses it."
    )
    return add_probe(extra, benchmark, open_datasets, read_all=True)


def attach_extra_model(classifier: Model, extra: Model) -> Model:
    """Return a copy of `classifier` that holds `extra`, and names it in its provenance."""
    notes = {"extra_backbone": extra.arch, "extra_backbone_settings": extra.notes}
    return replace(classifier, extra=extra, notes=classifier.notes | notes)
