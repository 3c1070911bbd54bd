"""`python -m openood_replicas`."""

from .cli import main

if __name__ == "__main__":
    raise SystemExit(main())
