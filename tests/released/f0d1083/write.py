"""Wrote the files in this directory, with commit f0d1083 (version 0.2.0) first on PYTHONPATH.

They represent files that users have stored, so never regenerate them with a later version. The
imports are those of that commit, and `tests/released` must be on PYTHONPATH for `toy`.
"""

import json
import os
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import toy

from openood_replicas import evaluate, fit_detector, load_classifier, load_detector
from openood_replicas.cli import main
from openood_replicas.training.trainer import Trainer

OUTPUT_DIRECTORY = Path(__file__).resolve().parent
TRAIN_COMMAND = (
    "train --config demo --device cpu --precision fp32 --dataset.name cifar10 --network.width 2 "
    "--preprocessor.name crop_flip --optimizer.schedule cosine --optimizer.num_epochs 3 "
    "--output_dir ."
)
COMMON_FLAGS = "--checkpoint finished/best.ckpt --device cpu --precision fp32 --replicas 2"


def write_interrupted_run(name, flags):
    command = f"{TRAIN_COMMAND} {flags} --exp_name {name}"
    train_epoch = Trainer.train_epoch

    def interrupt_last_epoch(trainer, epoch, progress_bar):
        if epoch == 2:
            raise KeyboardInterrupt
        return train_epoch(trainer, epoch, progress_bar)

    with mock.patch.object(Trainer, "train_epoch", interrupt_last_epoch):
        assert main(command.split()) == 130
    shutil.copytree(name, OUTPUT_DIRECTORY / name, dirs_exist_ok=True)
    inputs = toy.create_normalized_inputs()
    logits = load_classifier(f"{name}/best.ckpt")(inputs).tolist()
    assert not main(command.split())
    last_epoch = json.loads(Path(name, "metrics.jsonl").read_text().splitlines()[-1])
    head = load_classifier(f"{name}/last.ckpt").state_dict()["fc.weight"].tolist()
    return {"command": command, "loss": last_epoch["loss"], "head": head, "logits": logits}


def write_detectors():
    toy.write_benchmark(Path("tiny"), toy.SIZES | {"train_cifar10": 50})  # few thumbnails
    cases = {
        "replica_fusion": {"postprocessor": "replica_fusion", "replicas": 4, "pictures": False},
        "probe": {"postprocessor": "replica_knn", "head": "probe", "data_root": "tiny"},
    }
    options = toy.get_options(Path("data")) | {"checkpoint": "finished/best.ckpt"}
    verdicts, queries = {}, toy.create_queries()
    del queries["uint16 array"], queries["12_bits_in_16.tif"]  # they need a pixel_range
    for name, case in cases.items():
        path = OUTPUT_DIRECTORY / f"{name}.safetensors"
        fit_detector(**options | case).save(path)
        results = load_detector(path, "cpu")(list(queries.values()))
        verdicts[name] = dict(zip(queries, map(asdict, results), strict=True))
    return verdicts


def write_results():
    command = f"eval {COMMON_FLAGS} --postprocessor replica_mds --ood tin mnist"
    assert not main(f"{command} --json results.json --details --save-csv".split())
    for path in (*Path().glob("results.*"), *Path("finished/ood").iterdir()):
        shutil.copy(path, OUTPUT_DIRECTORY)
    assert not main(["report", "results.json", "--output", "report"])
    (OUTPUT_DIRECTORY / "report").mkdir(exist_ok=True)
    for path in (Path("report/.report.manifest"), *Path("report").glob("table.*")):
        shutil.copy(path, OUTPUT_DIRECTORY / "report")


def write_features():
    toy.write_benchmark(Path("small"), toy.SIZES | {"train_cifar10": 200, "val_cifar10": 30})
    command = f"extract {COMMON_FLAGS} --data-root small --ood tin --augment crop_flip"
    assert not main(f"{command} --output features".split())
    # One archive, since the directory has about 60 files.
    shutil.make_archive(str(OUTPUT_DIRECTORY / "features"), "zip", "features")
    names = ["replica_ebo", "replica_knn", "replica_mds", "replica_cod", "replica_fusion"]
    options = {"postprocessor": names, "set": {"knn.K": 5}, "sweep": False, "bank": "clean"}
    report = evaluate(features="features", device="cpu", **options)
    return {"options": options, "scores": toy.get_scores_by_name(report)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ["OPENOOD_REPLICAS_CACHE"] = str(Path(directory, "cache"))
        toy.write_benchmark(Path("data"))
        shutil.copytree(toy.RELEASED_DIRECTORY / "finished", "finished")
        finetune_flags = "--trainer.name finetune --network.checkpoint finished/best.ckpt"
        runs = {
            "unfinished": write_interrupted_run("unfinished", ""),
            "finetuning": write_interrupted_run("finetuning", finetune_flags),
        }
        pins = {"runs": runs, "verdicts": write_detectors(), "features": write_features()}
        write_results()
        (OUTPUT_DIRECTORY / "pins.json").write_text(json.dumps(pins) + "\n")
