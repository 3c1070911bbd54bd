"""`doctor --gpu`: whether each front end gives the CPU's scores on a device. It needs no data."""

import io
import platform
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import yaml
from PIL import Image

from ..config.yaml_files import list_builtin_configs
from ..data.benchmark import Benchmark, load_benchmark
from ..data.listing import list_image_files
from ..data.loaders import Preprocessor, create_openood_loaders
from ..data.preprocessing import Normalization, ResizeCrop
from ..deploy.detector import load_detector
from ..detectors.base import DETECTORS
from ..device import get_fastest_precision
from ..errors import suppress_logged_warnings
from ..networks.loading import load_classifier
from ..plugin.importer import find_openood_root
from ..plugin.postprocessors import ReplicaMedian
from ..replicas.recipe import load_recipe
from ..replicas.sampler import Sampler
from ..training.settings import read_settings
from ..training.trainer import Trainer
from .evaluation import evaluate
from .fitting import fit_detector

Scores = dict[str, np.ndarray]  # of the ID test images and then the OOD ones, by postprocessor
Measurement = tuple[float, str]  # an error, and where it is largest
_CHECKOUT, _CUDA_TESTS = Path(__file__).parents[2], "tests/test_cuda.py"
_CLASS_COLORS = np.array([[170, 60, 60], [60, 170, 60], [60, 60, 170], [160, 160, 50]])
_IMAGE_COUNTS = {"train": 256, "val": 80, "test": 16, "ood": 16}
_RESIZE_CROP, _NORMALIZATION = ResizeCrop(16, 16), Normalization([0.5], [0.25])
_REPLICA_COUNT, _EPOCH_COUNT = 3, 12
_FP32_LIMIT, _HALF_LIMIT = 0.01, 0.2  # in standard deviations of the CPU's scores


def _write_benchmark(directory: Path) -> Path:
    """Write stripes whose color is the class, and noise as OOD. Return the YAML file."""
    generator, size = np.random.default_rng(0), _RESIZE_CROP.image_size
    for split, count in _IMAGE_COUNTS.items():
        for index in range(count):
            label = index % len(_CLASS_COLORS)
            stripes = 40 * np.sin(np.arange(size) * generator.uniform(0.2, 1.5))[:, None]
            pixels = generator.integers(-45, 46, (size, size, 3)).astype(float)
            pixels += (
                generator.integers(50, 200, 3) if split == "ood" else stripes + _CLASS_COLORS[label]
            )
            path = directory / split / str(label) / f"{index:06}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
    config = {"train": "train", "val": "val", "test": "test", "far": {"noise": "ood"}}
    settings = {"image_size": size, "mean": 0.5, "std": 0.25, "augment": "crop_flip"}
    path = directory / "stripes.yml"
    path.write_text(yaml.safe_dump(config | settings))
    return path


def find_largest_gap(actual: Scores, expected: Scores) -> Measurement:
    """Return the largest difference, in standard deviations of `expected`. NaN is infinite."""
    gaps = {key: np.abs(actual[key] - expected[key]).max() / expected[key].std() for key in actual}
    return max((float(np.nan_to_num(gap, nan=np.inf)), name) for name, gap in gaps.items())


@dataclass
class DeviceComparison:
    """The checks of `device`, with their files in `directory`."""

    device: torch.device
    directory: Path

    def list_checks(self) -> dict[str, tuple[Callable[[], Measurement], float]]:
        """Return each check's function and its limit, by description."""
        compare_all = partial(self._compare_evaluation, list(DETECTORS))
        compare_energy = partial(self._compare_evaluation, ["ebo"])
        checks: dict[str, tuple[Callable[[], Measurement], float]] = {
            "train: fraction of validation images missed": (self._measure_training, 0.25),
            "replicas: fraction of pixels that differ": (self._compare_replicas, 0.01),
            "eval in fp32": (compare_all, _FP32_LIMIT),
            "eval again, from the cache": (compare_all, _FP32_LIMIT),
            "ReplicaMedian": (self._compare_postprocessor, _FP32_LIMIT),
            "fit, save and score, stopping early": (self._compare_saved_detector, _FP32_LIMIT),
        }
        if (precision := get_fastest_precision(self.device)) != "fp32":
            checks[f"eval in {precision}"] = (
                partial(compare_energy, precision=precision),
                _HALF_LIMIT,
            )
        if find_openood_root() and self.device.type != "mps":
            checks["OpenOOD's Evaluator"] = partial(compare_energy, engine="openood"), _FP32_LIMIT
        return checks

    @cached_property
    def _benchmark_path(self) -> str:
        return str(_write_benchmark(self.directory))

    @cached_property
    def _benchmark(self) -> Benchmark:
        return load_benchmark(self._benchmark_path)

    @cached_property
    def _checkpoint(self) -> Path:
        """Trained on the CPU, so that an error in the device's training affects no other check."""
        return self._create_trainer(torch.device("cpu"), "fp32").run(self.directory / "reference")

    @cached_property
    def _reference_scores(self) -> Scores:
        return self._compute_scores(list(DETECTORS), **self._get_options(is_reference=True))

    def _create_trainer(self, device: torch.device, precision: str) -> Trainer:
        flags = ["--dataset.name", self._benchmark_path, "--preprocessor.name", "crop_flip"]
        flags += ["--optimizer.num_epochs", str(_EPOCH_COUNT)]
        return Trainer(
            read_settings(["demo"], flags, Path())[0], self._benchmark, device, precision
        )

    def _get_options(self, is_reference: bool) -> dict[str, Any]:
        return {
            "id_data": self._benchmark_path,
            "checkpoint": self._checkpoint,
            "replicas": _REPLICA_COUNT,
            "precision": "fp32",
            "sweep": False,
            "device": "cpu" if is_reference else str(self.device),
            "cache_dir": self.directory / ("reference_cache" if is_reference else "cache"),
        }

    def _compute_scores(self, detectors: list[str], **options: Any) -> Scores:
        report = evaluate(postprocessor=[f"replica_{name}" for name in detectors], **options)
        return {
            result.postprocessor: np.concatenate([scores.conf for scores in result.sets.values()])
            for result in report.runs[0]
        }

    def _measure_training(self) -> Measurement:
        trainer = self._create_trainer(self.device, "auto")
        trainer.run(self.directory / "run")
        return 1 - max(epoch["val_acc"] for epoch in trainer.history) / 100, trainer.precision

    def _compare_replicas(self) -> Measurement:
        """Rounding may change a value by one, and a few nearest-neighbor pixels."""
        pixels, fractions = self._benchmark.get_split("val").load_pixels(_RESIZE_CROP), []
        for name in list_builtin_configs("recipes"):
            sampler = Sampler(load_recipe(name))
            actual, expected = (sampler(x, [0, 1]).cpu() for x in (pixels.to(self.device), pixels))
            fractions.append((float(((actual.int() - expected).abs() > 1).float().mean()), name))
        return max(fractions)

    def _compare_evaluation(self, detectors: list[str], **options: Any) -> Measurement:
        actual = self._compute_scores(detectors, **self._get_options(is_reference=False) | options)
        return find_largest_gap(actual, self._reference_scores)

    def _compare_postprocessor(self) -> Measurement:
        """Call it as OpenOOD's Evaluator and main.py do."""
        network = load_classifier(self._checkpoint).to(self.device)
        preprocessor = Preprocessor(_RESIZE_CROP, _NORMALIZATION)
        loaders = create_openood_loaders(self._benchmark, _RESIZE_CROP, preprocessor, batch_size=64)
        postprocessor = ReplicaMedian("mds_norm", _REPLICA_COUNT, precision="fp32")
        postprocessor.setup(network, loaders["id"], loaders["ood"])
        test_loaders = loaders["id"]["test"], loaders["ood"]["far"]["noise"]
        scores = [postprocessor.inference(network, loader, False)[1] for loader in test_loaders]
        return find_largest_gap(
            {"replica_mds_norm": np.concatenate(scores)}, self._reference_scores
        )

    def _compare_saved_detector(self) -> Measurement:
        paths = list_image_files(self.directory / "test") + list_image_files(self.directory / "ood")
        scores = []
        for options in (
            self._get_options(is_reference=False),
            self._get_options(is_reference=True),
        ):
            path = self.directory / "detector.safetensors"
            fit_detector(early_stop=True, allow_chance=True, **options).save(path)
            verdicts = load_detector(path, options["device"])(paths)
            scores.append({"replica_fusion": np.array([verdict.score for verdict in verdicts])})
        return find_largest_gap(*scores)


def check_device(device: torch.device) -> bool:
    """Run every check, and print each result at once. Return whether all passed."""
    print(f"Python {platform.python_version()} on {platform.platform()}")
    if device.type == "cuda":
        name, cudnn = torch.cuda.get_device_name(device), torch.backends.cudnn.version()
        print(f"{name}, CUDA {torch.version.cuda}, cuDNN {cudnn}")
    print("\nBeside the CPU. For scores, the largest gap in standard deviations of the CPU's:")
    # The warnings are advice about the generated network and images.
    with suppress_logged_warnings(), TemporaryDirectory(prefix="openood-replicas-") as directory:
        checks = DeviceComparison(device, Path(directory)).list_checks()
        steps = {name: partial(_check_limit, *check) for name, check in checks.items()}
        steps["the CUDA tests"] = partial(_run_cuda_tests, device)
        failure_count = sum(not _run_step(description, step) for description, step in steps.items())
    print(f"\nFAILED: {failure_count} of the steps." if failure_count else "\nNo step failed.")
    return not failure_count


def _run_step(description: str, step: Callable[[], tuple[str, str]]) -> bool:
    try:
        with redirect_stderr(io.StringIO()):  # progress bars, and OpenOOD's tables
            status, text = step()
    except Exception:  # the other steps may still locate the error
        status, text = "FAILED", f"\n{traceback.format_exc()}"
    print(f"{status:7}{description}: {text}", flush=True)
    return status != "FAILED"


def _check_limit(measure: Callable[[], Measurement], limit: float) -> tuple[str, str]:
    error, location = measure()
    text = f"{error:.2g} ({location})" if error else "0"
    return "ok" if error <= limit else "FAILED", f"{text}, limit {limit}"


def _run_cuda_tests(device: torch.device) -> tuple[str, str]:
    if device.type != "cuda":
        return "", "not run, since the device is not CUDA"
    if not ((_CHECKOUT / _CUDA_TESTS).is_file() and find_spec("pytest")):
        return "", "not run, since it needs a checkout with the [dev] extra"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", _CUDA_TESTS]
    process = subprocess.run(command, cwd=_CHECKOUT, capture_output=True, text=True)
    if process.returncode:
        return "FAILED", f"\n{(process.stdout + process.stderr)[-4000:]}"
    return "ok", process.stdout.splitlines()[-1]
