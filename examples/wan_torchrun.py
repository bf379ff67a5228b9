"""Denoise a video with the Wan transformer, its tokens split over two ranks of torchrun.

    python -m models wan_t2d
    graphshard rewrite .cache/models/wan_t2d/model.onnx wan.onnx --mesh cp=2
    torchrun --nproc-per-node 2 examples/wan_torchrun.py \\
        wan.onnx .cache/models/wan_t2d/inputs.npz latents.npy

That model is a small one with random weights, so its latents make no picture.
"""

import argparse
import os

import numpy as np

import graphshard

parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument("model")
parser.add_argument("inputs")
parser.add_argument("latents")
parser.add_argument("--steps", type=int, default=4)
options = parser.parse_args()

# Every rank runs these same lines, on the same whole inputs.
feed = dict(np.load(options.inputs))
with graphshard.Session(options.model) as session:
    for level in np.linspace(1000, 0, options.steps, endpoint=False):
        feed["timestep"] = np.full_like(feed["timestep"], level)
        (velocity,) = session.run(None, feed)
        feed["hidden_states"] = feed["hidden_states"] - velocity / options.steps

if os.environ.get("RANK", "0") == "0":
    np.save(options.latents, feed["hidden_states"])
    print(f"wrote {options.latents}")
