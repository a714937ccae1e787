"""Torch's symbolic sizes, which are SymPy terms: as numbers, as text and as nodes of a graph."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy

from eagertrace.ops.sizes import calculate
from eagertrace.tracing.record.tape import Unrecordable

Term = Any
Sizes = Mapping[Term, int]  # By symbol.

_OPERATORS = {
    name: operator
    for operator, names in {
        "+": "Add",
        "*": "Mul",
        "/": "IntTrueDiv FloatTrueDiv",
        "//": "FloorDiv CleanDiv",
        "%": "Mod PythonMod",
        "**": "FloatPow",
        "min": "Min",
        "max": "Max",
        "==": "Equality",
        "!=": "Unequality",
        "<": "StrictLessThan StrictGreaterThan",
        "<=": "LessThan GreaterThan",
        "and": "And",
        "or": "Or",
        "not": "Not",
        "float": "ToFloat",
        "floor": "FloorToInt floor",
        "ceil": "CeilToInt ceiling",
        "trunc": "TruncToInt",
        "round": "RoundToInt",
    }.items()
    for name in names.split()
}


def fold(term: Term, leaf: Callable[[Term], Any], apply: Callable[[str, list[Any]], Any]) -> Any:
    """Work through a term: `leaf` takes its symbols, and `apply` is as `ops.calculate`."""
    kind = type(term).__name__
    if term.is_Symbol:
        return leaf(term)
    if term in (sympy.true, sympy.false):
        return bool(term)
    if term.is_Number:
        return int(term) if term.is_Integer else float(term)
    operands = [fold(part, leaf, apply) for part in term.args]
    if kind in ("Pow", "PowByNatural") and type(operands[1]) is int and 0 < operands[1] < 9:
        kind, operands = "Mul", [operands[0]] * operands[1]
    if kind == "OpaqueUnaryFn_sqrt":
        kind, operands = "FloatPow", [*operands, 0.5]
    if kind not in _OPERATORS:
        raise Unrecordable(f"it computes {kind} of a named size", "Compute that on a tensor.")
    if len(operands) == 1:
        return apply(_OPERATORS[kind], operands)
    ordered = operands[::-1] if "Greater" in kind else operands
    return functools.reduce(lambda a, b: apply(_OPERATORS[kind], [a, b]), ordered)


def text(term: Term) -> str:
    def spelled(operator: str, operands: list[Any]) -> str:
        if len(operands) == 1 or operator in ("min", "max"):
            return f"{operator}({', '.join(map(str, operands))})"
        return f"({operands[0]} {operator} {operands[1]})"

    found = str(fold(term, str, spelled))
    return found[1:-1] if found.startswith("(") else found


def holds(condition: Term, sizes: Sizes) -> bool:
    try:
        return bool(fold(condition, sizes.__getitem__, calculate.kernel))
    except ArithmeticError:
        return False


def given(term: Term, sizes: Sizes) -> Any:
    """The term with values for some symbols: a number, if those are all that it has."""
    if term.free_symbols <= sizes.keys():
        return fold(term, sizes.__getitem__, calculate.kernel)
    return term.xreplace({symbol: sympy.Integer(size) for symbol, size in sizes.items()})


def pinned_by(conditions: Sequence[Term]) -> Sizes:
    """The sizes to which some condition plainly leaves one value, as `n == 3` and `n < 2` do."""
    pinned = {}
    for condition in conditions:
        match condition.canonical if condition.is_Relational else None:
            case sympy.Equality(args=(sympy.Symbol() as symbol, sympy.Integer() as size)):
                pinned[symbol] = int(size)
            case sympy.LessThan(args=(sympy.Symbol() as symbol, 1)):
                pinned[symbol] = 1
            case sympy.StrictLessThan(args=(sympy.Symbol() as symbol, 2)):
                pinned[symbol] = 1
    return pinned


def fixed_by(condition: Term, sizes: Sizes) -> Term | None:
    """The symbol, if any, to which the condition leaves no other value that is tried."""
    for symbol in condition.free_symbols:
        size = sizes[symbol]
        others = {*range(1, 9), *range(max(size - 8, 1), size + 9), 2 * size, 3 * size} - {size}
        # Sizes that have to be equal may change together.
        alike = [each for each in condition.free_symbols if sizes[each] == size]
        changes = [dict.fromkeys(group, n) for n in others for group in ([symbol], alike)]
        if not any(holds(condition, {**sizes, **change}) for change in changes):
            return symbol
    return None


def is_incidental(condition: Term) -> bool:
    """Whether torch asked it only to spot a special case, such as a size of 1 or a layout.

    What torch does for the general case is right for the special one too.
    """
    symbols = sorted(condition.free_symbols, key=str)
    large = (1009, 4001, 2503, 1511, 3203)
    try:
        for start in range(3):
            values = itertools.islice(itertools.cycle(large), start, None)
            if not holds(condition, dict(zip(symbols, values))):
                return False
        is_bound = type(condition).__name__.endswith("Than")
        return (
            not is_bound
            or any(side.is_Integer and side <= 2 for side in condition.args)
            or holds(condition, dict.fromkeys(symbols, 2))
        )
    except Unrecordable:
        return True  # Only questions about strides have functions that no size has.
