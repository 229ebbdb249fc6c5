"""The one exception that users are meant to see, and the commonest way to word it."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A mistake the user can mend. The message names the cause and the cure."""


def require_known(kind: str, name: object, known: Iterable[str]) -> None:
    """Refuse a name that is not among `known`, suggesting the nearest."""
    choices = list(known)
    if name not in choices:
        nearest = difflib.get_close_matches(str(name), choices, n=1)
        cures = [f"Did you mean {match!r}?" for match in nearest]
        if not nearest or len(choices) <= 20:
            cures.append(f"Choose from: {', '.join(choices)}.")
        raise InputError(f"Unknown {kind} {name!r}. {' '.join(cures)}")


def cause_of(error: BaseException) -> str:
    """Another library's error in one line, to quote inside a message of ours."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
