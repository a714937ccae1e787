"""Python's operators on graph values."""

from collections.abc import Callable
from typing import Any, NoReturn

from eagertrace import ops
from eagertrace.ops.symbolic import Symbol


def _forward(name: str, **options: Any) -> Callable[..., Any]:
    return lambda self, *other: getattr(ops, name)(self, *other, **options)


def _reflected(name: str, **options: Any) -> Callable[..., Any]:
    return lambda self, other: getattr(ops, name)(other, self, **options)


class Operators(Symbol):
    """`==` stays identity, so that values can be keys; `ops.eq` compares elements."""

    __slots__ = ()
    __array_ufunc__ = None  # Makes NumPy leave `array + value` to us.

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("sub"), _reflected("sub")
    __mul__, __rmul__ = _forward("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _forward("div"), _reflected("div")
    __floordiv__ = _forward("div", rounding_mode="floor")
    __rfloordiv__ = _reflected("div", rounding_mode="floor")
    __mod__, __rmod__ = _forward("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _forward("pow"), _reflected("pow")
    __matmul__, __rmatmul__ = _forward("matmul"), _reflected("matmul")
    __and__ = __rand__ = _forward("bitwise_and")
    __or__ = __ror__ = _forward("bitwise_or")
    __xor__ = __rxor__ = _forward("bitwise_xor")
    __lt__, __le__ = _forward("lt"), _forward("le")
    __gt__, __ge__ = _forward("gt"), _forward("ge")
    __neg__, __abs__, __invert__ = _forward("neg"), _forward("abs"), _forward("bitwise_not")

    def __getitem__(self, key: Any) -> Any:
        """Index with integers, slices, None and `...`, or with one tensor."""
        parts = key if isinstance(key, tuple) else (key,)
        if not all(part is None or part is ... or type(part) in (int, slice) for part in parts):
            if len(parts) > 1:
                raise TypeError("To index a graph value with several tensors, use ops.index.")
            return ops.index(self, parts)
        split = parts.index(...) if ... in parts else len(parts)
        result, dim = self, 0
        for part in parts[:split]:
            result, dim = _index(result, dim, part), dim + (type(part) is not int)
        dim = -1
        for part in reversed(parts[split + 1 :]):
            result, dim = _index(result, dim, part), dim - (type(part) is not int)
        return result

    def __iter__(self) -> NoReturn:
        raise TypeError("A graph value cannot be iterated over. Use ops.unbind.")

    def __bool__(self) -> NoReturn:
        raise TypeError("A graph value has no truth value before it is run. Use ops.where.")


def _index(value: Any, dim: int, part: int | slice | None) -> Any:
    if part is None:
        return ops.unsqueeze(value, dim)
    if isinstance(part, slice):
        return ops.slice(value, dim, part.start, part.stop, 1 if part.step is None else part.step)
    return ops.select(value, dim, part)
