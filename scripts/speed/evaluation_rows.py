"""Rows that time whole evaluations. `fraction` is the part of each image list that a row uses."""

import time

import torch
import yaml

from openood_replicas.config.yaml_files import CONFIG_DIRECTORY, read_yaml
from openood_replicas.networks.base import build_network
from openood_replicas.plugin.importer import find_openood_configs

from .processes import SPEED_DIRECTORY, PeakMemoryProcess, Process, SelfTimedProcess, create_command
from .workspace import DEVICE, RESNET
from .zero_cost_network import ZeroCostNetwork

OPENOOD_SCRIPT = SPEED_DIRECTORY / "openood_baseline.py"
PYTORCH_OOD_SCRIPT = SPEED_DIRECTORY / "pytorch_ood_baseline.py"
# rmds replaces the paper's ssd, which neither baseline can run.
PAPER_DETECTORS = ("msp", "mls", "ebo", "knn", "nnguide", "mds", "rmds")
_MAIN_SCRIPT_CONFIGS = (
    "datasets/cifar10/cifar10.yml",
    "datasets/cifar10/cifar10_ood.yml",
    "networks/resnet18_32x32.yml",
    "pipelines/test/test_ood.yml",
    "preprocessors/base_preprocessor.yml",
)


def create_eval_command(workspace, fraction, *flags, arch=RESNET, precision=None):
    """Return an `eval` process. `flags` start with the postprocessor names."""
    options = workspace.get_input_flags(fraction, arch)
    options += ["--precision", precision or workspace.get_precision(arch)]
    return create_command("eval", *options, "--postprocessor", *flags)


def create_zero_cost_command(workspace, fraction, *flags):
    """Return an `eval` process for `ZeroCostNetwork`."""
    checkpoint = workspace.directory / "zero_cost.ckpt"
    torch.manual_seed(0)
    torch.save(ZeroCostNetwork().state_dict(), checkpoint)
    options = ["--arch", "zero_cost_network:ZeroCostNetwork", "--checkpoint", checkpoint]
    options += ["--data-root", workspace.get_data_root(fraction), "--precision", "fp32"]
    return create_command("eval", *options, "--postprocessor", *flags)


def _create_precision_workloads(workspace, fraction, *flags, arch=RESNET):
    """Return `eval` in each precision. They are in one row, so each baseline runs once."""
    precisions = {"ours": None, "ours, int8": "int8", "ours, fp32": "fp32"}
    return {
        label: create_eval_command(workspace, fraction, *flags, arch=arch, precision=precision)
        for label, precision in precisions.items()
    }


def _create_baseline_process(script, workspace, fraction, *flags, arch=RESNET):
    return Process(script, *workspace.get_input_flags(fraction, arch), "--postprocessor", *flags)


@torch.no_grad()
def _find_fastest_batch_size(arch, image_size):
    """Return the batch size at which the unoptimized network of the baselines is fastest."""
    network, seconds = build_network(arch, 10).eval().to(DEVICE), {}
    batch_sizes = (4, 16, 64) if DEVICE.type == "cpu" else (200, 512, 2048)
    for batch_size in batch_sizes:
        inputs = torch.randn(2 * batch_sizes[-1], 3, image_size, image_size, device=DEVICE)
        batches = inputs.split(batch_size)
        network(batches[0])  # warmup
        start_time = time.perf_counter()
        torch.stack([network(batch).sum() for batch in batches]).cpu()
        seconds[batch_size] = time.perf_counter() - start_time
    return min(batch_sizes, key=seconds.__getitem__)


def _create_openood_workloads(workspace, fraction, *flags, arch=RESNET, image_size=32):
    """Return OpenOOD's Evaluator at its default batch size and at the fastest one."""
    batch_size = _find_fastest_batch_size(arch, image_size)
    extra_flags = {"OpenOOD": [], f"OpenOOD, batch {batch_size}": ["--batch-size", batch_size]}
    return {
        label: _create_baseline_process(
            OPENOOD_SCRIPT, workspace, fraction, *flags, "--size", image_size, *extra, arch=arch
        )
        for label, extra in extra_flags.items()
    }


def _create_main_script_command(workspace, fraction):
    """Return a process that runs `replica_knn` through OpenOOD's main.py."""
    configs = [find_openood_configs() / name for name in _MAIN_SCRIPT_CONFIGS]
    configs.append(CONFIG_DIRECTORY / "postprocessors/replica_knn.yml")
    flags = ["--network.checkpoint", workspace.get_checkpoint(RESNET), "--merge_option", "merge"]
    cwd = workspace.get_data_root(fraction).parent
    return create_command("openood", "main.py", "--config", *configs, *flags, cwd=cwd)


def create_zero_cost_row(workspace, fraction=1.0):
    """`mds` with `ZeroCostNetwork`. A larger batch reduces OpenOOD's Python overhead."""
    flags = ["--data-root", workspace.get_data_root(fraction), "--postprocessor", "mds"]
    return {
        "ours": create_zero_cost_command(workspace, fraction, "mds"),
        "OpenOOD": Process(OPENOOD_SCRIPT, *flags),
        "OpenOOD, batch 1000": Process(OPENOOD_SCRIPT, *flags, "--batch-size", 1000),
    }


def create_decode_row(workspace, fraction=1.0):
    """Decoding the training list, which has 50,000 files at a `fraction` of 1."""
    script, data_root = SPEED_DIRECTORY / "decoding.py", workspace.get_data_root(fraction)
    return {
        "ours, 2 cores": SelfTimedProcess(script, data_root, 2, "package"),
        "ours, 1 core": SelfTimedProcess(script, data_root, 1, "package"),
        "Pillow, file by file": SelfTimedProcess(script, data_root, 1, "pillow"),
    }


def create_replica_knn_row(workspace, fraction=0.1):
    """`replica_knn` on ResNet-18, in each front end."""
    return {
        **_create_precision_workloads(workspace, fraction, "replica_knn"),
        "ours in the Evaluator": _create_baseline_process(
            OPENOOD_SCRIPT, workspace, fraction, "replica_knn", "--plugin"
        ),
        "ours in main.py": _create_main_script_command(workspace, fraction),
        **_create_openood_workloads(workspace, fraction, "knn", "--replicas", 8),
    }


def create_table_row(workspace, fraction=0.015, detectors=PAPER_DETECTORS):
    """The paper's table: `detectors` with 0, 1, 8 and 32 random replicas."""
    names = [f"replica_{name}" for name in detectors]
    flags = [*names, "--sampling", "random", "--replicas", 1, 8, 32]
    baseline_flags = [*detectors, "--replicas", 0, 1, 8, 32]
    return {
        **_create_precision_workloads(workspace, fraction, *flags),
        **_create_openood_workloads(workspace, fraction, *baseline_flags),
        "pytorch-ood": _create_baseline_process(
            PYTORCH_OOD_SCRIPT, workspace, fraction, *baseline_flags
        ),
    }


def create_densenet_row(workspace, fraction=0.04):
    """`replica_knn` on DenseNet-100."""
    return {
        **_create_precision_workloads(workspace, fraction, "replica_knn", arch="densenet3"),
        **_create_openood_workloads(workspace, fraction, "knn", "--replicas", 8, arch="densenet3"),
    }


def create_mobilenet_row(workspace, fraction=0.02):
    """`replica_knn` on MobileNetV2, at 192 px."""
    arch, size, path = "mobilenet_v2", 192, workspace.directory / "cifar10_192.yml"
    config = read_yaml(CONFIG_DIRECTORY / "benchmarks/cifar10.yml")
    config |= {"pre_size": size, "image_size": size, "augment": "resized_crop_flip"}
    config["base"] = str(workspace.get_data_root(fraction))
    path.write_text(yaml.safe_dump(config))
    flags = ["knn", "--replicas", 8]
    return {
        "ours": create_eval_command(
            workspace, fraction, "replica_knn", "--id-data", path, arch=arch
        ),
        **_create_openood_workloads(workspace, fraction, *flags, arch=arch, image_size=size),
    }


def create_warm_cache_row(workspace, fraction=0.1):
    """A second detector, with and without the first one's cached features."""
    cache_flags = ["--cache-dir", workspace.directory / "cache"]
    create_eval_command(workspace, fraction, "replica_knn", *cache_flags)()
    return {
        "warm": create_eval_command(workspace, fraction, "replica_mds_norm", *cache_flags),
        "cold": create_eval_command(workspace, fraction, "replica_mds_norm"),
    }


def create_scale_row(workspace, fraction=0.01):
    """Time and peak memory, as the image count and the replica count grow."""

    def create_process(image_fraction, replica_count):
        flags = ["replica_ebo", "--replicas", replica_count]
        return PeakMemoryProcess(create_eval_command(workspace, image_fraction, *flags))

    return {
        "2 replicas": create_process(fraction, 2),
        "ten times the images": create_process(10 * fraction, 2),
        "ten times the replicas": create_process(fraction, 20),
    }


def create_large_bank_row(workspace):
    """`knn` on a bank of ImageNet's size."""
    return {"ours": PeakMemoryProcess(Process(SPEED_DIRECTORY / "large_bank.py"))}


ROWS = {
    "free": create_zero_cost_row,
    "decode": create_decode_row,
    "replica_knn": create_replica_knn_row,
    "densenet": create_densenet_row,
    "table": create_table_row,
    "mobilenet": create_mobilenet_row,
    "warm": create_warm_cache_row,
    "scale": create_scale_row,
    "large_bank": create_large_bank_row,
}
