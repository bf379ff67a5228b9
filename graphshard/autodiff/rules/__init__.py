"""A file for each op family: the gradients of its inputs, given those of its results."""

import pkgutil
from importlib import import_module

# Importing a family registers its rules.
for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
