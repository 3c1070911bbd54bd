"""Augmented replicas, COD and PathMNIST for the OpenOOD benchmark."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

if TYPE_CHECKING:
    from .api.array_detector import ArrayDetector as ArrayDetector
    from .api.directory_audit import audit as audit
    from .api.evaluation import evaluate as evaluate
    from .api.extraction import probe_classifier as probe_classifier
    from .api.fitting import fit_detector as fit_detector
    from .data.datamodule import MedMNISTDataModule as MedMNISTDataModule
    from .data.datamodule import PathMNISTDataModule as PathMNISTDataModule
    from .deploy.detector import load_detector as load_detector
    from .detectors.base import Detector as Detector
    from .errors import UserError as UserError
    from .networks.loading import load_classifier as load_classifier
    from .plugin.postprocessors import CODPostprocessor as CODPostprocessor
    from .plugin.postprocessors import ReplicaMedian as ReplicaMedian
    from .plugin.registration import register as register
    from .plugin.registration import register_benchmark as register_benchmark
    from .reporting.metrics import auroc_gain as auroc_gain
    from .reporting.metrics import ood_metrics as ood_metrics

# Imported on first use, so that `--help` does not wait for torch.
_EXPORTS = {
    "ArrayDetector": "api.array_detector",
    "CODPostprocessor": "plugin.postprocessors",
    "Detector": "detectors.base",
    "MedMNISTDataModule": "data.datamodule",
    "PathMNISTDataModule": "data.datamodule",
    "ReplicaMedian": "plugin.postprocessors",
    "UserError": "errors",
    "audit": "api.directory_audit",
    "auroc_gain": "reporting.metrics",
    "evaluate": "api.evaluation",
    "fit_detector": "api.fitting",
    "load_classifier": "networks.loading",
    "load_detector": "deploy.detector",
    "ood_metrics": "reporting.metrics",
    "probe_classifier": "api.extraction",
    "register": "plugin.registration",
    "register_benchmark": "plugin.registration",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_EXPORTS[name]}", __name__), name)
