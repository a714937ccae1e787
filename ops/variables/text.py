"""Expressions as Python: to be read, and to be run."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any

from eagertrace.ops.variables import polynomials
from eagertrace.ops.variables.expressions import Applied, Expr, Polynomial, Variable
from eagertrace.ops.variables.predicates import has_type

_INFIX = {
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.truediv: "/",
    operator.floordiv: "//",
    operator.mod: "%",
    operator.pow: "**",
    operator.lt: "<",
    operator.le: "<=",
    operator.eq: "==",
    operator.ne: "!=",
    operator.ge: ">=",
    operator.gt: ">",
    operator.is_: "is",
}
_FEWEST_REMEMBERED, _MOST_REMEMBERED = 8, 256  # Expressions, and sets of sizes.
_PREFIX = {operator.neg: "-", operator.not_: "not "}


def _described(item: Any) -> str:
    if isinstance(item, Variable):
        return item.name
    return getattr(item, "__name__", None) or f"{item!r:.40}"


def text(number: Any, name_of: Callable[[Any], str | None] = lambda item: None) -> str:
    """`name_of` may name any part, and any constant or function."""

    def part(item: Any) -> str:
        if (name := name_of(item)) is not None:
            return name
        return _one_level(item, part) if type(item) in (Applied, Polynomial) else _described(item)

    return part(number)


def by_origins(number: Any) -> str:
    """With each variable as the user would write it."""
    return text(number, lambda item: item.origin if type(item) is Variable else None)


def _one_level(number: Any, part: Callable[[Any], str]) -> str:
    def enclosed(item: Any) -> str:
        written = part(item)
        is_call = type(item) is Applied and item.function not in (*_INFIX, *_PREFIX)
        is_word = written.replace(".", "").replace("_", "").isalnum()
        return written if is_call or is_word or type(item) is Variable else f"({written})"

    if type(number) is Polynomial:
        return _polynomial_text(number, enclosed)
    function, args = number.function, number.args
    if function in _INFIX:
        is_comparison = type(number.hint) is bool
        return f" {_INFIX[function]} ".join(map(part if is_comparison else enclosed, args))
    if function in _PREFIX:
        return _PREFIX[function] + enclosed(args[0])
    if function is has_type:
        return f"{part(type)}({part(args[0])}) is {part(args[1])}"
    if function is operator.getitem:
        return f"{enclosed(args[0])}[{part(args[1])}]"
    return f"{part(function)}({', '.join(map(part, args))})"


def _polynomial_text(number: Polynomial, enclosed: Callable[[Any], str]) -> str:
    for atom in number.operands:
        if type(atom) is Applied and atom.function is operator.floordiv:
            top, divisor = map(polynomials.terms_of, atom.args)
            whole = polynomials.multiplied({(atom,): 1}, divisor)
            if polynomials.added(number.terms, whole) == top:
                return " % ".join(map(enclosed, atom.args))
    written = ""
    for monomial, coefficient in number.terms.items():
        factors = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
        factors += map(enclosed, monomial)
        written += (" - " if coefficient < 0 else " + ") + " * ".join(factors)
    return written.removeprefix(" + ").strip()


class ExpressionWriter:
    """Writes the lines that compute expressions, each of them once. No text of a user's enters."""

    def __init__(self, line: Callable[[str], object], bind: Callable[[Any], str]) -> None:
        self._line, self._bind = line, bind
        self.names: dict[Expr, str] = {}  # Whoever has a variable's value enters it here.

    def name(self, item: Any) -> str:
        """A name or a literal for a number, or for a list or tuple of numbers."""
        if isinstance(item, Expr):
            self._compute(item)
            return self.names[item]
        if type(item) is int or (type(item) is float and math.isfinite(item)):
            return repr(item) if 0 <= item < 2**64 else self._bind(item)
        return self._bind(item)

    def sequence(self, items: Any) -> str:
        return f"({''.join(self.name(item) + ', ' for item in items)})"

    def remember(self, sizes: Collection[Expr], also: Iterable[Expr]) -> None:
        """Write one line that gets all these from a cache, with any others that they settle.

        A program has hundreds of strides, offsets and counts, and the same sizes come again.
        """
        variables = frozenset[Variable]().union(*(size.variables for size in sizes))
        given = {known: name for known, name in self.names.items() if known.variables <= variables}
        wanted = dict.fromkeys(x for x in (*sizes, *also) if x.variables <= variables)
        wanted = {each: None for each in wanted if each not in given}
        if len(wanted) < _FEWEST_REMEMBERED or any(type(x.hint) is not int for x in given):
            return
        lines, constants = list[str](), dict[str, Any]()

        def bind(item: Any) -> str:
            constants[name := f"k{len(constants)}"] = item
            return name

        inner, parameters = ExpressionWriter(lines.append, bind), ", ".join(given.values())
        inner.names |= given
        results = inner.sequence(wanted)
        source = "\n    ".join([f"def sizes({parameters}):", *lines, f"return {results}"])
        exec(compile(source, "<sizes>", "exec"), constants)
        cached = functools.lru_cache(_MOST_REMEMBERED)(constants.pop("sizes"))
        self.names |= {each: inner.names[each] for each in wanted}
        self._line(f"{results} = {self._bind(cached)}({parameters})")

    def _compute(self, number: Expr) -> None:
        pending = [number]  # A sum over a long loop nests too deeply for recursion.
        while pending:
            top = pending[-1]
            waiting = [x for x in top.operands if isinstance(x, Expr) and x not in self.names]
            if top in self.names:
                pending.pop()
            elif waiting:
                pending += waiting
            elif top in top.scope.settled:
                self.names[top] = self._bind(top.hint)
            elif type(top) is Variable:
                raise LookupError(f"{top.origin} has not been read")
            else:
                written = _one_level(top, self.name)
                self.names[top] = f"e{top.number}"
                self._line(f"{self.names[top]} = {written}")
