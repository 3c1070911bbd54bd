"""The one factory that turns any kind of method into a `Detector`, ready for the engine."""

import copy
import hashlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from ..config.postprocessors import (
    MethodConfig,
    SearchSpace,
    Section,
    SectionSchema,
    expand_search_space,
    get_hyperparameters,
    get_search_space,
    strip_list_suffixes,
)
from ..config.resolver import ConfigLayer, RunConfig
from ..config.yaml_files import import_callable
from ..detectors.base import DETECTORS, Detector, Hyperparameters, Input
from ..engine.selection import Method
from ..errors import UserError, validate_choices, validate_types
from ..introspection import USER_PACKAGES, is_from_user_code
from ..names import Variant, is_import_path
from ..networks.cosine import has_cosine_head, warn_if_linear_head
from ..plugin import workarounds
from ..plugin.importer import find_openood_root, import_openood
from ..plugin.protocol import create_postprocessor_config, is_openood_imported
from ..replicas.recipe import load_recipes
from ..replicas.sampler import ReplicaSpec, Sampler
from .feature_adapters import (
    INPUT_PARAMETERS,
    EstimatorAdapter,
    FunctionAdapter,
    create_isolated_copy,
    get_named_parameters,
    get_required_parameters,
)
from .postprocessor_adapter import FitContext, PostprocessorAdapter
from .scorers import ImageFunction, PytorchOODPostprocessor

_NETWORK_PARAMETERS = ("net", "network", "model")


def create_method(
    method: MethodConfig,
    config: RunConfig,
    context: FitContext,
    samplers: list[Sampler] | None = None,
    combinations: Sequence[tuple[Variant, ConfigLayer]] = (),
) -> Method:
    """Build the detector of `method`, with its grid and its replicas under `config`.

    `samplers` replaces those of the configured recipes, for replicas that are stored already.
    Each of `combinations` gets a result for each replica count but 0.
    """
    config = config.with_overrides(*method.layers)
    detector, search_space = create_detector(method.source, method.section, context)
    detector.name, detector.source_hash = method.name, hash_source_file(method.source)
    detector.use_adaptive_defaults = config.use_adaptive_defaults
    detector.explicit_keys |= method.explicit_keys
    check_inputs(detector, context)
    if context.head is not None:
        warn_if_linear_head(detector, context.head)
    search_space = (search_space if config.sweep else {}) | (method.search_space or {})
    specs: list[ReplicaSpec] = []
    variants: dict[ReplicaSpec, Variant] = {}
    for count in method.replica_counts:
        if not (count and combinations):
            specs += _create_specs(detector, config, count, samplers)
            continue
        for variant, layer in combinations:
            variant_specs = _create_specs(detector, config.with_overrides(layer), count, samplers)
            specs += variant_specs
            variants |= dict.fromkeys(variant_specs, variant)
    grid = expand_search_space(search_space)
    if isinstance(detector, PostprocessorAdapter):
        detector.unchecked_grid = list(grid)
    return Method(detector, grid, specs, variants)


def _create_specs(
    detector: Detector, config: RunConfig, count: int, samplers: list[Sampler] | None
) -> list[ReplicaSpec]:
    if samplers is None:
        recipes = [recipe for source in config.augment for recipe in load_recipes(source)]
        samplers = [Sampler(recipe, config.sampling, config.seed) for recipe in recipes]
    reduce = config.reduce or detector.default_reducer
    return [
        ReplicaSpec(sampler, count, reduce, config.bank, config.is_recipe_guessed)
        for sampler in (samplers if count else samplers[:1])
    ]


def check_inputs(detector: Detector, context: FitContext) -> None:
    """Raise if `detector` requires an input that `context` lacks."""
    name, required = detector.name, detector.required_inputs
    is_stored = context.open_images is None
    if Input.IMAGES in required and is_stored:
        raise UserError(
            f"{name} needs more than features, logits and the head.\nRun it on the network and "
            "the images, without --features."
        )
    if isinstance(detector, PostprocessorAdapter) and is_stored and not required:
        required = frozenset([Input.FEATURES, Input.LOGITS])  # it may ask its network for either
    if Input.FEATURES in required and not context.feature_size:
        hint = (
            "" if is_stored else " Let forward(x, return_feature=True) return (logits, features)."
        )
        raise UserError(f"{name} reads features, and there are only logits.{hint}")
    if Input.LOGITS in required and not context.has_logits:
        raise UserError(
            f"{name} reads logits. Add them, or the head, or training labels for a linear probe. "
            "knn and mds need only features."
        )
    if Input.HEAD in required and context.head is None:
        hint = " Add head.npz, with its `weight` and `bias`." if is_stored else ""
        raise UserError(f"{name} reads the head, and no linear layer gives the logits.{hint}")
    if detector.needs_linear_head and context.head is not None and has_cosine_head(context.head):
        raise UserError(
            f"{name} does not work with a cosine head: it assumes that the logits are W f + b. "
            "Use a network with a linear head."
        )


def create_detector(
    source: Any, section: Section, context: FitContext
) -> tuple[Detector, SearchSpace]:
    """Return the detector for `source`, and the values to sweep.

    Args:
        source: A built-in detector's name, `module:Name`, a class, a function or an instance.
        section: Its `postprocessor` section, with the hyperparameters.
        context: The front end's inputs.
    """
    if isinstance(source, str) and not is_import_path(source):
        return create_builtin_detector(source, section)
    if isinstance(source, str):
        source = import_method(source)
    name, arguments = section["name"], get_hyperparameters(section)
    search_space, is_class = get_search_space(section), isinstance(source, type)
    create: Callable[..., Any]
    if is_class and hasattr(source, "postprocess") and "config" in get_named_parameters(source):
        instance = source(create_postprocessor_config(section, context.dataset))
    elif not is_class and not _is_function(source):
        if arguments or search_space:
            raise UserError(f"{name} is an instance, so give it its hyperparameters yourself.")
        create, instance = partial(copy.deepcopy, source), source
    else:
        create = partial(source, **arguments) if is_class else partial(partial, source, **arguments)
        arguments = _validate_hyperparameters(name, source, arguments, search_space)
        if is_class and _is_pytorch_ood_class(source):
            instance = PytorchOODPostprocessor(create)
        else:
            create = partial(create, **{key: values[0] for key, values in search_space.items()})
            if is_class and (missing := get_required_parameters(create)):
                raise UserError(f"{name} needs {missing[0]}. Add --set {name}.{missing[0]}=VALUE.")
            instance = create()

    if isinstance(instance, Detector):
        return _adapt_detector(name, instance, search_space), search_space
    if _is_pytorch_ood_class(type(instance)):
        instance = PytorchOODPostprocessor(instance)
    elif _is_function(instance):
        if not _is_image_function(name, instance):
            return FunctionAdapter(create, arguments, context.head), search_space
        if is_class and search_space:
            raise UserError(f"{name} reads images, so it is swept only as a plain function.")
        instance = ImageFunction(instance, list(search_space))
    elif _is_estimator(instance) and not hasattr(instance, "postprocess"):
        return EstimatorAdapter(create, arguments, context.head), search_space
    elif not hasattr(instance, "postprocess"):
        raise UserError(
            f"{name} cannot score images. Give a function, a Detector, a postprocessor, a "
            "pytorch-ood detector, or an object with `fit` and `score_samples`."
        )
    search_space = _get_postprocessor_search_space(name, instance, section)
    return PostprocessorAdapter(instance, arguments, context), search_space


def create_builtin_detector(name: str, section: Section) -> tuple[Detector, SearchSpace]:
    """Return the built-in detector `name` as `section` configures it, and the values to sweep."""
    validate_choices("detector", [name], DETECTORS)
    validate_choices(f"key in the YAML of {name}", section, SectionSchema.model_fields)
    cls, arguments = DETECTORS[name], get_hyperparameters(section)
    search_space = get_search_space(section)
    types = {field.name: field.type for field in fields(cls)}
    validate_choices(f"hyperparameter of {name}", [*arguments, *search_space], types)
    validate_types(f"{name}.yml", arguments, **types)
    for key, values in list(search_space.items()):
        for value in values:
            validate_types(f"The sweep of {name}", {key: value}, **types)
        if key not in cls.sweepable and len(values) == 1:
            arguments[key] = search_space.pop(key)[0]
    return cls(**arguments), search_space


def _adapt_detector(name: str, detector: Detector, search_space: SearchSpace) -> Detector:
    for key, values in search_space.items():
        if key not in detector.sweepable and len(values) > 1:
            raise UserError(f"{name} sweeps {key} only if its `sweepable` names it.")
    detector = create_isolated_copy(detector)
    changed = (x.name for x in fields(detector) if getattr(detector, x.name) != x.default)
    detector.explicit_keys = frozenset(changed)
    return detector


def _is_pytorch_ood_class(cls: type) -> bool:
    return any(base.__module__ == "pytorch_ood.api" for base in cls.__mro__)


def _is_estimator(source: Any) -> bool:
    return hasattr(source, "fit") and hasattr(source, "score_samples")


def _is_function(source: Any) -> bool:
    if hasattr(source, "postprocess") or _is_estimator(source) or isinstance(source, Detector):
        return False
    return callable(source) and not _is_pytorch_ood_class(type(source))


def _is_image_function(name: str, function: Any) -> bool:
    """Only the parameter names say what `function` reads, so ambiguous ones are refused."""
    required = get_required_parameters(function)
    reads_outputs = get_named_parameters(function).keys() & {"features", "logits", "stages"}
    if reads_outputs and set(required) <= set(INPUT_PARAMETERS):
        return False
    match required:
        case ["images"]:
            return True
        case [network, images] if network in _NETWORK_PARAMETERS and images not in INPUT_PARAMETERS:
            return True
    raise UserError(
        f"{name} takes ({', '.join(required)}), which does not say what it reads. Its parameters "
        f"must be (images), (net, images), or any of: {', '.join(INPUT_PARAMETERS)}."
    )


def _validate_hyperparameters(
    name: str, source: Any, arguments: Hyperparameters, search_space: SearchSpace
) -> Hyperparameters:
    """Check the values against the signature of `source`. Return those that a result records."""
    parameters = get_named_parameters(source)
    validate_choices(f"hyperparameter of {name}", [*arguments, *search_space], parameters)
    if hasattr(source, "get_params"):  # scikit-learn validates them, and has dozens of defaults
        return arguments
    defaults = {
        key: parameter.default
        for key, parameter in parameters.items()
        if isinstance(parameter.default, int | float | str) and key not in INPUT_PARAMETERS
    }
    numbers = {key: value for key, value in defaults.items() if not isinstance(value, str)}
    types = {key: bool if isinstance(value, bool) else float for key, value in numbers.items()}
    for values in (arguments, *expand_search_space(search_space)):
        validate_types(name, values, **types)
    return defaults | arguments


def _get_postprocessor_search_space(name: str, postprocessor: Any, section: Section) -> SearchSpace:
    """The postprocessor's `args_dict` gives the order in which `set_hyperparam` takes values."""
    declared = strip_list_suffixes(getattr(postprocessor, "args_dict", None))
    search_space = get_search_space(section)
    if "APS_mode" not in section and workarounds.has_pending_sweep(postprocessor):
        fixed = get_hyperparameters(section)
        search_space = declared | {key: [fixed[key]] for key in declared if key in fixed}
    elif search_space and declared:
        validate_choices(f"swept hyperparameter of {name}", search_space, declared)
        search_space = declared | search_space
    if search_space and not hasattr(postprocessor, "set_hyperparam"):
        raise UserError(f"{name} needs a `set_hyperparam` method to be swept.")
    return {key: list(values) for key, values in search_space.items()}


def _get_definition(source: Any) -> Any:
    """Return the function or class that defines `source`."""
    while isinstance(source, partial):
        source = source.func
    return source if hasattr(source, "__name__") else type(source)


def get_method_name(source: Any) -> str:
    """Return the name in results of a method that was passed as an object."""
    if isinstance(source, Detector) and DETECTORS.get(source.name) is type(source):
        return source.name
    definition = _get_definition(source)
    name = f"{str(definition.__module__).partition('.')[0]}:{definition.__name__}"
    return workarounds.get_config_section(source).get("name") or name


def hash_source_file(source: Any) -> str:
    """Return the SHA-256 of the file that defines a custom method, so that an edit is noticed."""
    if isinstance(source, str):
        module_name = source.partition(":")[0] if is_import_path(source) else __name__
    else:
        module_name = str(_get_definition(source).__module__)
    path = getattr(sys.modules.get(module_name), "__file__", None)
    if module_name.startswith(("openood.", "openood_replicas.")) or not Path(path or "").is_file():
        return ""
    return hashlib.sha256(Path(path or "").read_bytes()).hexdigest()


def import_method(path: str) -> Any:
    """Import `module:Name`. OpenOOD is slow to import, so that waits until the module needs it."""
    USER_PACKAGES.add(path.partition(":")[0].partition(".")[0])
    try:
        method = _import_object(path)
    except ImportError:
        if is_openood_imported() or not find_openood_root():
            raise
        method = None
    if method is None or "openood" in sys.modules:
        import_openood()
        method = _import_object(path)
    package = str(getattr(method, "__module__", "")).partition(".")[0]
    if not package.startswith("openood"):
        USER_PACKAGES.add(package)
    return method


def _import_object(path: str) -> Any:
    try:
        return import_callable(path, allow_instance=True)
    except UserError as error:
        if error.__cause__ and is_from_user_code(error.__cause__):
            raise error.__cause__ from None
        raise
