"""Python subprocesses as timed workloads."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SPEED_DIRECTORY = Path(__file__).parent
_REPOSITORY_ROOT = SPEED_DIRECTORY.parents[1]
# tests/offline blocks OpenOOD's downloads.
_PYTHON_PATHS = _REPOSITORY_ROOT, SPEED_DIRECTORY, _REPOSITORY_ROOT / "tests/offline"
# A child's peak RSS includes its parent's at the fork, so a small intermediate process starts it.
_PEAK_MEMORY_SCRIPT = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


class Process:
    """A Python process. Each call starts with an empty cache and no `output_directory`."""

    def __init__(self, *arguments, cwd=None, output_directory=None):
        self.command = [sys.executable, *map(str, arguments)]
        self.cwd, self.output_directory = cwd, output_directory
        self.label_suffix = ""

    def __call__(self):
        """Run the process, and return its stdout."""
        if self.output_directory:
            shutil.rmtree(self.output_directory, ignore_errors=True)
        with tempfile.TemporaryDirectory() as cache_directory:
            environment = os.environ | {
                "OPENOOD_REPLICAS_CACHE": cache_directory,
                "PYTHONPATH": os.pathsep.join(map(str, _PYTHON_PATHS)),
                "HF_HUB_OFFLINE": "1",
            }
            environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has bytecode
            result = subprocess.run(
                self.command, capture_output=True, text=True, cwd=self.cwd, env=environment
            )
        if result.returncode:
            raise RuntimeError(
                f"{self.command} exited with status {result.returncode}:\n{result.stderr[-3000:]}"
            )
        for line, precision in re.findall(r"(Falling back to (\w+).*)", result.stderr):
            print(line)
            self.label_suffix = f" (fell back to {precision})"
        return result.stdout


class SelfTimedProcess(Process):
    """A process that prints its own duration in seconds, which excludes its startup."""

    def __call__(self):
        self.seconds = float(super().__call__())


class PeakMemoryProcess(Process):
    """Runs `process`, and records the peak RSS of the last call in `peak_gb`. Linux only."""

    def __init__(self, process):
        super().__init__("-c", _PEAK_MEMORY_SCRIPT, *process.command)

    def __call__(self):
        self.peak_gb = int(super().__call__().split()[-1]) * 1024 / 1e9


def create_command(*arguments, **options):
    """Return the process `openood-replicas *arguments`. `options` are those of `Process`."""
    return Process("-m", "openood_replicas", *arguments, **options)
