"""Rows that time one component, in the benchmark's own process."""

import sys
from functools import partial
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torchvision import transforms
from tqdm import tqdm

from openood_replicas.backbones.torch_backbone import TorchBackbone
from openood_replicas.data.benchmark import load_benchmark
from openood_replicas.detectors.neighbors import SEARCHES
from openood_replicas.device import get_fastest_precision
from openood_replicas.plugin.importer import find_openood_configs, import_openood
from openood_replicas.replicas.recipe import load_recipe
from openood_replicas.replicas.sampler import Sampler
from openood_replicas.training.batches import disable_memory_trimming
from openood_replicas.training.settings import read_settings
from openood_replicas.training.trainer import Trainer

from .workspace import DEVICE

_TRAINING_CONFIGS = (
    "datasets/cifar10/cifar10.yml",
    "networks/resnet18_32x32.yml",
    "pipelines/train/baseline.yml",
    "preprocessors/base_preprocessor.yml",
)


def create_search_row(workspace):
    """The 50 nearest neighbors of 4,000 queries, in a bank of 50,000 rows."""
    from pytorch_ood.detector import KNN

    bank, queries = (F.normalize(torch.rand(count, 512)) for count in (50_000, 4000))
    pytorch_ood_knn = KNN(None).fit_features(bank, torch.zeros(len(bank)))
    search_with_torch = partial(SEARCHES["torch"], queries.to(DEVICE), bank.to(DEVICE), 50)
    search_with_faiss = partial(SEARCHES["faiss"], queries, bank, 50)
    # This call also builds the faiss index, so the timings exclude that.
    torch.testing.assert_close(search_with_torch().cpu(), search_with_faiss())
    return {
        "ours": search_with_torch,
        "faiss flat": search_with_faiss,
        "pytorch-ood": partial(pytorch_ood_knn.predict_features, queries),
    }


def _create_openood_trainer(data_root):
    import_openood()
    from openood import datasets, networks, trainers, utils

    paths = [str(find_openood_configs() / name) for name in _TRAINING_CONFIGS]
    with patch.object(sys, "argv", ["main.py", "--config", *paths]):
        config = utils.setup_config()
    config.dataset.split_names = ["train"]
    for key in ("data_dir", "imglist_pth"):
        config.dataset.train[key] = str(data_root.parent / config.dataset.train[key])
    loader = datasets.get_dataloader(config)["train"]
    return trainers.get_trainer(networks.get_network(config.network), loader, None, config)


def create_train_row(workspace, fraction=0.02):
    """One epoch, with the same network, batch size, augmentation and allocator settings."""
    disable_memory_trimming()
    data_root = workspace.get_data_root(fraction)
    settings, _ = read_settings([], [], data_root)
    trainer = Trainer(settings, load_benchmark("cifar10", data_root, only=["train"]), DEVICE)
    return {
        "ours": partial(trainer.train_epoch, 0, tqdm(disable=True)),
        "OpenOOD": partial(_create_openood_trainer(data_root).train_epoch, 1),
    }


def create_augmix_row(workspace):
    """One `flip_rotate_augmix` replica of 512 images of 28 px."""
    pixels = torch.randint(256, (512, 3, 28, 28), dtype=torch.uint8)
    steps = [transforms.RandomHorizontalFlip(), transforms.RandomRotation(30), transforms.AugMix(5)]
    transform, sampler = transforms.Compose(steps), Sampler(load_recipe("flip_rotate_augmix"))
    return {
        "ours": partial(sampler, pixels.to(DEVICE), [0]),
        "torchvision": lambda: [transform(image) for image in pixels],
    }


def create_vit_row(workspace):
    """One forward pass of ViT-S, an architecture with no specific optimization."""
    import timm

    network = timm.create_model("vit_small_patch16_224").eval().to(DEVICE)
    images = torch.randn(32, 3, 224, 224, device=DEVICE)
    backbone = TorchBackbone(network, DEVICE, get_fastest_precision(DEVICE))
    backbone(images)  # warmup
    return {
        "ours": partial(backbone, images),
        "plain fp32": partial(torch.no_grad()(network.forward), images),
    }


ROWS = {
    "search": create_search_row,
    "train": create_train_row,
    "augmix28": create_augmix_row,
    "vit": create_vit_row,
}
