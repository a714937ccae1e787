"""Users' own ops."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from eagertrace.ops.registry import OTHER, POINTWISE, REGISTRY, Op, Samples


def define(
    kernel: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    pointwise: bool = False,
    random: bool = False,
    writes: tuple[str, ...] = (),
    samples: Samples | None = None,
) -> Any:
    """Make a function of tensors an op: it runs eagerly, and is one node in a graph.

    A `pointwise` op that is given a formula with `@its_name.scalar` fuses with its neighbours.
    `random` and `writes` (names of parameters) tell a graph built by hand about the op's effects;
    a trace sees them for itself. Defining a name again replaces the op, as a re-run cell expects.
    """

    def declare(kernel: Callable[..., Any]) -> Op:
        declared = Op(
            kernel,
            POINTWISE if pointwise else OTHER,
            name=name,
            writes=writes,
            random=random,
            may_raise=not pointwise,
            whole=True,
            samples=samples,
        )
        _validate(declared)
        REGISTRY[declared.name] = declared
        return declared

    return declare if kernel is None else declare(kernel)


def is_built_in(op: Op) -> bool:
    return str(op.kernel.__module__).startswith("eagertrace.ops.")


def _validate(declared: Op) -> None:
    taken = REGISTRY.get(declared.name)
    if taken is not None and is_built_in(taken):
        raise ValueError(f"{declared.name!r} is a built-in op. Pass another name=... to define.")
    for parameter in declared.signature.parameters.values():
        if parameter.kind in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD):
            raise TypeError(f"An op has named parameters, but {declared.name} takes {parameter}.")
        if parameter.name == "name":
            raise TypeError(f"{declared.name} cannot have a parameter 'name': that names the node.")
    if isinstance(declared.writes, tuple):
        for written in declared.writes:
            if written not in declared.defaults:
                raise ValueError(f"{declared.name} has no parameter {written!r} to write.")
