"""`register()`: patches OpenOOD's factories and entry points to use this package."""

import argparse
import inspect
import logging
import os
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from ..backbones.torch_backbone import hash_network
from ..config.postprocessors import create_section_layer, find_section, get_replica_counts
from ..config.resolver import resolve_config
from ..config.yaml_files import CONFIG_DIRECTORY, merge_configs
from ..data.benchmark_config import BenchmarkConfig, has_ood_validation_set
from ..detectors.base import DETECTORS
from ..errors import UserError
from ..names import get_file_stem, split_name
from ..networks.checkpoint import get_record_path, read_record
from . import benchmarks, factory, networks
from .importer import (
    find_openood_configs,
    import_openood,
    patch_function,
    patch_method,
    reject_incompatible_checkout,
)


@cache
def register() -> None:
    """Add our detectors, networks and benchmarks to OpenOOD, and a `replica_` form of each method.

    Call it before you import OpenOOD. A second call does nothing. It replaces OpenOOD's `ssd` and
    `nnguide` with ours. On a machine without CUDA, it also makes `.cuda()` do nothing. On Linux,
    it sets the start method of `multiprocessing` to `fork`, as OpenOOD's scripts expect.
    """
    import_openood()
    with reject_incompatible_checkout():
        benchmarks.install_benchmarks()
        networks.install_networks()
        _install_postprocessors()
    if os.environ.get("OPENOOD_REPLICAS_SCRIPT"):
        patch_method(argparse.ArgumentParser, "add_argument", _add_argument_without_choices)


def register_benchmark(
    id_data: str | Path | BenchmarkConfig,
    name: str | None = None,
    *,
    size: int | None = None,
    ood: Sequence[str] | None = None,
) -> str:
    """Register a benchmark with OpenOOD's Evaluator. This also calls `register`.

    Args:
        id_data: A benchmark's YAML file, a dictionary with the same keys, or the name of a
            built-in benchmark. It must give the image size, the mean and the std.
        name: The name to register. The default is the benchmark's own.
        size: The resolution of the files for MedMNIST, and the input size for other images.
        ood: The names of the OOD sets to use. The default is all of them.

    Returns:
        The name to pass to the Evaluator, as in `Evaluator(net, name, ...)`.
    """
    register()
    return benchmarks.add_benchmark_source(id_data, name, size, ood)


def _install_postprocessors() -> None:
    from openood import datasets, evaluation_api, pipelines, postprocessors, utils
    from openood.evaluation_api.postprocessor import get_postprocessor

    registry = factory.get_registry()
    for name, entry in registry.items():
        if getattr(entry, "__module__", "").startswith("openood."):
            factory.builtin[name] = entry
    factory.builtin_yaml_factory.append(postprocessors.get_postprocessor)
    replica_names = [f"replica_{name}" for name in {*registry, *DETECTORS, *factory.YAML_ONLY}]
    for name in filter(factory.is_plugin_postprocessor, [*DETECTORS, *replica_names]):
        registry[name] = partial(factory.from_config, name)
    patch_function(get_postprocessor, _create_evaluator_postprocessor)
    patch_function(postprocessors.get_postprocessor, _create_pipeline_postprocessor)
    patch_function(pipelines.get_pipeline, _create_pipeline)
    patch_function(datasets.get_ood_dataloader, _create_ood_loaders)
    patch_function(utils.launch, _launch_registered)
    patch_method(evaluation_api.Evaluator, "__init__", _initialize_evaluator)


def _initialize_evaluator(original: Any, *args: Any, **kwargs: Any) -> None:
    """Check the preprocessing and any unpickled postprocessor, then call `Evaluator.__init__`."""
    from openood.evaluation_api.preprocessor import get_default_preprocessor

    bound = inspect.signature(original).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = bound.arguments
    net, preprocessor = arguments["net"], arguments["preprocessor"]
    if networks.script_record and not hasattr(net, "training_record"):
        net.training_record = networks.script_record
    record = getattr(net, "training_record", {})
    if record and (networks.script_record or not preprocessor):
        hint = "Pass a matching preprocessor= to the Evaluator, or use `openood-replicas eval`."
        preprocessor = preprocessor or get_default_preprocessor(arguments["id_name"])
        networks.check_preprocessing(record, preprocessor, hint)
    name, postprocessor = arguments["postprocessor_name"], arguments["postprocessor"]
    detector = getattr(postprocessor, "base", None)
    if name and factory.is_plugin_postprocessor(name):
        if postprocessor is None:
            detector = DETECTORS.get(split_name(name)[0])
        elif getattr(postprocessor, "setup_flag", False):
            _check_unpickled_postprocessor(arguments)
    name = name or getattr(detector, "name", None) or type(postprocessor).__name__
    with benchmarks.current_method.set((name, getattr(detector, "needs_training_set", False))):
        original(*args, **kwargs)


def _check_unpickled_postprocessor(arguments: dict[str, Any]) -> None:
    """OpenOOD's scripts reload a postprocessor, and then its scores, by name alone."""
    name, postprocessor = arguments["postprocessor_name"], arguments["postprocessor"]
    config_roots = [Path(arguments["config_root"])] if arguments["config_root"] else []
    expected_settings = factory.from_name(
        name, arguments["id_name"], config_roots
    ).describe_settings()
    has_same_settings = (
        hasattr(postprocessor, "method") and postprocessor.describe_settings() == expected_settings
    )
    if not has_same_settings or postprocessor.weights != hash_network(arguments["net"]):
        raise UserError(
            f"The saved {name} was made with other settings or another network. Delete "
            f"postprocessors/{name}.pkl and scores/{name}.pkl in each seed directory."
        )


def _create_evaluator_postprocessor(
    original: Any, config_root: str, postprocessor_name: str, id_data_name: str
) -> Any:
    if not factory.is_plugin_postprocessor(postprocessor_name):
        return original(config_root, postprocessor_name, id_data_name)
    postprocessor = factory.from_name(postprocessor_name, id_data_name, [Path(config_root)])
    # OpenMIBOOD's version of this function returns the config too.
    returns_config = isinstance(original(str(CONFIG_DIRECTORY), "msp", id_data_name), tuple)
    return (postprocessor, postprocessor.config) if returns_config else postprocessor


def _add_argument_without_choices(original: Any, parser: Any, *flags: str, **options: Any) -> Any:
    """OpenMIBOOD's scripts restrict `--postprocessor` to a fixed list."""
    if "--postprocessor" in flags:
        options.pop("choices", None)
    return original(parser, *flags, **options)


def _create_ood_loaders(original: Any, config: Any) -> Any:
    """Drop a `val` loader of ID or test images, on which plugin postprocessors must not tune."""
    loaders, name = original(config), config.get("postprocessor", {}).get("name")
    if name and factory.is_plugin_postprocessor(name) and not has_ood_validation_set(config):
        loaders.pop("val", None)
    return loaders


def _check_pipeline_preprocessing(config: Any) -> None:
    from openood.preprocessors.test_preprocessor import TestStandardPreProcessor

    network = config.get("network", {})  # in v1.5, reading a missing key as an attribute raises
    if not (network.get("pretrained") and isinstance(network.get("checkpoint"), str)):
        return
    checkpoint = Path(network.checkpoint)
    record = read_record(checkpoint)
    hint = "Change the dataset's YAML to match, or use `openood-replicas eval`."
    try:
        networks.check_preprocessing(record, TestStandardPreProcessor(config), hint)
    except UserError as error:
        if get_record_path(checkpoint).is_file():
            raise
        logging.getLogger(__name__).warning(error)  # the user's YAML overrides a run's config.yml


def _create_pipeline_postprocessor(original: Any, config: Any) -> Any:
    from openood.utils.config import Config

    _check_pipeline_preprocessing(config)
    name = config.postprocessor.name
    if config.postprocessor.get("replica_args") and not split_name(name)[1]:
        raise UserError(
            f"The config has replica_args, but {name} does not use replicas. "
            f"Add --postprocessor.name replica_{name}."
        )
    if not factory.is_plugin_postprocessor(name):
        return original(config)
    section = config.postprocessor.__getstate__()
    if "APS_mode" not in section and "postprocessor_args" not in section:  # no base YAML was given
        base_section = find_section(name, [Path("configs"), find_openood_configs()])
        section = merge_configs(base_section, section)
    config.postprocessor = Config(section)
    postprocessor = factory.from_config(name, config)
    config.postprocessor.APS_mode = False  # plugin postprocessors sweep in `setup`
    return postprocessor


def _create_pipeline(original: Any, config: Any) -> Any:
    networks.enable_checkpoint_loading(config)
    name = config.get("postprocessor", {}).get("name")
    if name and split_name(name)[1]:  # each replica count gets its own output directory
        layer = create_section_layer(name, config.postprocessor.__getstate__())
        count = get_replica_counts(name, resolve_config(layer))[0]
        exp_name = config.exp_name.replace(name, get_file_stem(split_name(name)[0], count))
        config.output_dir = config.output_dir.removesuffix(config.exp_name) + exp_name
        config.exp_name = exp_name
    return original(config)


def _launch_registered(original: Any, main_func: Any, *args: Any, **kwargs: Any) -> Any:
    return original(partial(_register_and_call, main_func), *args, **kwargs)


def _register_and_call(main_func: Any, *args: Any) -> Any:
    register()  # a spawned process starts unpatched
    return main_func(*args)
