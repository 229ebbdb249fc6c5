"""The command line's flags."""

import argparse
from collections.abc import Sequence
from difflib import get_close_matches
from typing import NoReturn

import anf_jax
from anf_jax.config.files import shipped_configs
from anf_jax.config.parsing import OPTIONS, Fields, from_text
from anf_jax.errors import InputError, require_known

MODES = ("train", "eval", "analyze", "predict", "report", "export", "transfer", "table", "sweep")
ONLY_IN = {
    "output": ("predict", "export", "report", "transfer"),
    "input": ("predict",),
    "model": ("eval", "analyze", "predict"),
    "table": ("table",),
    "vary": ("sweep",),
    **dict.fromkeys(("seeds", "rows", "data", "fast", "plan", "job"), ("table", "sweep")),
    **dict.fromkeys(("coordinator", "processes", "process"), ("train", "eval")),
}
INSTEAD = {"seeds": "seed=0", "data": "data.source=PATH", "fast": "eval.attacks=fast"}
HELP = """\
Train a defence against adversarial images, attack a model, and report the result.
Running the same command again resumes it.

examples:
  anf-jax --config=quickstart
  anf-jax --config=resnet20_anf --workdir=runs/a --config.train.epochs=12
  anf-jax --mode=eval --workdir=runs/a --config.eval.attacks=fast --config.eval.eps=2/255
  anf-jax --mode=eval --model=mine.py:make_model --config.data.source=photos
  anf-jax --mode=eval --model=pretrained:resnet20_anf_best --config.eval.attacks=fast
  anf-jax --mode=predict --workdir=runs/a --input=new_photos --output=predictions.csv
  anf-jax --mode=report --workdir=runs
  anf-jax --mode=table --table=anf3 --plan

flags:
  --mode=MODE            train (the default), eval, analyze, predict, report, export,
                         transfer, table or sweep
  --config=NAME          a config file, or the name of a shipped config
  --config.FIELD=VALUE   change one field of the config
  --workdir=DIR          the run's folder; by default runs/NAME
  --model=NAME           FILE.py:FUNCTION, hf://OWNER/MODEL or pretrained:NAME
  --input=PATH           the images for predict
  --output=PATH          where predict, export and report write
  --fields               list the shipped configs, and every field with its meaning
  --version

for tables and sweeps (docs/tables.md):
  --table=NAME  --rows=A,B  --vary=FIELD=A,B  --seeds=0,1,2  --data=NAME=PATH
  --fast  --plan  --job=N

for several processes (docs/scaling.md):
  --coordinator=HOST:PORT  --processes=N  --process=I
"""


class _Parser(argparse.ArgumentParser):
    def format_help(self) -> str:
        return HELP

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. --help has examples.")


def parse_flags(argv: Sequence[str] | None) -> tuple[argparse.Namespace, Fields]:
    """The command's own flags, and the values of the `--config.FIELD=VALUE` ones."""
    parser = _Parser(allow_abbrev=False, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mode", default="train")
    for name in (
        "config",
        "workdir",
        "model",
        "input",
        "output",
        "table",
        "rows",
        "seeds",
        "coordinator",
    ):
        parser.add_argument(f"--{name}", default="")
    for name in ("vary", "data"):
        parser.add_argument(f"--{name}", action="append", default=[])
    for name in ("fast", "plan"):
        parser.add_argument(f"--{name}", action="store_true")
    for name in ("job", "processes", "process"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--version", action="version", version=anf_jax.__version__)
    parser.add_argument("--fields", action="version", version=_field_list())

    flags, others = parser.parse_known_args(argv)
    require_known("mode", flags.mode, MODES)
    changes = _changes(others, list(vars(flags)))
    for name, modes in ONLY_IN.items():
        if flags.mode not in modes and getattr(flags, name) != parser.get_default(name):
            cure = f"write --config.{INSTEAD[name]}" if name in INSTEAD else "leave it out"
            raise InputError(f"--{name} is for --mode={' or '.join(modes)}. Give that, or {cure}.")
    if not flags.coordinator and (flags.processes, flags.process) != (None, None):
        raise InputError("--processes and --process need a --coordinator=HOST:PORT.")
    return flags, changes


def _field_list() -> str:
    lines = [f"--config.{name}={o['default']}\n    {o['meaning']}" for name, o in OPTIONS.items()]
    return "\n".join([*(f"--config={name}" for name in shipped_configs()), "", *lines])


def _changes(words: list[str], own: list[str]) -> Fields:
    changes = {}
    while words:
        flag, equals, value = words.pop(0).partition("=")
        if not flag.startswith("--config."):
            _refuse(flag, own)
        if not equals and words and not words[0].startswith("--"):
            equals, value = "=", words.pop(0)
        name = flag.removeprefix("--config.")
        changes[name] = from_text(name, value if equals else None)
    return changes


def _refuse(flag: str, own: list[str]) -> NoReturn:
    name = flag.lstrip("-").replace("-", "_")
    meant = [f"config.{field}" for field in OPTIONS if f".{field}".endswith(f".{name}")]
    meant = meant or get_close_matches(name, [*own, *(f"config.{f}" for f in OPTIONS)], n=1)
    cure = f"Did you mean --{' or --'.join(meant)}?" if meant else "--help lists them all."
    raise InputError(f"Unknown flag {flag!r}. {cure}")
