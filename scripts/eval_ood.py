"""The same as `openood-replicas eval`."""

import sys

from openood_replicas.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
