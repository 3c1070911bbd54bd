"""Wrote the files in this directory, with commit 0d51ebd (version 0.1.0) first on PYTHONPATH.

They represent files that users have stored, so never regenerate them with a later version. The
imports are those of that commit.
"""

import json
import os
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import numpy as np
import toy
from PIL import Image
from toy import RELEASED_DIRECTORY

from openood_replicas import evaluate, fit_detector, load_classifier, load_detector
from openood_replicas.cli import main
from openood_replicas.config import shipped
from openood_replicas.detectors.base import DETECTORS
from openood_replicas.replicas.recipe import load_recipe
from openood_replicas.replicas.sampler import Sampler
from openood_replicas.training.trainer import Trainer

TRAIN = (
    "train --config demo --device cpu --precision fp32 --dataset.name cifar10 --network.width 2 "
    "--preprocessor.name crop_flip --optimizer.schedule cosine --output_dir ."
)


def write_pixels():
    pixels, indices, seed = toy.create_small_images(), [0, 1, 2, 37], 7
    replicas = {
        f"{name} {sampling}": Sampler(load_recipe(name), sampling, seed)(pixels, indices).numpy()
        for name in shipped("recipes")
        for sampling in ("stratified", "random")
    }
    np.savez_compressed(RELEASED_DIRECTORY / "replicas.npz", **replicas)
    return {"names": list(replicas), "indices": indices, "seed": seed}


def write_runs():
    assert not main(f"{TRAIN} --optimizer.num_epochs 15 --exp_name finished".split())
    (RELEASED_DIRECTORY / "finished").mkdir(exist_ok=True)
    for name in ("best.ckpt", "best.ckpt.json"):
        shutil.copy(Path("finished", name), RELEASED_DIRECTORY / "finished")

    command = f"{TRAIN} --network.name resnet18_32x32_cosine --network.temperature 0.2"
    command += " --optimizer.num_epochs 12 --exp_name unfinished"
    return write_interrupted_run("unfinished", command, 11)


def write_finetuning_run():
    shutil.copy(RELEASED_DIRECTORY / "dataset.yml", ".")
    command = (
        "train --config demo dataset.yml --device cpu --precision fp32 --network.width 2 "
        "--trainer.name finetune --network.checkpoint finished/best.ckpt "
        "--optimizer.num_epochs 3 --output_dir . --exp_name finetuning"
    )
    pins = write_interrupted_run("finetuning", command, 2)
    (RELEASED_DIRECTORY / "finetuning/pins.json").write_text(json.dumps(pins) + "\n")


def write_interrupted_run(name, command, last_epoch):
    train_epoch = Trainer.train_epoch

    def interrupt_last_epoch(trainer, epoch, bar):
        if epoch == last_epoch:
            raise KeyboardInterrupt
        return train_epoch(trainer, epoch, bar)

    with mock.patch.object(Trainer, "train_epoch", interrupt_last_epoch):
        assert main(command.split()) == 130
    shutil.copytree(name, RELEASED_DIRECTORY / name, dirs_exist_ok=True)
    assert not main(command.split())
    last = json.loads(Path(name, "metrics.jsonl").read_text().splitlines()[-1])
    head = load_classifier(f"{name}/last.ckpt").state_dict()["fc.weight"]
    return {"command": command, "loss": last["loss"], "head": head.tolist()}


def compute_logits():
    inputs = toy.create_normalized_inputs()
    return {
        run: load_classifier(RELEASED_DIRECTORY / run / "best.ckpt")(inputs).tolist()
        for run in ("finished", "unfinished")
    }


def compute_scores():
    all_names = [f"replica_{name}" for name in DETECTORS if name != "fusion"]
    some_names = ["replica_ebo", "replica_knn", "replica_cod"]
    cases = {
        "every detector": {"postprocessor": all_names, "replicas": 4},
        "mean": {
            "postprocessor": some_names,
            "replicas": 3,
            "reduce": "mean",
            "sampling": "random",
        },
        "features": {"postprocessor": some_names, "replicas": 3, "reduce": "features", "seed": 5},
        "augmented bank": {"postprocessor": some_names, "replicas": 3, "bank": "augmented"},
    }
    common = toy.get_options(Path("data")) | {"checkpoint": "finished/best.ckpt", "ood": ["tin"]}
    return {
        name: {"options": case, "scores": toy.get_scores_by_name(evaluate(**common | case))}
        for name, case in cases.items()
    }


def write_results():
    command = (
        "eval --checkpoint finished/best.ckpt --postprocessor replica_cod --replicas 2 --ood tin "
        "mnist --device cpu --precision fp32 --json results.json --details --save-csv"
    )
    assert not main(command.split())
    for path in (*Path().glob("results.*"), *Path("finished/ood").iterdir()):
        shutil.copy(path, RELEASED_DIRECTORY)


def write_detectors():
    Image.fromarray(toy.create_queries()["uint16 array"]).save(
        RELEASED_DIRECTORY / "12_bits_in_16.tif"
    )
    drawing = np.zeros((32, 32, 4), np.uint8)
    drawing[6:26, 14:18, 3] = drawing[6:10, 8:24, 3] = 255
    Image.fromarray(drawing).save(RELEASED_DIRECTORY / "black_on_transparent.png")
    cases = {
        "replica_fusion": {"replicas": 4},
        "replica_knn": {"replicas": 8, "early_stop": True, "false_alarm_rate": 0.2},
        "cod": {"checkpoint": RELEASED_DIRECTORY / "unfinished/best.ckpt"},
    }
    common = toy.get_options(Path("data")) | {"checkpoint": "finished/best.ckpt"}
    verdicts, queries = {}, toy.create_queries()
    for name, case in cases.items():
        fit_detector(postprocessor=name, **common | case).save(
            path := RELEASED_DIRECTORY / f"{name}.safetensors"
        )
        results = load_detector(path, "cpu")(list(queries.values()))
        verdicts[name] = dict(zip(queries, map(asdict, results), strict=True))
    return verdicts


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ["OPENOOD_REPLICAS_CACHE"] = str(Path(directory, "cache"))
        toy.write_benchmark(Path("data"))
        pins = {"replicas": write_pixels(), "resumed": write_runs(), "logits": compute_logits()}
        pins |= {"evaluations": compute_scores(), "verdicts": write_detectors()}
        write_results()
        write_finetuning_run()
        (RELEASED_DIRECTORY / "pins.json").write_text(json.dumps(pins, indent=1) + "\n")
