"""A file for each op family: how its dimensions correspond, and its local form."""

import pkgutil
from importlib import import_module

# Importing a family registers its rules.
for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
