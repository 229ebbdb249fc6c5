"""The ConfigDict that users edit, and the Python files that return one."""

import os
import runpy
import sys
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict, FieldReference

from anf_jax.config.parsing import OPTIONS, Fields, flatten, nested, parse
from anf_jax.config.settings import Settings
from anf_jax.errors import InputError, cause_of, require_known

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the configs inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
type Config = ConfigDict | Settings


def default_config() -> ConfigDict:
    """The ANF paper's ResNet-20 on CIFAR-10, as a config to edit. A mistyped field is an error.

    Example:
      config = anf_jax.default_config()
      config.eval.eps = [1 / 255, 2 / 255]
    """
    references = {name: FieldReference(o["default"], o["kind"]) for name, o in OPTIONS.items()}
    return ConfigDict(nested(references)).lock()


def load_config(name: str | os.PathLike[str]) -> ConfigDict:
    """Run a config file, and return the config that its `get_config()` makes.

    Args:
      name: A path, or the name of a shipped config. `name:variant` picks a variant.

    Example:
      config = anf_jax.load_config("resnet18_sat:cifar100")
    """
    location, _, variant = str(name).partition(":")
    path = Path(location)
    if not path.is_file():
        if path.name != location:
            raise InputError(
                f"There is no config file {location}. Check the path, or name a shipped config: "
                f"{', '.join(shipped_configs())}."
            )
        require_known("config", path.stem, shipped_configs())
        path = SHIPPED / f"{path.stem}.py"
    edited = call_in_file(path, "get_config", *filter(None, [variant]))
    if not isinstance(edited, ConfigDict):
        raise InputError(f"get_config() in {path} must return the config that it edits.")
    config = default_config()
    for field, value in flatten(edited.to_dict()).items():
        require_known("config field", field, OPTIONS)
        try:
            config.update(nested({field: value}))
        except TypeError:
            kind = OPTIONS[field]["kind"].__name__
            raise InputError(f"{field}={value!r} has the wrong type: it must be {kind}.") from None
    return config


def call_in_file(path: Path, function: str, *arguments: str) -> Any:
    """Run a user's Python file, and call one of its functions."""
    sys.path.insert(0, str(path.parent))  # It may import the files beside it.
    try:
        names = runpy.run_path(str(path))
        require_known(f"function in {path}:", function, (n for n in names if callable(names[n])))
        return names[function](*arguments)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Calling {function}() in {path} failed ({cause_of(error)}).") from error
    finally:
        sys.path.remove(str(path.parent))


def fields_in(name: str) -> Fields:
    """Those of a config file."""
    return flatten(load_config(name).to_dict())


def settings_of(config: Config) -> Settings:
    if not isinstance(config, ConfigDict | Settings):
        raise InputError("config is not a ConfigDict. Start from anf_jax.load_config(name).")
    return config if isinstance(config, Settings) else parse(flatten(config.to_dict()))


def shipped_configs() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.py"))


def run_name(name: str) -> str:
    """A config's or model's default workdir: `configs/a.py:b` gives `a_b`, and `hf://o/m` `o_m`."""
    if name.startswith(("hf://", "pretrained:")):
        return name.partition(":")[2].strip("/").replace("/", "_")
    location, _, variant = name.removesuffix(":make_model").partition(":")
    return "_".join(filter(None, (Path(location).stem, variant)))
