"""A model's layers repeat, and so do its sizes and specs. Each is made and worked on once."""

import threading
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, Generic, TypeVar, cast
from weakref import WeakValueDictionary

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Object = TypeVar("_Object")


def memoized(function: _Function) -> _Function:
    """Keep recent answers. The function must read nothing but its arguments, which never change."""
    return cast(_Function, lru_cache(maxsize=1 << 14)(function))


class Pool(Generic[_Object]):
    """One live object for each key, so that a class can compare and hash by identity."""

    def __init__(self) -> None:
        self._live: WeakValueDictionary[Hashable, _Object] = WeakValueDictionary()
        self._lock = threading.Lock()
        self.find = self._live.get

    def add(self, key: Hashable, made: _Object) -> _Object:
        """`made`, unless an object with that key came first."""
        with self._lock:
            return self._live.setdefault(key, made)
