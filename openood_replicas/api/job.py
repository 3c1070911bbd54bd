"""A job on a network and images: its configuration, benchmark, models and methods."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn

from ..adapters.postprocessor_adapter import FitContext, ImageInputs
from ..backbones.model import Model
from ..config.resolver import (
    ConfigSource,
    RunConfig,
    create_argument_layer,
    create_default_layer,
    create_layer,
)
from ..config.yaml_files import list_builtin_configs
from ..data.benchmark import Benchmark, create_missing_train_error, load_benchmark
from ..data.loaders import Preprocessor, create_openood_loaders
from ..data.preprocessing import ResizeCrop
from ..detectors.base import DETECTORS
from ..device import choose_device, get_loader_worker_count
from ..engine.resource_check import check_resources
from ..engine.runner import open_cached_datasets
from ..engine.selection import Method
from ..engine.views import DataSources
from ..errors import UserError
from ..files import get_default_cache_directory
from ..networks.checkpoint import read_record
from ..plugin.loaders import load_example_images
from ..plugin.protocol import register_dataset
from .checkpoints import find_checkpoints
from .extra_backbone import attach_extra_model, check_extra_backbone, fit_extra_model
from .linear_probe import add_probe, attach_probe_head, draw_validation
from .methods import create_methods, is_builtin, resolve_methods
from .models import load_model

_SET_OPTIONS = ("id_train", "id_val", "id_test", "ood_val", "near", "far")


class Job:
    """Resolves `config` as far as it can without opening data or loading a network."""

    def __init__(self, config: RunConfig) -> None:
        _check_network_options(config)
        self.methods, self.config = resolve_methods(merge_set_options(config))
        check_extra_backbone(self.config, self.methods)
        self._extra_models: dict[ResizeCrop, Model] = {}  # the seeds of a run share one
        self.device = choose_device(config.device)
        self.cache_directory = config.cache_dir or get_default_cache_directory()
        self._start_time = time.time()
        self._record = getattr(config.network, "training_record", {})
        if config.root or config.checkpoint:
            self._record = read_record(self.checkpoints[0])  # type: ignore[arg-type]
        recorded = {"id_data": self._record.get("id_data")}
        if self.config.id_data in (None, recorded["id_data"]):
            recorded["size"] = self._record.get("size")
        self.config = self.config.with_layers(
            create_layer(ConfigSource.RECORD, "the network's record", recorded),
            create_default_layer(id_data="cifar10" if config.has_network else "demo"),
        )
        # Whether another method reads the training set shows only when it is set up.
        builtin_names = [method.source for method in self.methods if is_builtin(method)]
        self._train_readers = [name for name in builtin_names if DETECTORS[name].needs_training_set]
        self.reads_train = bool(self._train_readers) or len(builtin_names) < len(self.methods)

    @property
    def has_builtin_benchmark(self) -> bool:
        """Whether the data is one of the benchmarks in `list`."""
        id_data = self.config.id_data
        return isinstance(id_data, str) and id_data in list_builtin_configs("benchmarks")

    @cached_property
    def checkpoints(self) -> list[Path | None]:
        """The file of each seed. None stands for weights that come from elsewhere."""
        return find_checkpoints(self.config, self.cache_directory)

    @cached_property
    def _temporary_directory(self) -> TemporaryDirectory[str]:
        """For unpacked arrays under `--no-cache`. It is removed with the job."""
        return TemporaryDirectory(prefix="openood-replicas-")

    def open_benchmark(self, keys: Sequence[str]) -> Benchmark:
        """Open the sets `keys`. A built-in training set is opened only if a method may read it."""
        if self.has_builtin_benchmark and not self.reads_train:
            keys = [key for key in keys if key != "train"]
        benchmark = self._load_benchmark(keys, lazy_train=not self._train_readers)
        if reason := benchmark.missing_train:
            if self._train_readers:
                raise create_missing_train_error(self._train_readers[0], reason)
            logging.getLogger(__name__).warning(f"Going on without the training set. {reason}")
        return benchmark

    def _load_benchmark(self, keys: Sequence[str], lazy_train: bool = False) -> Benchmark:
        config = self.config
        benchmark = load_benchmark(
            config.id_data,
            config.data_root,
            size=config.size,
            ood=config.ood,
            only=keys,
            optional_train=True,
            lazy_train=lazy_train and self.has_builtin_benchmark,
            download=config.download,
            cache_dir=self.cache_directory
            if config.cache
            else Path(self._temporary_directory.name),
            classes=config.classes,
            recorded_classes=self._record.get("classes"),
        )
        if not config.is_explicit("id_data"):  # the record knows what training overrode in the YAML
            benchmark.sources = {
                key: source
                for key, source in benchmark.sources.items()
                if key == "classes" or source == ConfigSource.ARGUMENT
            }
        return benchmark

    def load_model(self, checkpoint: Path | None, benchmark: Benchmark) -> Model:
        """Load the network. If it needs a linear probe, its head is not fitted yet."""
        model, probe_reason = load_model(self.config, self.methods, checkpoint, benchmark)
        if not probe_reason:
            return model
        if not benchmark.train and self.has_builtin_benchmark:
            opened = self._load_benchmark(["train"])
            benchmark.train, benchmark.missing_train = opened.train, opened.missing_train
        if benchmark.missing_train:
            raise create_missing_train_error(f"{probe_reason}. It", benchmark.missing_train)
        if not benchmark.train:
            raise UserError(
                f"{probe_reason}.\nThat needs labeled ID images: add `train:` or --id-train."
            )
        return attach_probe_head(model, benchmark)

    def load_fitted_model(self, checkpoint: Path | None, benchmark: Benchmark) -> Model:
        """Load the network, and fit its linear probe and its extra backbone if it has them."""
        model = self.load_model(checkpoint, benchmark)
        # Any other network may have been trained on these images, which then validate nothing.
        can_draw = model.has_unfitted_probe and model.is_published and not benchmark.val
        if can_draw and (count := draw_validation(benchmark)):
            model.notes["validation_images_from_training_set"] = count
        return self.fit_probes(model, benchmark)

    def fit_probes(self, model: Model, benchmark: Benchmark) -> Model:
        """Return `model` with its probe fitted, and with the job's extra backbone."""
        if model.has_unfitted_probe:
            model = add_probe(model, benchmark, self.open_datasets, self.reads_train)
        if not (arch := self.config.extra_backbone):
            return model
        if model.resize_crop not in self._extra_models:
            extra = fit_extra_model(arch, model, benchmark, self.open_datasets)
            self._extra_models[model.resize_crop] = extra
        return attach_extra_model(model, self._extra_models[model.resize_crop])

    def create_methods(self, model: Model, benchmark: Benchmark) -> list[Method]:
        """Build the job's methods for `model`."""
        batch_size, worker_count = model.config.loader_batch_size, model.config.num_workers

        @cache
        def open_images() -> ImageInputs:
            loaders = create_openood_loaders(
                benchmark,
                model.resize_crop,
                Preprocessor(model.resize_crop, model.normalization),
                batch_size=batch_size,
                num_workers=get_loader_worker_count(self.device)
                if worker_count is None
                else worker_count,
            )
            example = load_example_images(loaders["id"]).to(self.device)
            return ImageInputs(
                model.network, loaders["id"], loaders["ood"], model.normalization, example
            )

        context = FitContext(
            dataset=register_dataset(benchmark.name, benchmark.num_classes, model.normalization),
            head=model.info.head,
            feature_size=model.info.feature_size,
            has_logits=True,
            device=self.device,
            batch_size=batch_size,
            open_images=open_images,
        )
        methods = create_methods(self.methods, model.config, context)
        for method in methods:
            if model.extra and method.detector.name == "fusion":
                method.detector.extra_backbone = model.extra.arch
        return methods

    @contextmanager
    def open_datasets(
        self, model: Model, benchmark: Benchmark, methods: Sequence[Method] = ()
    ) -> Iterator[Callable[[str], DataSources]]:
        """Yield a function from a precision to the sets. First check the resources of `methods`."""
        config = self.config
        directory = self.cache_directory if config.cache else None
        settings = self.device, directory, config.batch_size, self._start_time, config.num_workers
        with ExitStack() as stack:
            get_datasets = stack.enter_context(open_cached_datasets(model, benchmark, *settings))
            if model.extra:
                get_extra = stack.enter_context(self.open_datasets(model.extra, benchmark))
                get_datasets = cache(partial(_pair_datasets, get_datasets, get_extra))
            if methods:
                check_resources(methods, get_datasets, config.precision)
            yield get_datasets


def _pair_datasets(
    get_datasets: Callable[[str], Any], get_extra: Callable[[str], Any], precision: str
) -> DataSources:
    """Return the classifier's sources, each with the extra backbone's source of the same set."""
    sets, extra_sets = get_datasets(precision), get_extra(precision)
    return {name: replace(source, extra=extra_sets[name]) for name, source in sets.items()}


def merge_set_options(config: RunConfig) -> RunConfig:
    """Turn `--id-train`, `--near` and the like, or a datamodule, into their benchmark."""
    if hasattr(config.id_data, "get_job_layers"):
        config = config.remove_keys(["id_data"]).with_layers(*config.id_data.get_job_layers())
    names = [name for name in _SET_OPTIONS if config.is_explicit(name)]
    if not names:
        return config
    if config.id_data is not None:
        raise UserError("Give --id-data or your own sets, not both. A YAML file can mix them.")
    sets = {name.removeprefix("id_"): getattr(config, name) for name in names}
    return config.remove_keys(names).with_layers(create_argument_layer(id_data=sets))


def _check_network_options(config: RunConfig) -> None:
    if not isinstance(config.network, nn.Module | None):
        raise UserError(
            f"`network` must be an nn.Module, not a {type(config.network).__name__}. For a file, "
            "use checkpoint=."
        )
    has_file = config.root or config.checkpoint
    sources = [config.network, config.root, config.checkpoint, config.tvs_pretrained or None]
    if sum(source is not None for source in sources) > 1:
        raise UserError("Give only one of --root, --checkpoint, --tvs-pretrained and a network.")
    if config.weights and not has_file:
        raise UserError("--weights selects among the weights in a --checkpoint or --root.")
    if config.wrapper_net and not has_file:
        raise UserError("--wrapper-net is for weights that were trained in it. Add --root DIR.")
    if config.is_explicit("tvs_version") and not config.tvs_pretrained:
        raise UserError("--tvs-version selects among torchvision's weights. Add --tvs-pretrained.")
