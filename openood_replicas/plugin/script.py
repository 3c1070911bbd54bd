"""Runs as `__main__`: calls `register()`, then executes one of OpenOOD's scripts.

A process that the script spawns imports this module again, so it is registered too.
"""

import os
import sys
from pathlib import Path

from openood_replicas.plugin.registration import register

if __name__ in ("__main__", "__mp_main__"):
    register()
    __file__ = sys.argv[0] = os.environ["OPENOOD_REPLICAS_SCRIPT"]
    exec(compile(Path(__file__).read_bytes(), __file__, "exec"), globals())
