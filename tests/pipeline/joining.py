"""A user's script under a launcher: each rank saves what a pipeline returns to it."""

import os
import sys
from pathlib import Path

import numpy as np

import graphshard

folder = Path(sys.argv[1])
with graphshard.Session(folder / "out.onnx", threads=1, timeout=60) as session:
    (y,) = session.run(None, dict(np.load(folder / "in.npz")))
np.save(folder / f"rank-{os.environ['RANK']}.npy", y)
