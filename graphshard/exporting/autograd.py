"""What autograd does beside the forward pass, as ops that a trace keeps.

`no_grad`, `inference_mode` and `.data` become `detach`, and a Function's `backward` is traced.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils import _pytree as pytree
from torch.utils import checkpoint

from graphshard.exporting import spellings
from graphshard.exporting.translations import mark
from graphshard.graph.marks import Role

_TENSOR: Any = Tensor
_GET_DATA, _SET_DATA = _TENSOR.data.__get__, _TENSOR.data.__set__
_DETACHING = {Tensor.detach, torch.detach, _GET_DATA}
_DETACHING_IN_PLACE = {Tensor.detach_, torch.detach_}
_VIEWS = {_TENSOR.T.__get__, _TENSOR.mT.__get__}
_COPYING = {torch.tensor, Tensor.new_tensor}
_HOOKS = {Tensor.register_hook, Tensor.register_post_accumulate_grad_hook}
_SECOND_ORDER = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}


class Untrainable(Exception):
    """Says what a module does in training that no graph can."""


class Respelling(TorchFunctionMode):
    """For the graph that infers. It notes whether that graph's gradients might not be torch's."""

    def __init__(self) -> None:
        super().__init__()
        self.misses_gradients = False
        #: Tensors that no result depends on, and that the graph must keep.
        self.ends: list[Tensor] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        spelling = None if "out" in kwargs else spellings.RESULTS.get(func)
        with self:
            result = spelling(*args, **kwargs) if spelling else None
        return self.call(func, types, tuple(args), kwargs) if result is None else result

    def call(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        special = (_DETACHING, _COPYING, _HOOKS, _SECOND_ORDER, {_SET_DATA, *_DETACHING_IN_PLACE})
        if any(func in group for group in special) or not torch.is_grad_enabled():
            self.misses_gradients |= _reads_learnt(func, args, kwargs)
        elif _has_kinks(func, args, kwargs):
            # No result reads this, so the exporter drops it.
            copies = pytree.tree_map_only(Tensor, Tensor.clone, args)
            self.misses_gradients |= spellings.GRADIENTS[func](*copies, **kwargs) is not None
        if func == _SET_DATA:  # the exporter loses sight of `.data`
            args[0].detach().copy_(args[1].detach())
            return None
        return self.descend(Tensor.detach if func == _GET_DATA else func, types, args, kwargs)

    def descend(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call `func`, and see the calls that it makes if it is one of torch.nn's, in Python."""
        if getattr(func, "__module__", None) != "torch.nn.functional":
            return func(*args, **kwargs)
        with self:
            return redispatch_function(func, types, args, kwargs)


class Tracking(Respelling):
    """For the graph that trains."""

    def __init__(self) -> None:
        super().__init__()
        # By the id of a detached alias: the alias, which keeps the id its own, and its source.
        self._aliases: dict[int, tuple[Tensor, Tensor]] = {}

    def call(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in _HOOKS:
            raise Untrainable("it registers a hook on a gradient: use an autograd.Function")
        if func in _SECOND_ORDER:
            raise Untrainable("its forward pass takes gradients")
        if func in _DETACHING:
            alias = args[0].detach()
            self._aliases[id(alias)] = alias, args[0]
            return alias
        if func == _SET_DATA:
            self._overwrite(args[0], lambda old: old.copy_(args[1].detach()))
            return None
        if func in _DETACHING_IN_PLACE and not args[0].is_leaf:
            return args[0].copy_(args[0].detach().clone())
        if func in _COPYING:
            return func(*_detached(args), **kwargs)
        if _is_in_place(func) and args and isinstance(args[0], Tensor):
            target = self._aliases.get(id(args[0]), (None, args[0]))[1]
            if target is not args[0] or not torch.is_grad_enabled():
                self._overwrite(target, lambda old: func(old, *_detached(args[1:]), **kwargs))
                return args[0]
        elif not torch.is_grad_enabled() and _reads_learnt(func, args, kwargs):
            args, kwargs = _detached((args, kwargs))
        elif _has_kinks(func, args, kwargs):
            result = spellings.GRADIENTS[func](*args, **kwargs)
            if result is not None:
                return result
        return self.descend(func, types, args, kwargs)

    def _overwrite(self, target: Tensor, change: Callable[[Tensor], Any]) -> None:
        """Change a tensor behind autograd's back: its gradient passes as if nothing had."""
        if target.is_leaf:
            with torch.no_grad():
                change(target)
            return
        with torch.enable_grad():
            change(new := target.detach().clone())
            target.copy_(new + (target - target.detach()))

    def apply(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """`function.apply`, with the backward pass traced right after the forward pass."""
        if function is checkpoint.CheckpointFunction:
            return args[0](*args[2:])
        needed = tuple(isinstance(x, Tensor) and x.requires_grad for x in args)
        context = _Context(needs_input_grad=needed, saved_tensors=(), fixed=())
        with torch.no_grad():
            if function.setup_context is torch.autograd.Function.setup_context:
                result = function.forward(context, *args, **kwargs)
            else:
                result = function.forward(*args, **kwargs)
                function.setup_context(context, (*args, *kwargs.values()), result)
        if not (any(needed) and torch.is_grad_enabled()):
            return result
        results = list(result) if isinstance(result, tuple) else [result]
        varying = [at for at, y in enumerate(results) if context.varies(y)]
        name = f"the autograd.Function {function.__name__}"
        if len(varying) != 1 or any(map(_is_learnt, kwargs.values())):
            raise Untrainable(f"{name} must take tensors by position, and have one varying result")
        (at,) = varying
        incoming = [torch.zeros_like(y) if isinstance(y, Tensor) else None for y in results]
        results[at] = mark(results[at].detach(), Role.CUSTOM, args[needed.index(True)])
        incoming[at] = mark(results[at], Role.INCOMING)
        with torch.no_grad():
            try:
                found = function.backward(context, *incoming)
            except Exception as error:
                cause = str(error).strip().split("\n")[0]
                raise Untrainable(f"torch cannot trace the backward of {name}: {cause}") from error
        pairs = zip(found if isinstance(found, tuple) else [found], args, needed, strict=False)
        self.ends += [
            mark(dx, Role.OUTGOING, x) for dx, x, need in pairs if need and dx is not None
        ]
        return tuple(results) if isinstance(result, tuple) else results[0]


class _Context(SimpleNamespace):
    """What a Function's methods call `ctx`."""

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.fixed = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """The one result that varies always has a gradient."""

    def mark_dirty(self, *tensors: Tensor) -> None:
        raise Untrainable("an autograd.Function changes its input in place")

    def varies(self, y: Any) -> bool:
        floating = isinstance(y, Tensor) and y.is_floating_point()
        return floating and not any(y is other for other in self.fixed)


@contextmanager
def watching(training: bool) -> Iterator[Respelling]:
    """Functions, checkpoints and `inference_mode` reach no torch function mode by themselves."""
    mode = Tracking() if training else Respelling()
    # Patching `Function.apply` itself would miss `ste = Ste.apply`. That calls its base's.
    base: Any = torch.autograd.function._SingleLevelFunction

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        if function.__module__ != "torch._library.autograd":  # that of an op, such as `mark`
            if isinstance(mode, Tracking):
                return mode.apply(function, *args, **kwargs)
            mode.misses_gradients = True
        return super(base, function).apply(*args, **kwargs)

    def enter(inference: Any) -> None:
        inference.inner = torch.set_grad_enabled(not inference.mode)

    def leave(inference: Any, *error: Any) -> None:
        inference.inner.__exit__(*error)

    with (
        mock.patch.object(base, "apply", classmethod(apply)),
        mock.patch.multiple(torch.inference_mode, __enter__=enter, __exit__=leave),
        mode,
    ):
        yield mode


def _is_learnt(value: Any) -> bool:
    """A frozen parameter counts, since training may unfreeze it."""
    is_tensor = isinstance(value, Tensor)
    return is_tensor and (value.requires_grad or isinstance(value, torch.nn.Parameter))


def _reads_learnt(func: Any, *arguments: Any) -> bool:
    is_property = getattr(func, "__name__", "") == "__get__"
    if is_property and func not in _VIEWS | _DETACHING:
        return False
    return any(map(_is_learnt, pytree.tree_leaves(arguments)))


def _has_kinks(func: Any, args: Any, kwargs: Mapping[str, Any]) -> bool:
    return func in spellings.GRADIENTS and "out" not in kwargs and _reads_learnt(func, args, kwargs)


def _detached(arguments: Any) -> Any:
    return pytree.tree_map(lambda x: x.detach() if _is_learnt(x) else x, arguments)


def _is_in_place(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    if name.startswith("__"):
        return name in ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
    return name.endswith("_") and name not in ("requires_grad_", "detach_")
