"""Reverse-mode differentiation of a graph, into standard ONNX ops with dynamic shapes."""

from graphshard.autodiff.backward import forward_of, is_backward
from graphshard.autodiff.walk import Gradients, differentiate

__all__ = ["Gradients", "differentiate", "forward_of", "is_backward"]
