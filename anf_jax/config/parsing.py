"""Between typed settings and flat fields, such as `{"train.epochs": 3}`, in both directions."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import reduce
from typing import Any

from anf_jax.config.settings import Settings
from anf_jax.config.values import any_radius, radius_list
from anf_jax.errors import InputError, require_known
from anf_jax.radii import Threat, format_radius, parse_radius, parse_threats

Fields = dict[str, Any]
SWITCH = {"true": True, "1": True, "false": False, "0": False}


def _options(section: Any, prefix: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    for field in fields(section):
        if is_dataclass(field.type):
            yield from _options(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field.metadata


OPTIONS = dict(_options(Settings))
DEFAULTS: Fields = {name: about["default"] for name, about in OPTIONS.items()}


def parse(given: Mapping[str, Any]) -> Settings:
    """Fields that are left out get their defaults, so that older configs gain newer fields."""
    values = DEFAULTS | dict(given)
    for name, value in values.items():
        require_known("config field", name, OPTIONS)
        if OPTIONS[name]["read"] and value is not None:
            values[name] = OPTIONS[name]["read"](value, name)
    values["eval.eps"] = parse_threats(values["eval.eps"], values["eval.norm"], "eval.eps")
    values["train.eps"], *more = parse_threats(
        values["train.eps"], values["train.norm"], "train.eps"
    )
    if more or values["analysis.surface_points"] % 2 == 0:
        raise InputError("train.eps must be one radius, and analysis.surface_points must be odd.")
    values["eval.checkpoint"] = values["eval.checkpoint"] or ("best",)
    values["eval.defense"] = values["eval.defense"] or ("none",)
    return _section(Settings, values)


def _section(section: Any, values: Fields, prefix: str = "") -> Any:
    def value(name: str, kind: Any) -> Any:
        return _section(kind, values, f"{name}.") if is_dataclass(kind) else values[name]

    return section(**{f.name: value(prefix + f.name, f.type) for f in fields(section)})


def fields_of(settings: Settings) -> Fields:
    """The values as a user would type them. Equal settings give equal fields."""

    def typed(value: Any, read: Any) -> Any:
        if isinstance(value, Threat):
            return str(value)
        if isinstance(value, tuple):
            return ",".join(str(typed(item, read)) for item in value)
        if read in (parse_radius, any_radius, radius_list):
            return "" if value is None else format_radius(value)
        return value

    return {
        name: typed(reduce(getattr, name.split("."), settings), about["read"])
        for name, about in OPTIONS.items()
    }


def changed(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    return parse(fields_of(settings) | dict(changes))


def from_text(name: str, text: str | None) -> Any:
    """A field's value as typed on the command line. A switch needs none."""
    require_known("config field", name, OPTIONS)
    kind = OPTIONS[name]["kind"]
    if text is None:
        if kind is bool:
            return True
        raise InputError(f"--config.{name} needs a value: write --config.{name}=VALUE.")
    try:
        if DEFAULTS[name] is None and text.lower() == "none":
            return None
        return SWITCH[text.lower()] if kind is bool else text if kind is object else kind(text)
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise InputError(f"--config.{name}={text} is not valid: give {wanted}.") from None


def whole_name(short: str) -> str:
    """A field may be named by its last parts, if no other ends so."""
    matches = [name for name in OPTIONS if f".{name}".endswith(f".{short}")]
    if len(matches) != 1:
        require_known("config field", short, matches or OPTIONS)
    return matches[0]


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Fields:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`."""
    flat: Fields = {}
    for key, value in nested.items():
        inner = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if inner else {prefix + key: value}
    return flat


def nested(flat: Mapping[str, Any]) -> Fields:
    tree: Fields = {}
    for name, value in flat.items():
        *sections, leaf = name.split(".")
        reduce(lambda section, part: section.setdefault(part, {}), sections, tree)[leaf] = value
    return tree
