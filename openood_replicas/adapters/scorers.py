"""Functions of images and pytorch-ood detectors, as OpenOOD-style postprocessors."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..detectors.base import Hyperparameters, Input
from ..errors import UserError
from ..plugin.protocol import Loaders, get_module_device
from .feature_adapters import ScoreGuard, get_required_parameters, get_weight_and_bias
from .replay import PrecomputedBatch


class ImageFunction:
    """`function(images)` or `function(net, images)`. `swept_keys` are its swept parameters."""

    def __init__(self, function: Callable[..., Tensor], swept_keys: Sequence[str] = ()) -> None:
        self.function, self.swept_keys = function, swept_keys
        self.hyperparameters: Hyperparameters = {}
        self.takes_network = len(get_required_parameters(function)) > 1
        self.required_inputs = frozenset(() if self.takes_network else [Input.IMAGES])
        self.guard = ScoreGuard()

    def setup(self, net: nn.Module, id_loaders: Loaders, ood_loaders: Loaders) -> None:
        pass

    def set_hyperparam(self, values: Sequence[Any]) -> None:
        self.hyperparameters = dict(zip(self.swept_keys, values, strict=True))

    def postprocess(self, net: nn.Module, data: Any) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            predictions = net(data).argmax(1)
        networks = [net] if self.takes_network else []
        score = partial(self.function, *networks, **self.hyperparameters)
        return predictions, self.guard.compute_scores(score, data, "the function")


class PytorchOODPostprocessor:
    """A pytorch-ood `detector`, or a `partial` of its class. Its outlier scores are negated.

    A detector with `predict_features` or `predict_logits` is given those outputs. If it holds a
    model of its own, `PostprocessorAdapter` first checks that this gives the same scores.
    """

    setup_flag = False

    def __init__(self, detector: Any) -> None:
        self.detector, cls = detector, getattr(detector, "func", detector)
        self.input = Input.IMAGES
        for candidate in (Input.LOGITS, Input.FEATURES):
            # Every subclass has both methods, and some leave them as the base class's stubs.
            module = getattr(getattr(cls, f"predict_{candidate}", None), "__module__", None)
            if module not in (None, "pytorch_ood.api"):
                self.input = candidate
        self.required_inputs = frozenset([self.input])

    def set_hyperparam(self, values: Sequence[Any]) -> None:
        raise UserError("A pytorch-ood detector is not swept. Give each hyperparameter one value.")

    def _create_detector(self, net: Any) -> Any:
        name, required = self.detector.func.__name__, get_required_parameters(self.detector)
        has_head = hasattr(net, "get_fc_layer") and (hasattr(net, "fc") or "head" in required)
        head = copy.deepcopy(net.get_fc_layer()) if has_head else None
        arguments: dict[str, Any] = {"model": net, "head": head}
        if self.input != Input.IMAGES:
            arguments |= {"model": None, "encoder": None}
        if {"w", "b"} & set(required):
            arguments["w"], arguments["b"] = get_weight_and_bias(head, name).values()
        if missing := [key for key in required if key not in arguments]:
            raise UserError(
                f"{name} needs `{missing[0]}`. Give it with --set, or pass an instance."
            )
        return self.detector(**{key: arguments[key] for key in required})

    def _can_use_outputs(self, data: Any) -> bool:
        models = [getattr(self.detector, name, None) for name in ("encoder", "model", "backbone")]
        has_model = any(model is not None for model in models)
        return self.input != Input.IMAGES and (isinstance(data, PrecomputedBatch) or not has_model)

    @torch.no_grad()
    def _compute_outputs(self, net: nn.Module, data: Any) -> Tensor:
        return net(data, return_feature=True)[1] if self.input == Input.FEATURES else net(data)

    def setup(self, net: Any, id_loaders: Loaders, ood_loaders: Loaders) -> None:
        if isinstance(self.detector, partial):
            self.detector = self._create_detector(net)
        device = get_module_device(net)
        detector = self.detector.to(device)
        for value in vars(detector).values():
            if isinstance(value, nn.Module):
                value.eval()
        if not detector.requires_fit or self.setup_flag:
            return
        train = id_loaders["train"]
        if not isinstance(train, DataLoader) or self._can_use_outputs(None):
            batches = [
                (self._compute_outputs(net, x["data"].to(device)), x["label"]) for x in train
            ]
            outputs, labels = map(torch.cat, zip(*batches, strict=True))
            getattr(detector, f"fit_{self.input}")(outputs, labels.to(outputs.device))
        else:
            collate = partial(_collate_pairs, train.collate_fn)
            options: dict[str, Any] = {"num_workers": train.num_workers, "collate_fn": collate}
            options["multiprocessing_context"] = train.multiprocessing_context
            detector.fit(DataLoader(train.dataset, train.batch_size, **options))
        self.setup_flag = True

    def postprocess(self, net: nn.Module, data: Any) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            predictions = net(data).argmax(1)
        if self._can_use_outputs(data):
            predict = getattr(self.detector, f"predict_{self.input}")
            return predictions, -predict(self._compute_outputs(net, data))
        return predictions, -self.detector(data)


def _collate_pairs(collate: Callable[[Any], Any], samples: Any) -> tuple[Tensor, Tensor]:
    batch = collate(samples)
    return batch["data"], batch["label"]
