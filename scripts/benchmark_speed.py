"""Time the package against OpenOOD and other libraries, with cold caches. Use an idle machine.

Rows that involve OpenOOD need OPENOOD_ROOT, and most need CIFAR-10 under --data-root.
"""

import argparse
import inspect
import statistics
import tempfile
import time
from pathlib import Path

import torch
from experiments.tables import load_table, save_table
from speed import command_rows, component_rows, evaluation_rows
from speed.workspace import DEVICE, Workspace
from tabulate import tabulate

from openood_replicas.device import get_fastest_precision

# Each function returns {label: workload}, where a workload is a callable without arguments. The
# first workload is the reference for the others.
ROWS = evaluation_rows.ROWS | command_rows.ROWS | component_rows.ROWS
MACHINE = (
    torch.cuda.get_device_name(DEVICE)
    if DEVICE.type == "cuda"
    else torch.backends.cpu.get_cpu_capability()
)


def measure_seconds(workload):
    """Run `workload`, and return the duration that it reports, or else the wall time."""
    start_time = time.perf_counter()
    workload()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return getattr(workload, "seconds", time.perf_counter() - start_time)


def measure_row(name, workspace, options):
    """Yield a record of docs/results/speed.csv for each workload of the row `name`."""
    _, *parameters = inspect.signature(ROWS[name]).parameters.values()
    arguments = {p.name: getattr(options, p.name) or p.default for p in parameters}
    workloads = {
        label: workload
        for label, workload in ROWS[name](workspace, **arguments).items()
        if not any(text in label for text in options.skip)
    }
    durations: dict[str, list[float]] = {label: [] for label in workloads}
    for _ in range(options.repeats):  # interleaved, so that background load affects all equally
        for label, workload in workloads.items():
            if sum(durations[label]) < options.seconds:
                durations[label].append(measure_seconds(workload))
                print(f"{label}: {durations[label][-1]:.3g} s", flush=True)
    reference_seconds = statistics.median(next(iter(durations.values())))
    for label, seconds in durations.items():
        yield {
            "machine": MACHINE,
            "row": name,
            "share": arguments.get("fraction", ""),
            "who": label + getattr(workloads[label], "label_suffix", ""),
            "runs": len(seconds),
            "median": statistics.median(seconds),
            "least": min(seconds),
            "most": max(seconds),
            "times_ours": statistics.median(seconds) / reference_seconds,
            "peak_gb": getattr(workloads[label], "peak_gb", ""),
        }


def save_row(name, records):
    """Replace this machine's records of the row `name` in docs/results/speed.csv."""
    keys = ["machine", "row"]
    if name in command_rows.ROWS:  # these are published at a small and a large fraction
        keys.append("share")
    other_records = [
        record
        for record in load_table("speed")
        if any(record[key] != str(records[0][key]) for key in keys)
    ]
    save_table("speed", [*other_records, *records])


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows", nargs="*", choices=ROWS, metavar="ROW", help="%(choices)s (default: all)"
    )
    parser.add_argument("--data-root", type=Path, default=Path("data"))
    parser.add_argument(
        "--checkpoints", nargs="+", default=[], help="other architectures get random weights"
    )
    parser.add_argument(
        "--share",
        dest="fraction",
        type=float,
        help="the fraction of each image list (default: set by the row)",
    )
    parser.add_argument(
        "--detectors", nargs="+", help="the detectors of the `table` row (default: the paper's)"
    )
    parser.add_argument(
        "--skip", nargs="+", default=[], metavar="TEXT", help="skip labels that contain TEXT"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--seconds", type=float, default=600, help="stop repeating a workload after this total"
    )
    parser.add_argument("--save", action="store_true", help="update docs/results/speed.csv")
    return parser.parse_args()


def main():
    options = parse_options()
    print(f"{MACHINE}, {get_fastest_precision(DEVICE)}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as directory:
        workspace = Workspace(options.data_root.resolve(), Path(directory), options.checkpoints)
        for name in options.rows or ROWS:
            records = list(measure_row(name, workspace, options))
            print(tabulate(records, "keys", "github", ".3g"), end="\n\n", flush=True)
            if options.save:
                save_row(name, records)


if __name__ == "__main__":
    main()
