"""A run's directory: checkpoints with their records, the metrics log, and the resume state."""

import io
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..errors import UserError
from ..files import write_bytes
from ..networks.checkpoint import write_record

FORMAT_VERSION = 1
Identity = dict[str, Any]  # all that determines a run's weights, as JSON values
RECORD_KEY = "recipe or preprocessing"  # the key of the training record in an identity
_HINT = "Choose another directory with --mark or --output_dir."


class RunDirectory:
    """Reads and writes the files of the run in `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.best_path, self.state_path = path / "best.ckpt", path / "last.safetensors"

    def read_progress(self) -> dict[str, Any] | None:
        """Return the saved `settings` (the identity), `history` and `scaler`; None if unsaved."""
        if not self.state_path.exists():
            return None
        try:
            with safetensors.safe_open(self.state_path, "pt") as file:
                progress = json.loads(file.metadata()["progress"])
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{self.state_path} is damaged. {_HINT}") from error
        if progress["format_version"] != FORMAT_VERSION:
            raise UserError(f"{self.state_path} is from a newer release. Upgrade the package.")
        return progress

    def read_tensors(self) -> dict[str, Tensor]:
        """Return the saved weights and momentum buffers."""
        return safetensors.torch.load(self.state_path.read_bytes())

    def check_unused(self) -> None:
        """Raise a `UserError` if a new run would overwrite a checkpoint."""
        if self.best_path.exists():
            raise UserError(f"{self.best_path} is from another run. {_HINT}")

    def check_identity(self, saved: Identity, current: Identity) -> None:
        """Raise a `UserError` that names the first setting in which the identities differ."""
        for key, value in current.items():
            if saved.get(key) != value:
                is_number = isinstance(value, int | float)
                values = f" ({saved.get(key)}, not {value})" if is_number else ""
                raise UserError(f"The run in {self.path} has another {key}{values}. {_HINT}")

    def save_best(self, network: torch.nn.Module, record: dict[str, Any]) -> None:
        """Write `best.ckpt` and its record, marked as unfinished."""
        _save_checkpoint(self.best_path, network, record | {"finished": False})

    def finish(self, network: torch.nn.Module, record: dict[str, Any]) -> None:
        """Write `last.ckpt`, and mark both records as finished."""
        _save_checkpoint(self.path / "last.ckpt", network, record | {"finished": True})
        write_record(self.best_path, record | {"finished": True})

    def save_state(self, tensors: dict[str, Tensor], progress: dict[str, Any]) -> None:
        """Write the metrics, then the resume state, so that a kill at most repeats one epoch."""
        lines = "".join(json.dumps(entry) + "\n" for entry in progress["history"])
        write_bytes(self.path / "metrics.jsonl", lines.encode())
        metadata = {"progress": json.dumps(progress | {"format_version": FORMAT_VERSION})}
        tensors = {key: value.cpu().contiguous() for key, value in tensors.items()}
        write_bytes(self.state_path, safetensors.torch.save(tensors, metadata))


def to_json_values(value: Any) -> Any:
    """Return `value` as it reads back from JSON, with tuples as lists and paths as strings."""
    return json.loads(json.dumps(value, default=str))


def summarize_benchmark(id_data: Any) -> Any:
    """Return `id_data` for an identity. The record and the hashes cover a dict's other keys."""
    if isinstance(id_data, dict):
        return {key: id_data.get(key) for key in ("name", "num_classes")}
    return id_data


def _save_checkpoint(path: Path, network: torch.nn.Module, record: dict[str, Any]) -> None:
    write_record(path, record)
    weights = {key: value.cpu().contiguous() for key, value in network.state_dict().items()}
    torch.save(weights, content := io.BytesIO())
    write_bytes(path, content.getvalue())
