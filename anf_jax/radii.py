"""Radii in pixel units, as users type and read them."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from anf_jax.errors import InputError, require_known

NORMS = ("linf", "l2", "l1")
NORM_NAMES = {"linf": "L-inf", "l2": "L2", "l1": "L1"}


class Threat(NamedTuple):
    """The ball that an attacker may use."""

    norm: str
    eps: float

    def __str__(self) -> str:
        return f"{self.norm}:{format_radius(self.eps)}"


UNCONFINED = Threat("linf", 1.0)  # The whole pixel range.


def listed(value: Any) -> list[Any]:
    """The items of comma-separated text or of a list. Anything else is a single item."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return list(value) if isinstance(value, Iterable) else [value]


def parse_norm(norm: str) -> str:
    """AutoAttack's spellings, such as `Linf`, are accepted too."""
    require_known("norm", str(norm).lower(), NORMS)
    return norm.lower()


def parse_radius(value: Any, name: str = "eps", norm: str = "linf") -> float:
    """Read `8/255` or `0.03`, and refuse a radius that was surely meant in grey levels."""
    try:
        numerator, slash, denominator = str(value).partition("/")
        radius = float(numerator) / float(denominator) if slash else float(value)
    except (TypeError, ValueError, ZeroDivisionError):
        raise InputError(f"{name}={value} is not a number. Write it like 8/255 or 0.03.") from None
    if not math.isfinite(radius) or radius < 0:
        raise InputError(f"{name}={value} must be zero or more. Write it like 8/255 or 0.03.")
    if norm == "linf" and radius >= 1:
        raise InputError(
            f"{name}={value} covers the whole pixel range [0, 1]. Did you mean {radius:g}/255?"
        )
    return radius


def parse_threats(radii: Any, norm: str, name: str = "eps") -> tuple[Threat, ...]:
    """Ascending within each norm. A radius is in `norm` unless it names its own, as `l2:0.5`."""
    threats, norm = set(), parse_norm(norm)
    for item in listed(radii):
        named, _, radius = item.rpartition(":") if isinstance(item, str) else ("", "", item)
        own = parse_norm(named or norm)
        threats.add(Threat(own, parse_radius(radius, name, own)))
    if not threats or (norm != "linf" and norm not in dict(threats)):
        raise InputError(f"{name} has no {NORM_NAMES[norm]} radius. Give one, as in {name}=0.5.")
    return tuple(sorted(threats, key=lambda threat: (NORMS.index(threat.norm), threat.eps)))


def format_radius(radius: float) -> str:
    """Text that reads back as exactly this radius."""
    levels = round(radius * 255 * 4) / 4
    if round(radius, 3) != radius and levels / 255 == radius:
        return f"{levels:g}/255"
    return repr(float(radius)).removesuffix(".0")
