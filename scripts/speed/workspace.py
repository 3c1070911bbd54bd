"""The data sets and checkpoints that the rows of the speed benchmark have in common."""

import shutil
from pathlib import Path

import torch

from openood_replicas import load_classifier
from openood_replicas.data.benchmark import load_benchmark
from openood_replicas.device import choose_device, get_fastest_precision
from openood_replicas.networks.base import build_network

DEVICE = choose_device()
RESNET = "resnet18_32x32"
_LIST_DIRECTORY = "benchmark_imglist/cifar10"


class Workspace:
    """Writes inputs to the temporary `directory` on first use."""

    def __init__(self, data_root, directory, checkpoints):
        self.data_root, self.directory = data_root, directory
        self.trained_checkpoints = {
            load_classifier(path).arch: Path(path).resolve() for path in checkpoints
        }

    def get_data_root(self, fraction):
        """Return a data root with `fraction` of each CIFAR-10 image list."""
        root = self.directory / str(fraction) / "data"
        if not root.exists():
            (root / _LIST_DIRECTORY).mkdir(parents=True)
            (root / "images_classic").symlink_to(self.data_root / "images_classic")
            for path in (self.data_root / _LIST_DIRECTORY).glob("*.txt"):
                lines = path.read_text().splitlines(keepends=True)[:: round(1 / fraction)]
                (root / _LIST_DIRECTORY / path.name).write_text("".join(lines))
        return root

    def get_image_directory(self, fraction):
        """Return a directory with `fraction` of the ID test images."""
        directory = self.directory / f"images {fraction}"
        if not directory.exists():
            directory.mkdir()
            benchmark = load_benchmark("cifar10", self.get_data_root(fraction), only=["test"])
            for index, path in enumerate(benchmark.get_split("test").source):
                shutil.copy(path, directory / f"{index}.png")
        return directory

    def get_checkpoint(self, arch):
        """Return the trained checkpoint of `arch`, or else one with random weights."""
        if arch in self.trained_checkpoints:
            return self.trained_checkpoints[arch]
        path = self.directory / f"{arch}.ckpt"
        if not path.exists():
            torch.manual_seed(0)
            network = build_network(arch, 10)
            with torch.no_grad():
                for _ in range(30):  # without BatchNorm statistics, the features vanish
                    network(torch.randn(8, 3, 64, 64))
            torch.save(network.state_dict(), path)
        return path

    def get_input_flags(self, fraction, arch=RESNET):
        """Return the `--checkpoint` and `--data-root` flags."""
        checkpoint, data_root = self.get_checkpoint(arch), self.get_data_root(fraction)
        return ["--checkpoint", checkpoint, "--data-root", data_root]

    def get_precision(self, arch):
        """Return `auto` only for trained weights, since its check is meaningless on random ones."""
        return "auto" if arch in self.trained_checkpoints else get_fastest_precision(DEVICE)
