"""Readers for the kinds of value that a field holds. Each takes the value and the field's name."""

import math
from collections.abc import Callable
from dataclasses import field
from typing import Any

from anf_jax.errors import InputError, require_known
from anf_jax.radii import listed, parse_radius

Reader = Callable[[Any, str], Any]


def option(default: Any, meaning: str, read: Reader | None = None, kind: type | None = None) -> Any:
    """A config field. Its `kind` is `object` where it takes text, a number or a list."""
    about = {"default": default, "meaning": meaning, "read": read, "kind": kind or type(default)}
    return field(metadata=about)


def within(least: float = 0, below: float = math.inf, kind: type = float) -> Reader:
    def read(value: Any, name: str) -> Any:
        try:
            number = kind(str(value))
        except ValueError:
            wanted = "whole numbers" if kind is int else "numbers"
            raise InputError(f"{name} has {value!r}. It takes {wanted}.") from None
        if not least <= number < below:
            low = "above 0" if 0 < least <= 1 else f"{least:g} or more"
            high = f" and below {below:,}" if below < math.inf else ""
            raise InputError(f"{name}={value} is out of range. Make it {low}{high}.")
        return number

    return read


def count(below: float = math.inf) -> Reader:
    return within(1, below, int)


def choice(*names: str) -> Reader:
    def read(value: Any, name: str) -> Any:
        require_known(name, value, names)
        return value

    return read


def several(read: Reader = lambda item, name: str(item)) -> Reader:
    return lambda value, name: tuple(read(item, name) for item in listed(value))


def radius_list(value: Any, name: str) -> tuple[float, ...]:
    return tuple(sorted(set(several(parse_radius)(value, name))))


def any_radius(value: Any, name: str) -> float | None:
    """Of a norm that another field names. Empty text is an automatic value."""
    return None if value == "" else parse_radius(value, name, "l2")
