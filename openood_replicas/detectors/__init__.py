"""OOD detectors, which fit and score on tensors. A higher score means in-distribution."""

import pkgutil
from importlib import import_module

# Importing a module of this package registers its detectors.
for _module in pkgutil.iter_modules(__path__):
    import_module(f".{_module.name}", __name__)
