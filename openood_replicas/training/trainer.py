"""SGD with replica recipes as augmentation, mixed precision, DDP and exact resumption."""

import hashlib
import math
import time
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from ..backbones.torch_backbone import hash_network
from ..data.benchmark import Benchmark
from ..data.images import ImageSet
from ..device import create_autocast, get_fastest_precision, set_cudnn_flags
from ..engine.distributed import get_rank_and_world_size
from ..errors import UserError
from ..replicas.draws import Draws, hash_splitmix64
from ..replicas.recipe import load_recipe
from .batches import BatchLoader, create_epoch_batches, split_into_batches
from .migration import migrate_identity, restore_preprocessing
from .run_directory import RECORD_KEY, Identity, RunDirectory, summarize_benchmark, to_json_values
from .settings import TrainingSettings
from .start import FineTuningModule, create_initial_model


def compute_lr_factor(schedule: str, progress: float) -> float:
    """Return the fraction of the peak learning rate, at `progress` from 0 to 1 through the run."""
    if schedule == "step":
        return 0.1 ** sum(progress >= milestone for milestone in (0.5, 0.75))
    if schedule == "onecycle":
        return float(np.interp(progress, [0, 0.25, 1], [0.04, 1, 0]))
    return (1 + math.cos(math.pi * progress)) / 2


def _choose_memory_format(network: nn.Module) -> torch.memory_format:
    """Channels-last corrupts the gradients of a 1x1 convolution narrower than a CPU's vectors."""
    convolutions = (module for module in network.modules() if isinstance(module, nn.Conv2d))
    is_narrow = any(conv.kernel_size == (1, 1) and conv.in_channels < 16 for conv in convolutions)
    return torch.contiguous_format if is_narrow else torch.channels_last


def _hash_images(images: ImageSet) -> str:
    """Hash all labels but only a sample of the files, since reading ImageNet takes an epoch."""
    parts = [images.labels.tobytes(), *images.sample(2000).hash_files()]
    return hashlib.sha256(b"".join(parts)).hexdigest()


class Trainer:
    """Trains the network that `settings` describes on the `train` split of `benchmark`."""

    def __init__(
        self,
        settings: TrainingSettings,
        benchmark: Benchmark,
        device: torch.device,
        precision: str = "auto",
    ) -> None:
        self.settings, self.benchmark, self.device = settings, benchmark, device
        if precision == "auto":  # fp16 needs GradScaler, which uses float64, and MPS has none
            precision = "fp32" if device.type == "mps" else get_fastest_precision(device)
        self.precision = precision
        self.rank, self.world_size = get_rank_and_world_size()
        self.train_images = benchmark.get_split("train")
        self.model = create_initial_model(settings, benchmark)
        self.memory_format = _choose_memory_format(self.model.network)
        self.network = self.model.network.to(device, memory_format=self.memory_format)  # type: ignore[call-overload]
        self.forward = (
            FineTuningModule(self.network, precision) if settings.finetune else self.network
        )
        self.distributed_forward = self.forward
        if self.world_size > 1:
            self.distributed_forward = nn.parallel.DistributedDataParallel(self.forward)
        self.parameters = {n: p for n, p in self.network.named_parameters() if p.requires_grad}
        self.optimizer = torch.optim.SGD(
            self.parameters.values(),
            settings.lr,
            settings.momentum,
            weight_decay=settings.weight_decay,
            nesterov=settings.nesterov and settings.momentum > 0,
            fused=precision != "fp16" or None,  # fp16 may skip the step that initializes momentum
        )
        self.scaler = torch.GradScaler(device.type, enabled=precision == "fp16")
        self.history: list[dict[str, Any]] = []

    @cached_property
    def train_loader(self) -> BatchLoader:
        return BatchLoader(self.train_images, self.model.resize_crop, self.device)

    @cached_property
    def val_loader(self) -> BatchLoader | None:
        images = self.benchmark.val
        return BatchLoader(images, self.model.resize_crop, self.device) if images else None

    def run(self, path: Path) -> Path:
        """Train in the directory `path`, or resume the run there. Return the best checkpoint."""
        directory, epoch_count = RunDirectory(path), self.settings.epochs
        step_count = len(self._create_batches(0))
        if not step_count:
            raise UserError(
                f"Each of the {self.world_size} processes needs at least two images of a batch, "
                f"got dataset.train.batch_size {self.settings.batch_size} and "
                f"{len(self.train_images)} training images."
            )
        identity = self._resume_run(directory)
        # Decode first, so that an unreadable image fails before the directory is claimed.
        _ = self.train_loader, self.val_loader
        if self.world_size > 1:
            torch.distributed.barrier()  # every rank reads the directory before rank 0 writes
        self._save_state(directory, identity)
        progress_bar = tqdm(
            total=epoch_count * step_count,
            initial=len(self.history) * step_count,
            unit="step",
            disable=True if self.rank else None,
        )
        with progress_bar, set_cudnn_flags(self.device, deterministic=True):
            for epoch in range(len(self.history), epoch_count):
                start_time = time.perf_counter()
                loss = self.train_epoch(epoch, progress_bar)
                throughput = len(self.train_images) / (time.perf_counter() - start_time)
                metrics = {"epoch": epoch + 1, "loss": loss, "val_acc": self._compute_accuracy()}
                self.history.append(metrics | {"images_per_second": throughput})
                progress_bar.set_postfix(metrics)
                best_accuracy = max(entry["val_acc"] or 0 for entry in self.history)
                if not self.rank and (metrics["val_acc"] or 0) >= best_accuracy:
                    directory.save_best(self.network, self._create_record())
                self._save_state(directory, identity)
        if not self.rank:
            directory.finish(self.network, self._create_record())
        return directory.best_path

    def _create_record(self) -> dict[str, Any]:
        record = self.model.to_record() | {
            "id_data": self.settings.benchmark,
            "size": self.settings.size,
            "optimisation": self.settings.get_optimization_settings(),
        }
        if self.benchmark.classes:
            record["classes"] = self.benchmark.classes
        return record

    def _create_identity(self) -> Identity:
        """Files can change under the same name, so the identity has hashes of their content."""
        identity = asdict(self.settings) | {
            "id_data": summarize_benchmark(self.settings.id_data),
            RECORD_KEY: self._create_record(),
            "training set": _hash_images(self.train_images),
            "validation set": self.benchmark.val and _hash_images(self.benchmark.val),
            "start": self.settings.start_from and hash_network(self.network),
        }
        return to_json_values(identity)

    def _resume_run(self, directory: RunDirectory) -> Identity:
        """Load the saved state, if there is one. Return the identity to save with the run."""
        progress = directory.read_progress()
        if progress is None:
            directory.check_unused()
            return self._create_identity()
        saved_identity = progress["settings"]
        restore_preprocessing(self.model, saved_identity)
        identity = self._create_identity()
        directory.check_identity(migrate_identity(saved_identity, identity, self.model), identity)
        tensors = directory.read_tensors()
        for name, parameter in self.parameters.items():
            if (momentum := tensors.pop(f"momentum/{name}", None)) is not None:
                buffer = torch.empty_like(parameter).copy_(momentum)
                self.optimizer.state[parameter]["momentum_buffer"] = buffer
        self.network.load_state_dict(tensors)
        if progress["scaler"]:
            self.scaler.load_state_dict(progress["scaler"])
        self.history = progress["history"]
        return saved_identity

    def _save_state(self, directory: RunDirectory, identity: Identity) -> None:
        if self.rank:
            return
        tensors = dict(self.network.state_dict())
        for name, parameter in self.parameters.items():
            if (momentum := self.optimizer.state[parameter].get("momentum_buffer")) is not None:
                tensors[f"momentum/{name}"] = momentum
        progress = {"history": self.history, "scaler": self.scaler.state_dict()}
        directory.save_state(tensors, progress | {"settings": identity})

    def _create_batches(self, epoch: int) -> list[np.ndarray]:
        batch_size, seed = self.settings.batch_size, self.settings.seed
        return create_epoch_batches(
            len(self.train_images), batch_size, seed, epoch, self.rank, self.world_size
        )

    def _normalize_pixels(self, pixels: Tensor) -> Tensor:
        return self.model.normalization(pixels).contiguous(memory_format=self.memory_format)

    def train_epoch(self, epoch: int, progress_bar: Any) -> float:
        """Run the zero-based `epoch`, and return its mean loss."""
        settings, batches = self.settings, self._create_batches(epoch)
        recipe = load_recipe(self.model.recipe)
        for module in self.network.modules():  # a frozen BatchNorm keeps its statistics too
            module.training = all(p.requires_grad for p in module.parameters(recurse=False))
        total_loss = torch.zeros((), device=self.device)
        for step, (pixels, labels, indices) in enumerate(self.train_loader.iter_batches(batches)):
            progress = (epoch + step / len(batches)) / settings.epochs
            learning_rate = settings.lr * compute_lr_factor(settings.schedule, progress)
            self.optimizer.param_groups[0]["lr"] = learning_rate
            keys = hash_splitmix64(hash_splitmix64(indices) + settings.seed)
            draws = Draws(keys, torch.full_like(keys, epoch), settings.sampling == "stratified")
            inputs = self._normalize_pixels(recipe(pixels, draws))
            with create_autocast(self.device, self.precision):
                loss = F.cross_entropy(self.distributed_forward(inputs), labels)
            self.optimizer.zero_grad()
            self.scaler.scale(loss).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            total_loss += loss.detach()
            progress_bar.update()
        if not total_loss.isfinite():
            raise UserError(
                f"Training diverged in epoch {epoch + 1}. Lower --optimizer.lr from {settings.lr}."
            )
        return float(total_loss) / len(batches)

    @torch.no_grad()
    def _compute_accuracy(self) -> float | None:
        if self.val_loader is None:
            return None
        self.network.eval()
        image_count = len(self.val_loader.images)
        batches = split_into_batches(np.arange(image_count), self.settings.batch_size)
        correct_count = torch.zeros((), dtype=torch.long, device=self.device)
        for pixels, labels, _ in self.val_loader.iter_batches(batches):
            with create_autocast(self.device, self.precision):
                logits = self.forward(self._normalize_pixels(pixels))
            correct_count += (logits.argmax(1) == labels).sum()
        return 100 * int(correct_count) / image_count
