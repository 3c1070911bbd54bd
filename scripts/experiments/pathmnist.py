"""Tables of docs/results.md: the paper's seven detectors and fusion, on frozen backbones."""

import argparse
from pathlib import Path

from tables import save_table

from openood_replicas import evaluate

DETECTORS = ["msp", "mls", "ebo", "knn", "nnguide", "mds", "ssd", "fusion"]
BACKBONES = {"ResNet-50": "resnet50.a1_in1k", "DINOv2-S": "vit_small_patch14_dinov2.lvd142m"}
FAR_SETS = ["retinamnist", "breastmnist"]
TASKS = {
    "nine": {"id_data": "pathmnist", "ood": FAR_SETS},
    "openset": {"id_data": "pathmnist_openset", "ood": ["held_out", *FAR_SETS]},
    "shifted": {"id_data": "pathmnist_openset", "ood": ["held_out", *FAR_SETS], "fsood": True},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data-root", type=Path, default=Path("data"))
data_root, rows = parser.parse_args().data_root, []
for backbone, arch in BACKBONES.items():
    for task, data_options in TASKS.items():
        report = evaluate(
            arch=f"timm:{arch}",
            input_size=112,
            postprocessor=[f"replica_{name}" for name in DETECTORS],
            data_root=data_root,
            precision="bf16",
            sweep=False,
            **data_options,
        )
        group_rows = (row for row in report.rows if row["dataset"] in ("nearood", "farood"))
        rows += ({"backbone": backbone, "task": task} | row for row in group_rows)
save_table("pathmnist", rows)
