"""Reverse-mode differentiation of a graph, into standard ONNX ops with dynamic shapes."""

from graphshard.autodiff.backward import is_backward
from graphshard.autodiff.walk import Gradients, differentiate

__all__ = ["Gradients", "differentiate", "is_backward"]
