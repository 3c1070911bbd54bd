"""Any method as an OpenOOD postprocessor, on clean images or on replicas."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..adapters.factory import (
    create_builtin_detector,
    create_method,
    get_method_name,
    hash_source_file,
    import_method,
)
from ..adapters.postprocessor_adapter import FitContext, ImageInputs, PostprocessorAdapter
from ..backbones.inspection import inspect_model
from ..backbones.torch_backbone import hash_network
from ..config.postprocessors import (
    MethodConfig,
    Section,
    create_section_layer,
    find_explicit_keys,
    find_section,
    get_search_space,
    strip_list_suffixes,
)
from ..config.resolver import RunConfig, create_argument_layer, create_default_layer, resolve_config
from ..data.precedence import add_default_recipe, add_network_layers, get_network_recipe
from ..data.preprocessing import Normalization
from ..detectors.base import DETECTORS
from ..engine.scoring import compute_device_scores
from ..engine.selection import Method, fit_and_select_methods
from ..errors import UserError, validate_choices
from ..names import DEFAULT_REPLICAS, is_import_path
from . import workarounds
from .benchmarks import get_dataset_benchmark
from .importer import find_openood_configs
from .loaders import (
    LoaderSources,
    find_normalization,
    get_clean_loaders,
    get_scored_dataset,
    load_example_images,
)
from .protocol import Loaders, Postprocessor, get_module_device


def configure_method(name: str, section: Section) -> MethodConfig:
    """Return the method `name`, a built-in detector or `module:Name`, as `section` sets it up."""
    section = section | {"name": name}
    layers = (create_section_layer(name, section),)
    section = {key: value for key, value in section.items() if key != "replica_args"}
    if is_import_path(name):
        import_method(name)  # so that an error shows now, and not in `setup`
    else:
        create_builtin_detector(name, section)
    explicit_keys = find_explicit_keys(section, [find_openood_configs()])
    return MethodConfig(name, name, section, explicit_keys, layers=layers)


class DetectorPostprocessor(Postprocessor):
    """A postprocessor for `method`. Each `setup` fits and sweeps, on a copy of the network."""

    weights: str | None = None  # a hash of the network that `setup` was given

    def __init__(self, method: MethodConfig, config: Any = None) -> None:
        if len({"mean", "std"} & {key for layer in method.layers for key in layer.values}) == 1:
            raise UserError("Pass both mean and std, or neither.")
        self.method, self.config = method, config
        self.args_dict = get_search_space(method.section)
        if workarounds.has_pending_sweep(method.source):
            self.args_dict = strip_list_suffixes(method.source.args_dict)
        self.APS_mode = bool(self.args_dict)
        self.configured_search_space = dict(self.args_dict)
        self.fixed_hyperparameters: dict[str, Any] = {}  # from `set_hyperparam`
        self.source_hash = hash_source_file(method.source)

    def __getstate__(self) -> dict[str, Any]:
        """OpenOOD pickles a postprocessor, and calls `setup` again after loading it."""
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}

    @property
    def base(self) -> Any:
        """The method's source, or the class of a built-in detector."""
        source = self.method.source
        return DETECTORS.get(source, source) if isinstance(source, str) else source

    @property
    def replicas(self) -> int:
        """The number of replicas of each image, or 0 if the clean image is scored."""
        return self.method.replica_counts[-1]

    def describe_settings(self) -> str:
        """Return all that decides the scores, apart from the network and the data."""
        method = self.method
        section = workarounds.get_config_section(method.source) or method.section
        values = [dict(layer.values) for layer in method.layers]
        return repr([section, self.source_hash, self.args_dict, method.replica_counts, values])

    def get_method_config(self) -> MethodConfig:
        """Return `method`, with the changes that were made through OpenOOD's protocol."""
        method, search_space = self.method, strip_list_suffixes(self.args_dict)
        if search_space and not self.APS_mode:
            method = replace(method, layers=(create_argument_layer(sweep=False), *method.layers))
        if not self.APS_mode:
            search_space = {key: [value] for key, value in self.fixed_hyperparameters.items()}
        elif search_space == self.configured_search_space:
            search_space = {}
        explicit_keys = method.explicit_keys.union(search_space)
        return replace(method, search_space=search_space, explicit_keys=explicit_keys)

    def setup(self, net: nn.Module, id_loader_dict: Loaders, ood_loader_dict: Loaders) -> None:
        """Fit the detector, and select its hyperparameters on the validation sets.

        OpenOOD's Evaluator calls this for you. Every call fits again.

        Args:
            net: The classifier. Scoring uses a copy of it as it is now.
            id_loader_dict: The `train`, `val` and `test` loaders. Each batch is a dictionary with
                normalized images under `data` and their classes under `label`.
            ood_loader_dict: The OOD loaders. Without a `val` loader, nothing is swept.
        """
        id_loaders = get_clean_loaders(id_loader_dict, ood_loader_dict)
        self._candidate: Any = None
        if id_loaders:  # otherwise the first batch to score is the example
            self._fit_detector(
                net, id_loaders, ood_loader_dict or {}, load_example_images(id_loaders)
            )

    def _fit_detector(
        self, net: Any, id_loaders: Loaders, ood_loaders: Loaders, example: Tensor
    ) -> None:
        net.eval()
        is_parallel = isinstance(net, nn.DataParallel | nn.parallel.DistributedDataParallel)
        network = net.module if is_parallel else net
        record = getattr(net, "training_record", None) or getattr(network, "training_record", {})
        dataset, device = get_scored_dataset(id_loaders), get_module_device(net)
        benchmark, image_size = get_dataset_benchmark(dataset), example.shape[-1]

        config = resolve_config(*self.method.layers)
        normalization = find_normalization(dataset)  # the record's may not be the loader's
        if config.mean and config.std:
            normalization = Normalization(config.mean, config.std)
        config = add_default_recipe(
            add_network_layers(config, record, benchmark), record, image_size
        )
        images = ImageInputs(network, id_loaders, ood_loaders, normalization, example.to(device))
        methods = self._create_methods(config, images, benchmark.name)
        specs = [spec for method in methods for spec in method.specs]
        if not normalization and any(spec.count or spec.bank_sampler for spec in specs):
            raise UserError(
                "Replicas are made from unnormalized images, but the loader's normalization cannot "
                "be read from its preprocessor. Pass mean= and std= to ReplicaMedian."
            )

        recipe = normalization and get_network_recipe(record, benchmark, image_size)
        loaders = {**id_loaders, "ood_val": ood_loaders.get("val")}
        sources = LoaderSources(network, loaders, normalization, config.layers, recipe)
        self._selected, self.precision = fit_and_select_methods(
            methods, sources.get_datasets, config.precision, device
        )
        self._candidate, sweep = next(iter(self._selected.items()))
        self._create_views = partial(sources.create_views, self.precision)
        self.weights, self.setup_flag, self.hyperparam_search_done = hash_network(net), True, True
        if sweep:
            settings = self._candidate.to_dict()
            values = [f"{key} = {value}" for key, value in settings["hyperparameters"].items()]
            if len(config.augment) > 1:
                values.append(f"the recipe {settings['recipe'].get('name', 'transform')}")
            logging.getLogger(__name__).warning(f"The sweep selected {', '.join(values)}.")

    def _create_methods(self, config: RunConfig, images: ImageInputs, name: str) -> list[Method]:
        info = inspect_model(images.network, images.example[:2], config.layers)
        configured_name = self.config and self.config.get("dataset", {}).get("name")
        dataset = {"name": configured_name or name, "num_classes": info.class_count}
        device, batch_size = images.example.device, config.loader_batch_size
        context = FitContext(
            dataset, info.head, info.feature_size, True, device, batch_size, lambda: images
        )
        return [create_method(self.get_method_config(), config, context)]

    def postprocess(self, net: nn.Module, data: Tensor) -> tuple[Tensor, Tensor]:
        """Score a batch of images.

        Args:
            net: The classifier. After `setup`, the copy made there is used in its place.
            data: Normalized images, of shape (N, 3, H, W).

        Returns:
            The predicted class and the score of each image. A higher score means in-distribution.
        """
        if getattr(self, "_candidate", None) is None:
            if self.setup_flag or getattr(self.base, "needs_training_set", False):
                raise UserError("Call `setup`, with a training loader, before scoring images.")
            self._fit_detector(net, {}, {}, data.detach()[:8])
        views, candidate = self._create_views(data), self._candidate
        scores = compute_device_scores(views, [candidate])[0]
        if isinstance(candidate.detector, PostprocessorAdapter) and candidate.detector.reads_images:
            hyperparameters = candidate.hyperparameter_values
            classes = candidate.detector.postprocess(views.get_inputs(), hyperparameters)[0]
        else:
            classes = views.clean.logits.argmax(1)
        if data.device.type == "mps":  # which has no float64
            scores = scores.float()
        return classes.to(data.device), scores.to(data.device)

    def _list_swept_keys(self) -> list[str]:
        return list(strip_list_suffixes(self.args_dict) or getattr(self.base, "sweepable", []))

    def set_hyperparam(self, hyperparam: Sequence[Any]) -> None:
        """Set the swept hyperparameters, in the order of `args_dict`."""
        self.fixed_hyperparameters = dict(zip(self._list_swept_keys(), hyperparam, strict=False))
        if getattr(self, "_candidate", None):
            self._candidate = replace(
                self._candidate, hyperparameter_values=self.fixed_hyperparameters
            )

    def get_hyperparam(self) -> list[Any]:
        """Return the values of the swept hyperparameters, in the order of `args_dict`."""
        values = (self.method.section.get("postprocessor_args") or {}) | self.fixed_hyperparameters
        if getattr(self, "_candidate", None):
            values = self._candidate.to_dict()["hyperparameters"]
        return [values.get(key, getattr(self.base, key, None)) for key in self._list_swept_keys()]


class CODPostprocessor(DetectorPostprocessor):
    """COD as an OpenOOD postprocessor, for any `nn.Module`.

    COD divides the norm of the feature by the Mahalanobis distances of the network's blocks. It is
    designed for a cosine head.

    Args:
        config: An OpenOOD config with a `postprocessor` section like that of `cod.yml`. Its values
            take precedence over the other arguments.
        layers: The names of the modules that end the early blocks. The feature is always the last
            block. The built-in networks, and OpenOOD's ResNets and DenseNet3, need no names.
        select_layers: Whether to keep only the blocks that distinguish training images from
            rotated copies, as in section 5.1 of the paper. It is ignored if there is a `config`.
        precision: `fp32`, `bf16` or `fp16` for the network. `auto` uses the device's fastest one,
            if it ranks a sample of images as fp32 does.
    """

    def __init__(
        self,
        config: Any = None,
        *,
        layers: Sequence[str] | None = None,
        select_layers: bool = False,
        precision: str = "auto",
    ) -> None:
        section = {"postprocessor_args": {"select_layers": select_layers}}
        method = configure_method("cod", dict(config["postprocessor"]) if config else section)
        arguments = create_argument_layer(
            layers=layers, precision=None if precision == "auto" else precision
        )
        if config:  # as documented, and unlike elsewhere
            arguments = replace(arguments, source=method.layers[0].source)
        super().__init__(replace(method, layers=(*method.layers, arguments)), config)


class ReplicaMedian(DetectorPostprocessor):
    """An OpenOOD postprocessor that takes the median of another's scores over replicas.

    A replica is a randomly augmented copy of an image. The predicted class is the clean image's.

    Args:
        base: The method that scores each replica. It is one of these:

            - The name of a built-in detector, such as `"knn"`.
            - A postprocessor instance. A copy of it is fitted and swept. It may use gradients, and
              it gets a wrapper such as ASHNet if it needs one.
            - A pytorch-ood detector. It is fitted if it needs to be, and its sign is reversed.
            - A function `f(images)` or `f(net, images)`, or any other method of your own that
              `evaluate` takes. Its score must be higher for ID images.
        replicas: The number of replicas of each image, 8 by default.
        augment: The recipe, which is the augmentation that makes the replicas: a name such as
            `"crop_flip"`, a YAML file or a torchvision transform. Given a list, the validation sets
            select one. The default is that of your benchmark's YAML, or else the recipe that the
            network was trained with, or else the built-in benchmark's.
        sampling: `stratified` (the default) spreads an image's shifts, flips and angles evenly over
            its replicas. `random` draws each replica independently, as the paper does.
        reduce: How the replicas give one score: the `median` or the `mean` of their scores, or
            `features`, which averages the network's outputs and scores them once. The default is
            `median`, and `features` for `fusion`.
        seed: The seed of the replicas, 0 by default.
        bank: The images that `base` is fitted on. `clean` is the training images, and `augmented`
            is one replica of each. `auto` (the default) uses the clean ones, but guards against
            replicas that fall outside a clean fit. It shrinks the covariance of the built-in
            Mahalanobis detectors, and uses `augmented` for another method if a check finds a need.
        mean: The mean that the images were normalized with. It is needed only if it cannot be read
            from the loader's preprocessor.
        std: The standard deviation that goes with `mean`.
        precision: `fp32`, `bf16` or `fp16` for the network, or `auto` for the device's fastest one
            that ranks a sample of images as fp32 does. The default is `auto` for a built-in
            detector, and `fp32` for any other `base`.
        layers: For `cod`, the names of the modules that end the network's early blocks.
    """

    def __init__(  # noqa: PLR0913 (a documented signature)
        self,
        base: Any,
        replicas: int = DEFAULT_REPLICAS,
        *,
        augment: Any = None,
        sampling: str | None = None,
        reduce: str | None = None,
        seed: int | None = None,
        bank: str | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        precision: str | None = None,
        layers: Sequence[str] | None = None,
    ) -> None:
        if isinstance(base, str):
            validate_choices("detector", [] if is_import_path(base) else [base], DETECTORS)
            method = configure_method(base, find_section(base, []))
        elif isinstance(base, DetectorPostprocessor) and not any(base.method.replica_counts):
            method = base.method
        else:
            name, defaults = get_method_name(base), create_default_layer(precision="fp32")
            method = MethodConfig(name, base, {"name": name}, layers=(defaults,))
        arguments = create_argument_layer(
            replicas=replicas,
            augment=augment,
            sampling=sampling,
            reduce=reduce,
            seed=seed,
            bank=bank,
            mean=mean,
            std=std,
            precision=precision,
            layers=layers,
        )
        method = replace(method, replica_counts=(replicas,), layers=(arguments, *method.layers))
        super().__init__(method, getattr(base, "config", None))
        if isinstance(base, DetectorPostprocessor) and method.source is not base:
            self.args_dict, self.APS_mode = base.args_dict, base.APS_mode
            self.fixed_hyperparameters = base.fixed_hyperparameters
