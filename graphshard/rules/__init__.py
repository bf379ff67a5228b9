"""How each op's dimensions correspond, and what a rank runs in its place."""

import pkgutil
from importlib import import_module

# Importing a family registers its rules.
for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    import_module(_module.name)
