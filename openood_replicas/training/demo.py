"""The demo's network, trained on first use."""

import atexit
import shutil
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import torch

from ..data.benchmark import load_benchmark
from ..engine.cache import hash_json
from ..errors import UserError
from ..files import write_bytes
from ..networks.checkpoint import read_weights
from .settings import read_settings
from .trainer import Trainer


def get_demo_checkpoint(cache_dir: Path) -> Path:
    """Return the demo network's checkpoint in `cache_dir`, training it if it is missing."""
    settings, _ = read_settings(["demo"], [], Path())
    checkpoint = cache_dir / "demo" / f"demo-{hash_json(asdict(settings))[:12]}.ckpt"
    with suppress(UserError):
        read_weights(checkpoint)
        return checkpoint
    trainer = Trainer(settings, load_benchmark("demo"), torch.device("cpu"), "fp32")
    directory = tempfile.mkdtemp(prefix="openood-replicas-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    trained_checkpoint = trainer.run(Path(directory))
    with suppress(OSError):  # a read-only cache only means training again
        write_bytes(checkpoint, trained_checkpoint.read_bytes())
        return checkpoint
    return trained_checkpoint
