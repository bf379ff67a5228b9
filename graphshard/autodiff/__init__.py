"""Reverse-mode differentiation of a graph, into standard ONNX ops with dynamic shapes."""

from graphshard.autodiff.backward import forward_of, is_backward
from graphshard.autodiff.walk import Gradients, NoGradient, differentiate

__all__ = ["Gradients", "NoGradient", "differentiate", "forward_of", "is_backward"]
