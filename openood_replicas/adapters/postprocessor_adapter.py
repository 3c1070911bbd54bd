"""Any OpenOOD-style postprocessor as a `Detector`, and the context that methods are built in."""

import copy
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..backbones.extractor import FeatureExtractor
from ..data.preprocessing import Normalization
from ..detectors.base import Detector, Hyperparameters, Input, Outputs
from ..errors import UserError, get_first_line
from ..networks.copies import copy_for_inference
from ..plugin import workarounds
from ..plugin.loaders import LoaderSource, create_replica_loader
from ..plugin.protocol import Loaders
from ..replicas.draws import restore_random_state, seed_globals
from .feature_adapters import convert_scores
from .replay import PrecomputedBatch, ReplayNetwork, add_feature_interface, create_replay_loaders

_ENVIRONMENT_ERRORS = (UserError, OSError, MemoryError, torch.OutOfMemoryError)


@dataclass(frozen=True)
class ImageInputs:
    """The network and the images, for a method that runs the network itself."""

    network: nn.Module
    id_loaders: Loaders
    ood_loaders: Loaders
    normalization: Normalization | None
    example: Tensor  # a few normalized ID images, on the device


@dataclass(frozen=True)
class FitContext:
    """What a front end offers to the methods that it builds.

    Attributes:
        dataset: The `dataset` section of a postprocessor's config.
        head: The layer that maps the features to the logits, if there is one.
        feature_size: The feature width, or None if there are only logits.
        has_logits: False for stored features without logits and head.
        device: Where the outputs are.
        batch_size: The batch size for a postprocessor's own code.
        open_images: Returns the network and the images. It is None for stored features.
    """

    dataset: dict[str, Any]
    head: nn.Module | None
    feature_size: int | None
    has_logits: bool
    device: torch.device
    batch_size: int
    open_images: Callable[[], ImageInputs] | None = None


@contextmanager
def report_failure(name: str, is_openood: bool = True) -> Iterator[None]:
    """Convert an exception in OpenOOD's code to a `UserError`. The user's keeps its traceback."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except Exception as error:
        if not is_openood or isinstance(error, UserError | OSError | MemoryError):
            raise
        raise UserError(
            f"OpenOOD's {name} fails here ({type(error).__name__}: {get_first_line(error)}).\n"
            "docs/openood.md lists those that need a network of their own or do not run."
        ) from error


def _copy_postprocessor(
    postprocessor: Any, memo: dict[int, Any], shared_types: tuple[type, ...] = ()
) -> Any:
    """Deep-copy `postprocessor`. Configs are shared, since OpenOOD v1.5's cannot be copied."""
    for value in getattr(postprocessor, "__dict__", {}).values():
        if isinstance(value, shared_types) or type(value).__name__ == "Config":
            memo = memo | {id(value): value}
    return copy.deepcopy(postprocessor, dict(memo))


def _select_first_images(loaders: Loaders) -> Loaders:
    subsets = {}
    for name in ("train", "val", "test"):
        if loaders.get(name) is not None:
            images = LoaderSource.from_loader(loaders[name], None)  # type: ignore[arg-type]
            subsets[name] = images.select_rows(np.arange(min(len(images), 64))).loader
    return subsets


class _TrackedLoaders(dict[str, Any]):
    """Records which splits a postprocessor reads, and names a missing one."""

    def __init__(self, loaders: Loaders, method_name: str) -> None:
        super().__init__(loaders)
        self.method_name, self.accessed_splits = method_name, set[str]()

    def __getitem__(self, split: str) -> Any:
        self.accessed_splits.add(split)
        return super().__getitem__(split)

    def __missing__(self, split: str) -> Any:
        raise UserError(f"{self.method_name} reads the `{split}` set, which is missing.")


class PostprocessorAdapter(Detector):
    """Runs a postprocessor on replayed outputs if that gives its real scores, or else on images.

    It works on its own copies of the postprocessor, the network and the head.

    Args:
        postprocessor: An object with `setup` and `postprocess`.
        hyperparameters: The configured values, for the results, if it has no config.
        context: The front end's inputs.
    """

    needs_training_set = False  # the postprocessor reads the set itself, if it needs it

    def __init__(
        self, postprocessor: Any, hyperparameters: Hyperparameters, context: FitContext
    ) -> None:
        super().__init__()
        self.hyperparameters, self.context = hyperparameters, context
        self.unchecked_grid: list[Hyperparameters] = []  # swept values to check the replay with
        self.is_openood = type(postprocessor).__module__.startswith("openood.")
        self.images = context.open_images and context.open_images()
        self.memo: dict[int, Any] = {}  # leads references to the network to this adapter's copy
        if self.images:
            network = copy_for_inference(self.images.network).to(context.device)
            self.memo = {id(self.images.network): network, id(network): network}
            self.network = network
        self.unfitted = _copy_postprocessor(postprocessor, self.memo)
        self.required_inputs = workarounds.get_required_inputs(self.unfitted)
        workarounds.check_device(postprocessor, context.device)
        workarounds.check_head(self.unfitted, self.network if self.images else context.head)
        workarounds.limit_subspace_dimension(self.unfitted, context.feature_size)

    def get_hyperparameters(self) -> Hyperparameters:
        section = workarounds.get_config_section(self.unfitted)
        configured = section.get("postprocessor_args") or self.hyperparameters
        return {key: getattr(self.unfitted, key, value) for key, value in configured.items()}

    def get_validation_error(self, hyperparameters: Hyperparameters, train_size: int) -> str | None:
        return workarounds.get_validation_error(
            self.unfitted, hyperparameters, self.context.feature_size, train_size
        )

    def check_recipe(self, recipe: Any) -> None:
        workarounds.check_replicable(self.unfitted, recipe)

    @property
    def has_read_training_set(self) -> bool:
        return "train" in self.accessed_splits and self.context.feature_size is not None

    def finish(self, data: Any) -> None:
        if data.sampler and getattr(self.unfitted, "setup_flag", False):
            raise UserError(
                f"{self.name} is fitted already, so it cannot be fitted on replicas. "
                "Pass an instance that is not fitted, or use bank='clean'."
            )
        with report_failure(self.name, self.is_openood):
            self.reads_images = False
            if not data.sets or Input.IMAGES in self.required_inputs or not self._try_replay(data):
                assert self.images
                id_loaders = dict(self.images.id_loaders)
                if data.sampler and "train" in id_loaders and self.images.normalization:
                    id_loaders["train"] = create_replica_loader(
                        id_loaders["train"], data.sampler, self.images.normalization
                    )
                self._fit_on_images(id_loaders, self.images.ood_loaders)

    def _try_replay(self, data: Any) -> bool:
        """Fit on replayed outputs, and return whether that gives the scores of real images."""
        context = self.context
        self.replay_network = ReplayNetwork(context.head, context.feature_size).to(context.device)
        try:
            loaders = create_replay_loaders(data, context.batch_size)
            self._run_setup(self.replay_network, self.memo, *loaders)
            if self._matches_images(data):
                return True
            reason = "its scores differ on stored features"
        except _ENVIRONMENT_ERRORS:
            raise
        except Exception as error:
            if not self.images:
                raise self._convert_replay_error(error) from error.__cause__
            if not self.is_openood and self._is_raised_on_images(error):
                raise
            reason = f"{type(error).__name__}: {get_first_line(error)}"
        message = f"{self.name} needs more than features, so it makes its own forward passes"
        log = logging.getLogger(__name__)
        log.warning(f"{message}." if self.is_openood else f"{message} ({reason}).")
        return False

    def _matches_images(self, data: Any) -> bool:
        """Score a few images with each value of the sweep, from outputs and from pixels."""
        if not self.images:  # there is nothing to compare with, but a failure shows here
            outputs = next(data.iter_outputs(next(iter(data.sets))))[0]
            self.postprocess(outputs[:8], {})
            return True
        self.image_network = add_feature_interface(
            self.network, self.context.head, self.images.example
        )
        with torch.no_grad():
            outputs = Outputs.from_tensors(FeatureExtractor(self.network, ())(self.images.example))
        train_size = len(data.sets.get("train", ()))
        grid = [
            x for x in self.unchecked_grid if x and not self.get_validation_error(x, train_size)
        ]
        for hyperparameters in [{}, *grid]:
            replayed = self.postprocess(outputs, hyperparameters)[1].double()
            expected = self.postprocess(self.images.example, hyperparameters)[1].double()
            if not torch.allclose(replayed, expected, rtol=1e-4, atol=1e-6, equal_nan=True):
                return False
        self.unchecked_grid.clear()  # shared with the copies that are fitted later
        return True

    def _convert_replay_error(self, error: Exception) -> Exception:
        """Return what to raise when there are no images to fall back to."""
        substitutes = PrecomputedBatch.__name__, ReplayNetwork.__name__
        if self.context.head is None and "fc" in str(error):
            return UserError(
                f"{self.name} reads the head. Add head.npz, with its `weight` and `bias`, to the "
                "features."
            )
        if self.is_openood or any(name in str(error) for name in substitutes):
            return UserError(
                f"{self.name} needs more than features, logits and the head "
                f"({get_first_line(error)}).\nRun it on the network and the images, without "
                "--features."
            )
        return error

    def _is_raised_on_images(self, error: Exception) -> bool:
        """Return whether a few images cause `error` too. A whole pass would only delay it."""
        assert self.images
        loaders = map(_select_first_images, (self.images.id_loaders, self.images.ood_loaders))
        try:
            self._fit_on_images(*loaders)
            self.postprocess(self.images.example, {})
        except Exception as image_error:
            return repr(image_error) == repr(error)
        return False

    def _fit_on_images(self, id_loaders: Loaders, ood_loaders: Loaders) -> None:
        """Each fit has its own network, since `setup` may change the weights."""
        assert self.images
        network = copy_for_inference(self.network)
        self.image_network = add_feature_interface(network, self.context.head, self.images.example)
        self.reads_images = True
        memo = {id(self.network): network, id(network): network}
        self._run_setup(self.image_network, memo, id_loaders, ood_loaders)

    def _run_setup(
        self, network: nn.Module, memo: dict[int, Any], id_loaders: Loaders, ood_loaders: Loaders
    ) -> None:
        postprocessor = _copy_postprocessor(self.unfitted, memo)
        loaders = _TrackedLoaders(id_loaders, self.name)
        if id_loaders:
            with restore_random_state():
                seed_globals(0)  # some postprocessors draw a random part of the training set
                workarounds.run_setup(postprocessor, network, loaders, ood_loaders)
        self.fitted = {"{}": postprocessor}  # by the repr of the hyperparameters
        self.fitted_memo, self.accessed_splits = memo, loaders.accessed_splits
        self.call_count = 0

    def _get_fitted(self, hyperparameters: Hyperparameters) -> Any:
        """Keep a copy for each combination, since applying one can be as slow as a fit."""
        key = repr(hyperparameters)
        if key not in self.fitted:
            shared_types = (np.ndarray, Tensor, nn.Module)
            postprocessor = _copy_postprocessor(self.fitted["{}"], self.fitted_memo, shared_types)
            workarounds.set_hyperparam(postprocessor, list(hyperparameters.values()))
            self.fitted[key] = postprocessor
        return self.fitted[key]

    def postprocess(
        self, source: Outputs | Tensor, hyperparameters: Hyperparameters
    ) -> tuple[Tensor, Tensor]:
        """Return the predicted class and the score of each image, from outputs or from images."""
        postprocessor = self._get_fitted(hyperparameters)
        is_replay = isinstance(source, Outputs)
        network = self.replay_network if is_replay else self.image_network
        network = workarounds.wrap_network(postprocessor, network)
        tensors = source.tensors[:2] if isinstance(source, Outputs) else [source]
        predictions, scores = [], []
        for batch in zip(*(x.split(self.context.batch_size) for x in tensors), strict=True):
            count, device = len(batch[0]), batch[0].device
            with torch.inference_mode(False), torch.enable_grad(), restore_random_state():
                seed_globals(self.call_count)
                self.call_count += 1
                # A new leaf for gradients. Never one image, whose axis some methods squeeze away.
                copies = 2 if count == 1 else 1
                inputs = [torch.cat([x.detach()] * copies).contiguous() for x in batch]
                data = PrecomputedBatch(*inputs) if is_replay else inputs[0]
                prediction, score = postprocessor.postprocess(network, data)
            predictions.append(torch.as_tensor(prediction).detach().flatten()[:count].to(device))
            scores.append(convert_scores(score, len(data), self.name)[:count].to(device))
        return torch.cat(predictions), torch.cat(scores)

    def score_grid(self, outputs: Any, grid: Sequence[Hyperparameters]) -> Tensor:
        with report_failure(self.name, self.is_openood):
            return torch.stack([self.postprocess(outputs, values)[1] for values in grid])
