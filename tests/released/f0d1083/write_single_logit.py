"""Wrote `single_logit.*` with commit f0d1083 (version 0.2.0), under the rules of `write.py`."""

import json
from pathlib import Path

import numpy as np
import toy

from openood_replicas import fit_detector

for seed, split in enumerate(("train", "val")):
    pixels = np.random.default_rng(seed).integers(256, size=(20, 32, 32, 3), dtype=np.uint8)
    np.savez(f"{split}.npz", images=pixels, labels=np.zeros(20, int))
detector = fit_detector(
    toy.create_single_logit_network(),
    {"train": "train.npz", "val": "val.npz", "image_size": 32, "mean": 0.5, "std": 0.25},
    "mls",
    false_alarm_rate=0.25,
    pictures=False,
    device="cpu",
    precision="fp32",
)
path = Path(__file__).with_name("single_logit.safetensors")
detector.save(path)
verdicts = detector(list(toy.create_small_images()))
path.with_suffix(".json").write_text(json.dumps([[v.score, v.p_value] for v in verdicts]))
