"""Build real models into .cache/models, or into the folder that GRAPHSHARD_MODELS names."""

import argparse

from models import RECIPES, build

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m models", description=__doc__)
    parser.add_argument("names", nargs="+", metavar="NAME", choices=RECIPES, help="%(choices)s")
    for name in parser.parse_args().names:
        print(build(name))
