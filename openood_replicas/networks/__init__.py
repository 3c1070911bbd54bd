"""Architectures, the cosine head and checkpoint loading."""

import pkgutil
from importlib import import_module

# Importing a module of this package registers its architectures.
for _module in pkgutil.iter_modules(__path__):
    import_module(f".{_module.name}", __name__)
