"""Jobs under torchrun."""

import json
import socket

import pytest
from support import TWO_PROCESSES, concatenate_scores, run_python

JOB = {"postprocessor": ["replica_knn", "mds"], "replicas": 2, "ood": ["tin"], "sweep": False}
JOB |= {"precision": "fp32", "device": "cpu", "cache": False}
SCRIPT = """
import json, os, sys
from pathlib import Path
import torch
from openood_replicas import UserError, evaluate
from openood_replicas.engine import distributed

def process_shard(items):
    if 1 in items:
        raise UserError("rank 1 failed")
    return [[torch.zeros(1)]]

directory, job = Path(sys.argv[1]), json.loads(sys.argv[2])
records = []
for _ in range(2):
    results = evaluate(**job).runs[0]
    records.append([[x for s in r.sets.values() for x in s.conf.tolist()] for r in results])
records.append(distributed.get_rank_and_world_size()[1])
with distributed.join_process_group():
    try:
        list(distributed.map_distributed(process_shard, [0, 1], 1, torch.device("cpu")))
    except UserError as error:
        records.append(str(error))
(directory / f"{os.environ['RANK']}.json").write_text(json.dumps(records))
"""


@pytest.mark.slow
def test_consecutive_jobs_match_one_process_and_share_errors(run, checkpoint, data_root, tmp_path):
    """The 240 training images are sharded. One rank has no batch of each test set."""
    expected = [pytest.approx(concatenate_scores(r), rel=1e-3) for r in run(**JOB).runs[0]]
    (tmp_path / "job.py").write_text(SCRIPT)
    job = JOB | {"checkpoint": str(checkpoint), "data_root": str(data_root)}
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = f"--master-port={server.getsockname()[1]}"
    run_python(*TWO_PROCESSES, port, tmp_path / "job.py", tmp_path, json.dumps(job), timeout=240)
    for rank in (0, 1):
        actual = json.loads((tmp_path / f"{rank}.json").read_text())
        assert actual == [expected, expected, 1, "rank 1 failed"]
