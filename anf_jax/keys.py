"""The one rule for reuse: stored work is filed under a digest of the content that decides it."""

import hashlib
import inspect
import json
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import numpy as np

LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def content_key(*conditions: Any) -> str:
    """Equal for equal content, in any process and at any path."""
    text = json.dumps(_content(conditions, set()), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _content(value: Any, visited: set[int]) -> Any:
    """A user's functions and classes count by their code, and ours by their names."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(name): _content(item, visited) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return [_content(item, visited) for item in value]
    if isinstance(value, CodeType):
        return _content([value.co_code.hex(), value.co_consts, value.co_names], visited)
    if isinstance(value, type | FunctionType):
        return [value.__qualname__, _content(_code(value, visited), visited)]
    if isinstance(value, partial):
        return _content([value.func, value.args, value.keywords], visited)
    if is_dataclass(value):
        own = (field.name for field in fields(value) if field.name != "parent")  # Linen's scope.
        return _content([type(value), {name: getattr(value, name) for name in own}], visited)
    if hasattr(value, "__array__"):
        array = np.ascontiguousarray(value)
        return [array.shape, str(array.dtype), hashlib.sha256(array.tobytes()).hexdigest()]
    return sorted(map(repr, value)) if isinstance(value, set | frozenset) else type(value).__name__


def _code(part: Any, visited: set[int]) -> Any:
    """With the constants and helpers that it reads, short of installed libraries."""
    part = inspect.unwrap(part)
    file = getattr(sys.modules.get(part.__module__), "__file__", None) or ""
    installed = file.startswith(LIBRARIES)
    if (
        installed
        or str(part.__module__).startswith(("anf_jax.", "builtins"))
        or id(part) in visited
    ):
        return None
    visited.add(id(part))
    if isinstance(part, type):
        return {name: item for name, item in vars(part).items() if isinstance(item, FunctionType)}
    read = [part.__globals__.get(name) for name in _names_in(part.__code__)]
    return [part.__code__, part.__defaults__, read, inspect.getclosurevars(part).nonlocals]


def _names_in(code: CodeType) -> list[str]:
    inner = (item for item in code.co_consts if isinstance(item, CodeType))
    return [*code.co_names, *(name for item in inner for name in _names_in(item))]
