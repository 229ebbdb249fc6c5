"""Write api.md from the docstrings: python docs/make_api.py. A test checks that it is current."""

import inspect
import re
import textwrap
from pathlib import Path

import anf_jax

HEAD = """# Python API

Everything here is imported from `anf_jax`. `docs/make_api.py` makes this page from the docstrings.
"""


def entry(name: str) -> str:
    item = getattr(anf_jax, name)
    text, _, example = (inspect.getdoc(item) or "").partition("\n\nExample:\n")
    text, _, arguments = text.partition("\n\nArgs:\n")
    parts = [f"## {name}"]
    if example:
        parts.append(f"```text\n{textwrap.fill(_call(name), 100, subsequent_indent='    ')}\n```")
    parts.append(text)
    if arguments:
        lines = re.sub(r"\n {4}", " ", arguments).splitlines()
        parts.append("\n".join("- `{}`: {}".format(*x.strip().split(": ", 1)) for x in lines))
    if example:
        parts.append(f"```py\n{textwrap.dedent(example)}\n```")
    return "\n\n".join(parts)


def _call(name: str) -> str:
    parameters = inspect.signature(getattr(anf_jax, name)).parameters.values()
    shown = (p for p in parameters if not (name[0].isupper() and p.name in LINEN))
    return name + str(inspect.Signature([p.replace(annotation=p.empty) for p in shown]))


LINEN = ("parent", "name", "kernel_init")


def page() -> str:
    return "\n".join([HEAD, "\n\n".join(map(entry, anf_jax.__all__))]) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page())
