"""Decode CIFAR-10's training list, and print the duration in seconds.

Usage: decoding.py DATA_ROOT CORE_COUNT {package,pillow}
"""

import os
import sys
import time
from pathlib import Path

data_root, core_count, decoder = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
# Set before the imports, which size their thread pools by the affinity.
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:core_count])

import numpy as np  # noqa: E402
from PIL import Image  # noqa: E402

from openood_replicas.data.benchmark import load_benchmark  # noqa: E402
from openood_replicas.data.images import iter_pixel_batches  # noqa: E402

BATCH_SIZE = 4096

benchmark = load_benchmark("cifar10", data_root, only=["train"])
images = benchmark.get_split("train")
start_time = time.perf_counter()
if decoder == "package":
    for _ in iter_pixel_batches(images, benchmark.resize_crop, BATCH_SIZE, "train"):
        pass
else:
    for batch in images.split(BATCH_SIZE):
        paths = map(batch.get_image_name, range(len(batch)))
        np.stack([np.asarray(Image.open(path).convert("RGB")) for path in paths])
print(time.perf_counter() - start_time)
