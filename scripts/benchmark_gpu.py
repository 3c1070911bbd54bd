"""The GPU rows of docs/speed.md, on generated images. It takes under ten minutes with 16 cores.

Each result is printed as a line of JSON as soon as it is measured. The comparison with OpenOOD
needs OPENOOD_ROOT and faiss.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from openood_replicas import evaluate
from openood_replicas.backbones.torch_backbone import TorchBackbone
from openood_replicas.data.images import iter_pixel_batches
from openood_replicas.data.preprocessing import Normalization, ResizeCrop
from openood_replicas.data.sources import open_image_set
from openood_replicas.device import choose_device, get_default_batch_size, get_fastest_precision
from openood_replicas.networks.base import build_network

CHECKOUT = Path(__file__).resolve().parents[1]
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
# The image count, the image size and the file type of each list of OpenOOD's cifar10 benchmark.
LISTS = {
    "train_cifar10": (50_000, (32, 32), "png"),
    "val_cifar10": (1_000, (32, 32), "png"),
    "test_cifar10": (9_000, (32, 32), "png"),
    "test_cifar10c": (10_000, (32, 32), "png"),
    "val_tin": (1_000, (64, 64), "JPEG"),
    "test_cifar100": (9_000, (32, 32), "png"),
    "test_tin": (7_793, (64, 64), "JPEG"),
    "test_mnist": (70_000, (28, 28), "jpg"),
    "test_svhn": (26_032, (32, 32), "jpg"),
    "test_texture": (5_640, (500, 450), "jpg"),
    "test_places365": (35_195, (256, 256), "jpg"),
}
PHOTO_COUNT, PHOTO_SIZE = 30_000, (500, 375)
PATTERNS = np.random.default_rng(0).normal(0, 14, (20, 4, 4, 3))  # ten ID classes, and ten others


def print_result(row, **values):
    print(json.dumps({"row": row} | values), flush=True)


def write_image(path, size, pattern_index):
    """Write a class's pattern under coarse and fine noise, so that the classes overlap."""
    generator = np.random.default_rng(list(path.name.encode()))
    coarse = 128 + PATTERNS[pattern_index] + generator.normal(0, 30, (4, 4, 3))
    image = Image.fromarray(coarse.clip(30, 225).astype(np.uint8)).resize(size, Image.BILINEAR)
    noise = generator.integers(0, 24, (size[1], size[0], 1), np.uint8)  # gives a photo's file size
    Image.fromarray(np.asarray(image) + noise).save(path, quality=90)


def write_images(paths, size, pattern_indices):
    for directory in {path.parent for path in paths}:
        directory.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor() as pool:
        list(pool.map(write_image, paths, [size] * len(paths), pattern_indices, chunksize=100))


def write_cifar10(root, fraction):
    images, lists = root / "images_classic", root / "benchmark_imglist" / "cifar10"
    lists.mkdir(parents=True)
    for name, (count, size, extension) in LISTS.items():
        dataset, is_id = name.partition("_")[2], name.endswith(("cifar10", "cifar10c"))
        indices = np.arange(max(60, round(fraction * count)))
        names = [f"{dataset}/{name}_{index}.{extension}" for index in indices]
        write_images([images / x for x in names], size, indices % 10 + (0 if is_id else 10))
        labels = indices % 10 if is_id else np.full_like(indices, -1)
        lines = [f"{path} {label}\n" for path, label in zip(names, labels, strict=True)]
        (lists / f"{name}.txt").write_text("".join(lines))
    (images / "cinic10").mkdir()  # OpenOOD downloads a directory that is absent


def time_process(*arguments):
    """Return the seconds and the output of a Python process that cannot reach the network."""
    paths = [str(CHECKOUT / "tests" / "offline"), *sys.path]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    start_time = time.perf_counter()
    process = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment
    )
    if process.returncode:
        raise RuntimeError((process.stdout + process.stderr)[-3000:])
    return round(time.perf_counter() - start_time, 1), process.stdout


def time_call(function):
    start_time = time.perf_counter()
    function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


def measure_cuda_tests(directory, flags):
    seconds, output = time_process("-m", "pytest", "-q", CHECKOUT / "tests" / "test_cuda.py")
    print_result("CUDA tests", seconds=seconds, summary=output.splitlines()[-1])


def measure_cifar10(directory, flags):
    """Train for two epochs, and time whole processes with an empty cache."""
    write_cifar10(directory, flags.fraction)
    command, data = ["-m", "openood_replicas"], ["--data-root", directory]
    training = ["--config", "onecycle", "--optimizer.num_epochs", 2, "--output_dir", directory]
    seconds, output = time_process(*command, "train", *training, *data)
    print_result("train, 2 epochs", seconds=seconds, log=output.splitlines()[-3:])
    [checkpoint] = directory.glob("*/s0/best.ckpt")
    for name in ("knn", "replica_knn"):
        job = ["--checkpoint", checkpoint, "--postprocessor", name, *data]
        path, cache = directory / f"{name}.json", ["--cache-dir", directory / f"cache_{name}"]
        seconds, output = time_process(*command, "eval", *job, *cache, "--json", path)
        precision = json.loads(path.read_text())["provenance"]["runs"][0]["precision"]
        near_rows = [line for line in output.splitlines() if "near" in line]
        print_result(name, who="ours", seconds=seconds, precision=precision, near=near_rows)
    job = ["--checkpoint", checkpoint, "--postprocessor", "knn", *data]
    seconds, output = time_process(CHECKOUT / "scripts" / "speed" / "openood_baseline.py", *job)
    near_rows = [line for line in output.splitlines() if line.startswith("nearood")]
    print_result("knn", who="OpenOOD", seconds=seconds, near=near_rows)


@torch.no_grad()
def run_plain_loop(network, root, device, pass_count, is_tuned):
    """Pass each image `pass_count` times, unaugmented. `is_tuned` adds fp16 and channels-last."""
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    transform = transforms.Compose([*steps, transforms.Normalize(MEAN, STD)])
    images = datasets.ImageFolder(root, transform)
    is_cuda = device.type == "cuda"
    workers = {"num_workers": len(os.sched_getaffinity(0)), "multiprocessing_context": "fork"}
    layout = torch.channels_last if is_tuned else torch.contiguous_format
    network = network.to(device, memory_format=layout)
    scores = []
    for inputs, _ in DataLoader(images, 200, pin_memory=is_cuda, **workers):
        inputs = inputs.to(device, non_blocking=True, memory_format=layout)
        with torch.autocast("cuda", enabled=is_tuned and is_cuda):
            scores += [network(inputs).logsumexp(1) for _ in range(pass_count)]
    torch.cat(scores).cpu()


def measure_network_rate(network, device, size, compile_network):
    """Return the images a second of the network alone, and the seconds of its first batch."""
    backbone = TorchBackbone(network, device, get_fastest_precision(device))
    backbone.is_pipelined, backbone.normalization = True, Normalization(MEAN, STD)
    backbone.is_compiled = compile_network
    shape = get_default_batch_size(device, size, size), 3, size, size
    pixels = torch.randint(256, shape, dtype=torch.uint8, device=device)
    batch_count = 50 if device.type == "cuda" else 1
    first_seconds = time_call(lambda: [backbone(pixels) for _ in range(3)])
    seconds = time_call(lambda: [backbone(pixels) for _ in range(batch_count)])
    return round(batch_count * len(pixels) / seconds), round(first_seconds, 1)


def measure_photos(directory, flags):
    """Time ResNet-18 at 224 px inside one process, in images a second."""
    count, device = max(12, round(flags.fraction * PHOTO_COUNT)), choose_device()
    subdirectories = ("test/a", "test/b", "far/x")
    paths = [directory / subdirectories[index % 3] / f"{index}.jpg" for index in range(count)]
    write_images(paths, PHOTO_SIZE, np.arange(count) % 20)
    network = build_network("resnet18_224x224", 2).eval()

    batches = iter_pixel_batches(open_image_set(paths), ResizeCrop(256, 224), 256, "decoding")
    print_result(
        "224 px, decoding alone", rate=round(count / time_call(lambda: [0 for _ in batches]))
    )
    print_result("224 px, network alone", rate=measure_network_rate(network, device, 224, False)[0])
    benchmark = {"test": directory / "test", "far": {"x": directory / "far"}, "pre_size": 256}
    benchmark |= {"image_size": 224, "mean": MEAN, "std": STD}
    options = {"precision": get_fastest_precision(device), "cache": False, "augment": "crop_flip"}
    for name, pass_count in (("ebo", 1), ("replica_ebo", 9)):
        loop = partial(run_plain_loop, build_network("resnet18_224x224", 2).eval(), directory)
        jobs = {
            "ours": partial(evaluate, network, benchmark, postprocessor=name, **options),
            "plain loop": partial(loop, device, pass_count, False),
            "tuned loop": partial(loop, device, pass_count, True),
        }
        for who, job in jobs.items():
            rates = [round(count / time_call(job)) for _ in range(flags.repeats)]
            print_result(f"224 px files, {name}", who=who, rates=rates)


def measure_compilation(directory, flags):
    for arch, size in (("resnet18_32x32", 32), ("resnet50", 224)):
        network = build_network(arch, 10).eval()
        for is_compiled in (False, True):
            rate, seconds = measure_network_rate(network, choose_device(), size, is_compiled)
            print_result(f"{arch} alone", is_compiled=is_compiled, rate=rate, start_seconds=seconds)


STEPS = {
    "tests": measure_cuda_tests,
    "photos": measure_photos,
    "cifar10": measure_cifar10,
    "compile": measure_compilation,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", choices=[[], *STEPS], help="The default is all.")
    parser.add_argument("--fraction", type=float, default=1, help="Of each list's image count.")
    parser.add_argument("--repeats", type=int, default=2, help="Of each run on 224 px files.")
    flags, failure_count = parser.parse_args(), 0
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print_result("machine", device=device, cores=os.cpu_count(), torch=torch.__version__)
    for name in flags.steps or STEPS:
        with tempfile.TemporaryDirectory() as directory:
            try:
                STEPS[name](Path(directory), flags)
            except Exception:  # the other steps are still worth the machine's time
                traceback.print_exc()
                failure_count += 1
    return failure_count


if __name__ == "__main__":
    sys.exit(main())
