"""`eval --features`: a job on stored arrays, without a network."""

import hashlib
import json
import logging
import re
from collections.abc import Generator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..config.option_fields import select_options
from ..config.options import DataOptions, NetworkOptions
from ..config.resolver import ConfigSource, RunConfig, create_layer
from ..data.benchmark import select_ood_sets
from ..data.feature_files import read_feature_directory, read_manifest
from ..detectors.base import DETECTORS, Input
from ..device import choose_device
from ..engine.arrays import ArraySource, StoredSampler
from ..errors import UserError
from ..replicas.recipe import StepRecipe, load_recipes
from .methods import create_methods, is_builtin, list_combinations, resolve_methods
from .provenance import get_common_bank, get_versions
from .runs import Run, check_test_sets, remove_leaks
from .stored_features import Features, load_features

log = logging.getLogger(__name__)
_IMAGE_OPTIONS = [*select_options(NetworkOptions, DataOptions), "id_test", "near", "far"]
_EXTRACTION_KEYS = ("augment", "sampling", "seed", "precision")  # fixed when the arrays were made
# In place of features.json, for arrays that `extract` did not write.
_EXTERNAL_MANIFEST: dict[str, Any] = {
    "job": {"shipped_benchmark": False, "shared_images": [], "bank": "auto", "sets": {}},
    "run": dict.fromkeys(("checkpoint", "sha256", "weights", "training_finished", "width"))
    | dict.fromkeys(("temperature", "layers", "preprocessing"))
    | {"arch": "stored features", "precision": "fp32"},
    "replicas": {"recipe": {"name": "stored", "steps": []}, "sampling": "external", "seed": None},
    "follows_data": True,
    "warnings": [],
}


class FeatureJob:
    """The job for `config.features`, which is a directory or the sets' arrays by name."""

    def __init__(self, config: RunConfig) -> None:
        if config.engine != "native":
            raise UserError("OpenOOD's Evaluator needs images, so --features takes no --engine.")
        for key in _IMAGE_OPTIONS:
            value, default = getattr(config, key), RunConfig.model_fields[key].default
            if key != "data_root" and (type(value) is not type(default) or value != default):
                flag = "--" + key.replace("_", "-")
                raise UserError(f"--features replaces the network and the data. Omit {flag}.")
        if fixed_keys := [key for key in config.grid if key in _EXTRACTION_KEYS]:
            raise UserError(
                f"--grid {fixed_keys[0]} needs images. With --features it takes reduce and bank."
            )
        self.config, self.sources = config, _list_sources(config.features)
        self._opened = [self._open_source(self.sources[0])]
        stored_count = _count_stored_replicas(self._opened[0][0])[0]
        layer = create_layer(
            ConfigSource.RECORD, "the features", {"replicas": stored_count or None}
        )
        self.methods, self.config = resolve_methods(config.with_layers(layer))

    def _open_source(self, source: Any) -> tuple[Features, dict[str, Any]]:
        """Return the sets that the options select, and the manifest."""
        is_directory = not isinstance(source, Mapping)
        manifest = read_manifest(source) if is_directory else {}
        arrays = read_feature_directory(source) if is_directory else source
        # In the order of the extraction, on which the resamples of an interval depend.
        recorded_names = list(manifest["job"]["sets"]) if manifest else []
        if missing := [name for name in recorded_names if name not in arrays]:
            log.warning(f"{source} no longer holds {', '.join(missing)}.")
        arrays = {name: arrays[name] for name in recorded_names if name in arrays} | dict(arrays)
        features = load_features(arrays, choose_device(self.config.device), bool(manifest))
        check_test_sets(list(features.sets), self.config.fsood, "--features")
        sets = select_ood_sets(features.sets, self.config.ood)
        if not self.config.fsood:
            sets = {name: rows for name, rows in sets.items() if not name.startswith("csid/")}
        if not manifest:  # `extract` has checked the images
            sets, overlaps = remove_leaks(sets)
            job = _EXTERNAL_MANIFEST["job"] | {"shared_images": overlaps}
            manifest = _EXTERNAL_MANIFEST | {"job": job}
        id_sets = [rows for name, rows in sets.items() if name.startswith(("test", "csid/"))]
        if len({"labels" in rows.arrays for rows in id_sets}) > 1:
            raise UserError("Give labels to test and to every set in csid/, or to none of them.")
        if "train" in sets and "labels" not in sets["train"].arrays:
            log.warning("The training features have no labels, so they count as one class.")
        features.sets = sets
        return features, manifest

    def iter_runs(self) -> Generator[Run]:
        """Yield a run for each seed's directory."""
        first_sizes = None
        for source in self.sources:
            features, manifest = self._opened.pop() if self._opened else self._open_source(source)
            sizes = {name: len(rows) for name, rows in features.sets.items()}
            if (first_sizes := first_sizes or sizes) != sizes:
                raise UserError(f"{source} holds other sets than the directories beside it.")
            for warning in manifest["warnings"]:
                log.warning(warning)
            yield self._create_run(source, features, manifest)

    def _create_run(self, source: Any, features: Features, manifest: dict[str, Any]) -> Run:
        train, bank = features.sets.get("train"), manifest["job"]["bank"]
        if train and not train.replica_count and bank == "auto":
            bank = "clean"
        recorded = {"bank": bank, "use_adaptive_defaults": manifest["follows_data"]}
        recorded["is_recipe_known"] = True  # stored replicas cannot change to a milder recipe
        config = self.config.with_layers(
            create_layer(ConfigSource.RECORD, "the features", recorded)
        )
        for method in self.methods:
            method_config = config.with_overrides(*method.layers)
            _check_extraction_settings(method_config, manifest)
            for _, layer in list_combinations(method, config):
                bank = method_config.with_overrides(layer).bank
                _check_replicas(features, max(method.replica_counts), bank)
        # A probe can take minutes, so it is fitted only for a method that may read logits.
        if any(
            not is_builtin(method) or Input.LOGITS in DETECTORS[method.source].required_inputs
            for method in self.methods
        ):
            features.add_probe()
        settings = {key: value for key, value in manifest["replicas"].items() if key != "count"}
        sampler = StoredSampler(StepRecipe("stored", []), metadata=settings)
        context = features.create_context(config.loader_batch_size)
        return Run(
            config,
            create_methods(self.methods, config, context, [sampler]),
            lambda _: features.sets,
            features.classes or manifest.get("classes"),
            partial(self._describe_job, source, features, manifest, config),
            lambda _: manifest["run"] | features.notes,
            features.has_logits,
        )

    def _describe_job(
        self, source: Any, features: Features, manifest: dict[str, Any], config: RunConfig
    ) -> dict[str, Any]:
        is_directory, recorded = not isinstance(source, Mapping), manifest["job"]
        sets = features.sets
        return {
            "benchmark": source.resolve().name if is_directory else "arrays",
            "num_classes": features.class_count,
            "device": str(features.first_set.device),
            **recorded,
            "versions": get_versions(),
            "engine": "native",
            "bank": get_common_bank(self.methods, config),
            "fsood": config.fsood,
            "features": str(source) if is_directory else None,
            "sets": {name: _describe_set(name, sets[name], recorded["sets"]) for name in sets},
        }


def _list_sources(source: Any) -> list[Any]:
    """Return the directories s0, s1 and so on of `source`, unless it holds sets itself."""
    if isinstance(source, Mapping):
        return [source]
    if not isinstance(source, str | Path):
        raise UserError(
            '`features` must be a directory, or a dict such as {"test": ..., "far/svhn": ...}, '
            f"not a {type(source).__name__}."
        )
    source = Path(source)
    seeds = [path for path in source.glob("s*/") if re.fullmatch(r"s\d+", path.name)]
    if not seeds or any(path.stem == "test" for path in source.iterdir()):
        return [source]
    return sorted(seeds, key=lambda path: int(path.name[1:]))


def _check_extraction_settings(config: RunConfig, manifest: dict[str, Any]) -> None:
    """The options of the extraction may be repeated, but not changed."""
    stored = manifest["replicas"] | {"precision": manifest["run"]["precision"]}
    for key in filter(config.is_explicit, _EXTRACTION_KEYS):
        actual, expected = getattr(config, key), stored.get(key)
        is_same = actual in (expected, "auto")
        if key == "augment":
            recipes = [recipe for source in actual for recipe in load_recipes(source)]
            is_same = json.loads(json.dumps([x.to_dict() for x in recipes])) == [stored["recipe"]]
            actual, expected = recipes[-1].name, stored["recipe"].get("name")
        if not is_same:
            raise UserError(
                f"--{key} {actual} conflicts with {key} {expected} of the stored features. "
                f"Omit --{key}, or run `extract` with it."
            )


def _count_stored_replicas(features: Features) -> tuple[int, str]:
    """Return the fewest replicas in a set that is scored, and the name of that set."""
    return min(
        (rows.replica_count, name) for name, rows in features.sets.items() if name != "train"
    )


def _check_replicas(features: Features, count: int, bank: str) -> None:
    (stored_count, set_name), train = _count_stored_replicas(features), features.sets.get("train")
    if count > stored_count:
        hint = f"Give --replicas {stored_count}, or extract" if stored_count else "Extract"
        raise UserError(
            f"This needs {count} replicas of each image, and {set_name} has {stored_count}. "
            f"{hint} again with --replicas {count}."
        )
    if train and not train.replica_count and (bank == "augmented" or (count and bank == "auto")):
        raise UserError(f"--bank {bank} needs replicas of the training set, which train lacks.")


def _describe_set(name: str, rows: ArraySource, recorded_sets: dict[str, Any]) -> dict[str, Any]:
    """External arrays come with no hash of their images, so the hash of the arrays is used."""
    if recorded_sets.get(name, {}).get("images") == len(rows):
        return recorded_sets[name]
    if name == "train":
        return {"images": len(rows)}
    values = rows.arrays["features" if "features" in rows.arrays else "logits"]
    digest = hashlib.sha256(rows.labels[rows.rows].astype("<i8").tobytes())
    for start in range(0, len(rows), 4096):
        digest.update(np.ascontiguousarray(values[rows.rows[start : start + 4096]]).data)
    return {"images": len(rows), "sha256": digest.hexdigest()}
