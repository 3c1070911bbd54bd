"""Workarounds for particular postprocessors of OpenOOD, matched by class, subclasses included."""

import logging
from importlib import import_module
from typing import Any

import torch
from torch import nn

from ..detectors.base import Input
from ..errors import UserError
from ..networks.cosine import has_cosine_head
from ..replicas.recipe import Recipe

_WRAPPERS = {
    "ASHPostprocessor": ("ash_net", "ASHNet"),
    "ScalePostprocessor": ("scale_net", "ScaleNet"),
    "ReactPostprocessor": ("react_net", "ReactNet"),
    "AdaScalePostprocessor": ("adascale_net", "AdaScaleANet"),
}
# Those that call `get_fc` are refused by the network itself.
WRONG_ON_COSINE = {
    "NCIPostprocessor": "assumes that the logits are W f + b",
    "fDBDPostprocessor": "assumes that the logits are W f + b",
    "ScalePostprocessor": "rescales the feature, which a cosine head undoes",
    "AdaScalePostprocessor": "rescales the feature, which a cosine head undoes",
    "T2FNormPostprocessor": "relies on the feature's norm, which a cosine head removes",
}
SPECIAL_NETWORKS = {
    "ASCOODNet": ("ascood_net", "ASCOODNet"),  # a --wrapper-net, for any postprocessor
    "cider": ("cider_net", "CIDERNet"),
    "conf_branch": ("conf_branch_net", "ConfBranchNet"),
    "godin": ("godin_net", "GodinNet"),
    "mcd": ("mcd_net", "MCDNet"),
    "npos": ("npos_net", "NPOSNet"),
    "palm": ("palm_net", "PALMNet"),  # scored by mds
    "reweightood": ("cider_net", "CIDERNet"),
    "rotpred": ("rot_net", "RotNet"),
    "t2fnorm": ("t2fnorm_net", "T2FNormNet"),
}


def _list_openood_bases(postprocessor: object) -> list[str]:
    classes = type(postprocessor).__mro__
    return [cls.__name__ for cls in classes if cls.__module__.startswith("openood.")]


def _import_network_class(module: str, name: str) -> Any:
    return getattr(import_module(f"openood.networks.{module}"), name)


def _is_adascale_l(postprocessor: Any) -> bool:
    """Both forms of AdaSCALE are one class. Only the name in its config distinguishes them."""
    adascale = "AdaScalePostprocessor" in _list_openood_bases(postprocessor)
    return adascale and postprocessor.config.postprocessor.name.endswith("_l")


def wrap_network(postprocessor: Any, net: Any) -> nn.Module:
    """Return `net` in the wrapper that `postprocessor` needs. Without it, `ash` is energy."""
    for class_name in _list_openood_bases(postprocessor):
        if class_name in _WRAPPERS:
            module, name = _WRAPPERS[class_name]
            if not isinstance(net, _import_network_class(module, name)):
                name = "AdaScaleLNet" if _is_adascale_l(postprocessor) else name
                return _import_network_class(module, name)(net).eval()
    return net


def build_special_network(name: str, num_classes: int, backbone: Any) -> nn.Module:
    """Return the network that the method `name` is trained with, as OpenOOD builds it."""
    module, class_name = SPECIAL_NETWORKS[name]
    if class_name == "ASCOODNet":
        return _import_network_class(module, class_name)(backbone)
    projection = {"head": "mlp", "feat_dim": 128}
    extra: dict[str, Any] = {"GodinNet": {"feature_size": backbone.feature_size}}
    extra |= dict.fromkeys(("CIDERNet", "NPOSNet", "PALMNet"), projection)
    return _import_network_class(module, class_name)(
        backbone, num_classes=num_classes, **extra.get(class_name, {})
    )


def check_head(postprocessor: Any, net: nn.Module | None) -> None:
    """Raise if `postprocessor` gives wrong scores with a cosine head in `net`."""
    if net is None:
        return
    for class_name in _list_openood_bases(postprocessor):
        if (
            class_name in WRONG_ON_COSINE
            and has_cosine_head(net)
            and not _is_adascale_l(postprocessor)
        ):
            raise UserError(
                f"{class_name} does not work with a cosine head: it {WRONG_ON_COSINE[class_name]}. "
                "Use a network with a linear head."
            )


def check_replicable(postprocessor: Any, recipe: Recipe) -> None:
    """Raise if `postprocessor` cannot score the replicas of `recipe`."""
    if "RotPredPostprocessor" in _list_openood_bases(postprocessor) and recipe.rotates:
        raise UserError(
            f"rotpred asks whether an image is upright, and the recipe {recipe.name} rotates it. "
            "Use a recipe without rotation."
        )
    owners = [
        getattr(getattr(type(postprocessor), method, None), "__qualname__", "")
        for method in ("postprocess", "inference")
    ]
    if owners[0] == "BasePostprocessor.postprocess" and owners[1] != "BasePostprocessor.inference":
        raise UserError(
            f"{type(postprocessor).__name__} computes its scores in `inference`, but replicas are "
            "scored by `postprocess`, which it inherits from MSP. Move the scoring there."
        )


def get_required_inputs(postprocessor: Any) -> frozenset[Input]:
    """Return the inputs that `postprocessor` is known to need before it is tried."""
    section = get_config_section(postprocessor)
    name = section.get("name") or type(postprocessor).__name__
    if getattr(postprocessor, "fused_two_sample", False):
        raise UserError(
            f"{name} scores ID and OOD sets jointly, so it has no per-image score. Run it with "
            "OpenOOD's scripts/eval_ood_forte.py."
        )
    if "GRAMPostprocessor" in _list_openood_bases(postprocessor):  # it hooks every layer
        return frozenset([Input.IMAGES])
    return getattr(postprocessor, "required_inputs", frozenset())


def check_device(postprocessor: Any, device: torch.device) -> None:
    """Raise if OpenOOD's code, which calls `.cuda()`, would leave `device`."""
    expected = "cuda" if torch.cuda.is_available() else "cpu"
    if _list_openood_bases(postprocessor) and device.type != expected:
        raise UserError(
            f"OpenOOD's postprocessors cannot run on --device {device.type} here. "
            f"They use CUDA if there is a GPU, and otherwise the CPU. Give --device {expected}."
        )


def get_config_section(postprocessor: Any) -> dict[str, Any]:
    """Return the `postprocessor` section of its config, which is empty if it has none."""
    config = getattr(postprocessor, "config", None)
    return config.get("postprocessor", {}) if isinstance(config, dict) else {}


def has_pending_sweep(postprocessor: Any) -> bool:
    """Return whether `postprocessor` has still to select its hyperparameters."""
    sweeps = getattr(postprocessor, "APS_mode", get_config_section(postprocessor).get("APS_mode"))
    return bool(sweeps) and not getattr(postprocessor, "hyperparam_search_done", False)


def limit_subspace_dimension(postprocessor: Any, feature_size: int | None) -> None:
    """Reduce ViM's `dim` to below `feature_size`."""
    if (
        "VIMPostprocessor" in _list_openood_bases(postprocessor)
        and 0 < (feature_size or 0) <= postprocessor.dim
    ):
        postprocessor.dim = (feature_size or 0) // 2
        logging.getLogger(__name__).warning(
            f"vim's dim must be below the feature size, {feature_size}, "
            f"so it is {postprocessor.dim} unless a sweep chooses another."
        )


def get_validation_error(
    postprocessor: Any,
    hyperparameters: dict[str, Any],
    feature_size: int | None,
    train_size: int,
) -> str | None:
    """Return why the values exceed the bank or the features. OpenOOD then gives NaN or -3e38."""
    limits = {"K": train_size} if _list_openood_bases(postprocessor) else {}
    if "VIMPostprocessor" in _list_openood_bases(postprocessor) and feature_size:
        limits["dim"] = feature_size - 1
    for name, limit in limits.items():
        if 0 < limit < (value := hyperparameters.get(name, getattr(postprocessor, name, 0))):
            return f"{name} must be at most {limit} here, not {value}"
    return None


def run_setup(postprocessor: Any, net: nn.Module, id_loaders: Any, ood_loaders: Any) -> None:
    """Call `setup` with the wrapper and the gradient mode that `postprocessor` needs."""
    fitted = getattr(postprocessor, "setup_flag", False)
    with torch.enable_grad():
        postprocessor.setup(wrap_network(postprocessor, net.eval()), id_loaders, ood_loaders)
    if "AdaScalePostprocessor" in _list_openood_bases(postprocessor) and not fitted:
        postprocessor.set_hyperparam(postprocessor.get_hyperparam())  # it cannot score until then


def set_hyperparam(postprocessor: Any, values: list[Any]) -> None:
    """Call `set_hyperparam`, and reset what `postprocessor` derived from earlier values."""
    postprocessor.set_hyperparam(values)
    if "DICEPostprocessor" in _list_openood_bases(postprocessor):
        postprocessor.masked_w = None  # or it would keep the mask of the first value
