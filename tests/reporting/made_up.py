"""Runs with made-up results, for tests that need no network."""

import numpy as np

from anf_jax.config.parsing import DEFAULTS
from anf_jax.evaluation.records import Attacked, Clean, Defense, as_text, worst_cases
from anf_jax.reporting.answer import answer
from anf_jax.reporting.labels import labelled
from anf_jax.reporting.page import tables_of
from anf_jax.reporting.rows import comparisons
from anf_jax.reporting.run import Run

IMAGES = 20
LABELS = tuple(n // 5 for n in range(IMAGES))
SUBJECT = {"checkpoint": "best", "step": 1, "weights_fingerprint": "w", "defense": Defense()}
SUBJECT |= {"data": "/data/pets", "data_fingerprint": "a", "seed": 0}


def verdicts(right):
    """`right` is a number of first images, or their indices."""
    return as_text(np.isin(np.arange(IMAGES), range(right) if isinstance(right, int) else right))


def clean(right=18, labels=LABELS, **fields):
    return Clean(**SUBJECT | fields, verdicts=verdicts(right), labels=labels)


def attacked(right, attack="pgd", eps=1 / 255, norm="linf", kind=Attacked, **fields):
    return kind(**SUBJECT | fields, verdicts=verdicts(right), attack=attack, norm=norm, eps=eps)


def run_of(name, *records, recipe=None, changes=None, **options):
    """Without `changes` to the default config, it is of a foreign model."""
    if changes is None:
        options.setdefault("model", recipe or name)
    else:
        fields = {n: v for n, v in (DEFAULTS | changes).items() if n.startswith(("model", "train"))}
        options["fields"] = fields | {"data.source": "pets", "train.epochs": 0}
    records, names = [*records, *worst_cases(list(records))], ("cat", "dog", "fox", "owl")
    return Run(name, recipe or name, records[0].seed, "", names, records, **options)


def tables(*runs):
    """For each set of images, its tables by name."""
    return [tables_of(comparison) for comparison in comparisons(labelled(runs))]


def opening(*runs):
    runs = labelled(runs)
    title, sentences, doubts = answer(runs, comparisons(runs)[0])
    return title, "".join(sentences), " ".join(doubts)
