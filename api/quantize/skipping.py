"""The `skip` argument: patterns for the names of layers that stay in float."""

import difflib
import fnmatch
from collections.abc import Iterable, Sequence

from torch import nn


def patterns_of(skip: str | Iterable[str]) -> tuple[str, ...]:
    patterns = tuple(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else (skip,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError("skip takes the names of layers, as in model.named_modules().")
    return patterns


def is_among(name: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern is the name of this layer or of a module around it, or a glob for one."""
    scopes = [name[:end] for end, character in enumerate(f"{name}.") if character in ".#"]
    return any(p == scope or fnmatch.fnmatchcase(scope, p) for p in patterns for scope in scopes)


def check_patterns(model: nn.Module, patterns: Sequence[str], layers: list[str]) -> None:
    # A layer that is not among these, as when an example call misses it, is known by its weight.
    known = [*layers, *(name for name, weight in model.named_parameters() if weight.ndim > 1)]
    for pattern in patterns:
        if not any(is_among(name, [pattern]) for name in known):
            nearest = difflib.get_close_matches(pattern, layers) or layers[:3]
            raise ValueError(
                f"There is no layer {pattern!r} to skip. Some are {', '.join(nearest)}."
            )
