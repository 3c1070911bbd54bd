"""Try every postprocessor in OpenOOD's Evaluator, plain and with replicas, and print a table.

The network is a narrow ResNet-18 and the data a toy CIFAR-10, so the table shows compatibility and
score parity, not detection quality. It needs OPENOOD_ROOT and tests/, and downloads nothing.
"""

import runpy
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

TEST_DIRECTORY = Path(__file__).parents[1] / "tests"
runpy.run_path(str(TEST_DIRECTORY / "offline/sitecustomize.py"))
sys.path.insert(0, str(TEST_DIRECTORY))

if __name__ == "__main__":
    from support import train_toy_network, write_toy_cifar
    from survey import compare_front_ends

    from openood_replicas import register
    from openood_replicas.plugin.factory import builtin

    register()
    with tempfile.TemporaryDirectory() as directory:
        write_toy_cifar(Path(directory))
        checkpoint = train_toy_network(Path(directory), Path(directory))
        rows = [
            {"Name": name} | compare_front_ends(name, checkpoint, Path(directory))
            for name in sorted(builtin)
        ]
    print(tabulate(rows, "keys", "github"))
