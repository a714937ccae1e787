"""Arithmetic on the terms of integer polynomials, and their bounds."""

import math
import operator
from collections.abc import Callable
from typing import Any

from eagertrace.ops.variables.expressions import Expr, Monomial, Polynomial, Terms

Bounds = tuple[float, float]  # Integers or infinities, both included.
UNBOUNDED: Bounds = -math.inf, math.inf
_age = operator.attrgetter("number")


def terms_of(number: Any) -> Terms:
    if type(number) is Polynomial:
        return number.terms
    if isinstance(number, Expr):
        return {(number,): 1}
    return {(): int(number)} if number else {}


def order(monomial: Monomial) -> tuple[int, list[int]]:
    """Sorts higher powers first, and the constant last."""
    return -len(monomial), [atom.number for atom in monomial]


def added(a: Terms, b: Terms, factor: int = 1) -> Terms:
    total = dict(a)
    for monomial, coefficient in b.items():
        total[monomial] = total.get(monomial, 0) + factor * coefficient
        if not total[monomial]:
            del total[monomial]
    return total


def multiplied(a: Terms, b: Terms) -> Terms:
    product: Terms = {}
    for left, factor in a.items():
        row = {tuple(sorted(left + right, key=_age)): each for right, each in b.items()}
        product = added(product, row, factor)
    return product


def divided(a: Terms, b: Terms) -> Terms | None:
    """The quotient, if long division leaves nothing."""
    divisor = min(b, key=order)
    quotient: Terms = {}
    while a:
        leading = min(a, key=order)
        atoms = {atom.number: atom for atom in leading}
        left = [atom.number for atom in leading]
        for atom in divisor:
            if atom.number not in left:
                return None
            left.remove(atom.number)
        if a[leading] % b[divisor]:
            return None
        step = {tuple(atoms[number] for number in left): a[leading] // b[divisor]}
        quotient, a = added(quotient, step), added(a, multiplied(step, b), -1)
    return quotient


def substituted(terms: Terms, replace: Callable[[Expr], Any]) -> Terms:
    """With `replace(atom)`, a number or terms, in the place of each atom."""
    total: Terms = {}
    for monomial, coefficient in terms.items():
        product: Terms = {(): coefficient}
        for new in map(replace, monomial):
            product = multiplied(product, new if type(new) is dict else terms_of(new))
        total = added(total, product)
    return total


def primitive(terms: Terms) -> tuple[Terms, int, int]:
    """Split into `scale * part + constant`, so that multiples of one part are known as such."""
    part = {monomial: coefficient for monomial, coefficient in terms.items() if monomial}
    scale = math.gcd(*part.values()) * (1 if part[min(part, key=order)] > 0 else -1)
    return {monomial: each // scale for monomial, each in part.items()}, scale, terms.get((), 0)


def bounds(terms: Terms, bounds_of: Callable[[Expr], Bounds]) -> Bounds:
    """Bounds that follow from those of the atoms."""
    low: float = 0
    high: float = 0
    for monomial, coefficient in terms.items():
        ends: list[float] = [coefficient]
        for atom in monomial:
            products = [a * b if a and b else 0 for a in ends for b in bounds_of(atom)]
            ends = [min(products), max(products)]
        low, high = low + ends[0], high + ends[-1]
    atoms = {atom for monomial in terms for atom in monomial}
    if max(map(len, terms)) < 2 or any(bounds_of(atom)[0] == -math.inf for atom in atoms):
        return low, high
    # Counted from its atoms' least values, `n * m - n` has no negative term left.
    shifted = substituted(terms, lambda atom: {(atom,): 1, (): int(bounds_of(atom)[0])})
    start = shifted.pop((), 0)
    if min(shifted.values()) > 0:
        low = max(low, start)
    if max(shifted.values()) < 0:
        high = min(high, start)
    return low, high
