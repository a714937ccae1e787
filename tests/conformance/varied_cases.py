"""One of PyTorch's operator samples as a series of calls, whose sizes or numbers vary."""

import dataclasses
import math
from typing import Any

import torch
from observing import is_dense, observe, tensors_in

# Odd and even ones, and those around the widths of vectors and tiles.
SIZES = [2, 3, 4, 6, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65]
INTEGERS = [0, 1, 2, 3, -1, -2, 7, 20]
FLOATS = [0.0, -0.0, 0.5, 1.0, 2.0, -0.5, -1.0, 3.0, math.inf, math.nan]
LARGEST = 60_000  # Elements of a tensor.


@dataclasses.dataclass
class Sample:
    """Each tensor and number of the sample is a parameter of its own."""

    text: str  # The arguments of the op, in terms of the parameters `a0`, `a1` and so on.
    values: list[Any]

    @staticmethod
    def of(input, args, kwargs):
        values = []

        def text(item):
            if type(item) in (tuple, list, torch.Size):
                return ("[{}]" if type(item) is list else "({})").format(
                    "".join(f"{text(each)}, " for each in item)
                )
            values.append(item)
            return f"a{len(values) - 1}"

        parts = [*map(text, (input, *args)), *(f"{k}={text(x)}" for k, x in kwargs.items())]
        return Sample(", ".join(parts), values)

    def define(self, op, body="return {}", **names):
        parameters = ", ".join(f"a{n}" for n in range(len(self.values)))
        scope = {"op": op, "__name__": "sample", **names}
        exec(f"def call({parameters}): {body.format(f'op({self.text})', parameters)}", scope)
        return scope["call"]

    @property
    def sizes(self):
        """Those of its tensors. If they have none, its integers may be sizes."""
        found = [size for x in filter(_is_resizable, self.values) for size in x.shape]
        found = found or [each for each in self.values if type(each) is int]
        return sorted({size for size in found if size > 1})


@dataclasses.dataclass
class Series:
    recorded: list[list[Any]]  # The arguments of each call that is to be recorded.
    replayed: list[list[Any]]
    dynamic: dict | None = None


def _is_resizable(item):
    return isinstance(item, torch.Tensor) and is_dense(item)


def reshaped(tensor, shape):
    """A tensor of another shape, with values from the same range."""
    old = tensor.detach()
    if tuple(shape) == old.shape:
        return tensor
    if not old.numel():
        new = old.new_zeros(shape)
    elif old.is_floating_point() and old.frac().any():
        low, high = old.double().nan_to_num(0, 1, -1).aminmax()
        new = (low + (high - low) * torch.rand(shape, dtype=torch.float64)).to(old.dtype)
    else:
        new = old.flatten()[torch.randint(old.numel(), tuple(shape))]
    if _is_positive_definite(old) and shape[-1] == shape[-2]:
        new = new @ new.mH / max(shape[-1], 1) + torch.eye(shape[-1], dtype=old.dtype)
    return new.requires_grad_(tensor.requires_grad)


def _is_positive_definite(x):
    is_square = x.ndim > 1 and x.shape[-1] == x.shape[-2] > 1 and x.numel()
    if not (is_square and x.dtype in (torch.float32, torch.float64, torch.complex64)):
        return False
    return torch.allclose(x, x.mH) and not torch.linalg.cholesky_ex(x).info.any()


def _resized(sample, sizes, also_integers):
    """With new sizes for old ones. Integers that equal some of those follow."""

    def one(item):
        if _is_resizable(item):
            return reshaped(item, [sizes.get(size, size) for size in item.shape])
        return sizes.get(item, item) if type(item) is int and item in also_integers else item

    return list(map(one, sample.values))


def _fits(sample, sizes):
    shapes = [x.shape for x in tensors_in(sample.values) if is_dense(x)] or [sample.sizes]
    return all(math.prod(sizes.get(n, n) for n in shape) <= LARGEST for shape in shapes)


def _works(function, values):
    return observe(function, values).error is None


def with_other_sizes(sample, plain, chance):
    """As many sizes vary as the op allows. Those that are equal in the sample stay so."""
    second, integers = {}, set()
    has_tensors = any(x.ndim for x in filter(_is_resizable, sample.values))
    for size in sample.sizes:
        follows = [False, True] if has_tensors else [True]
        for new, follow in ((new, each) for new in (size + 2, size * 2) for each in follows):
            trial, chosen = second | {size: new}, integers | ({size} if follow else set())
            if _fits(sample, trial) and _works(plain, _resized(sample, trial, chosen)):
                second, integers = trial, chosen
                break
    if not second:
        return None
    rounds = [{size: size * 3 for size in second}, {size: size + 1 for size in second}]
    rounds += [second | {size: new + size} for size, new in list(second.items())[-4:]]
    for _ in range(4):
        draws = ({size: chance.choice(SIZES) for size in second} for _ in range(20))
        rounds += [each for each in draws if _fits(sample, each)][:1]
    rounds += [second | {chance.choice([*second]): edge} for edge in (1, 0)]
    calls = [_resized(sample, each, integers) for each in (second, *rounds) if _fits(sample, each)]
    return Series([sample.values, calls[0]], calls[1:])


def with_named_sizes(sample, plain, chance):
    """Each dimension is a variable of its own. One changes at a time, which the op may refuse."""
    tensors = {n: x for n, x in enumerate(sample.values) if _is_resizable(x)}
    dims = [(n, dim) for n, x in tensors.items() for dim in range(x.ndim) if x.shape[dim] > 1]
    dynamic, calls = {}, []
    for n, dim in dims:
        dynamic.setdefault(f"a{n}", {})[dim] = f"size_{n}_{dim}"
    for n, dim in chance.sample(dims, min(len(dims), 8)):
        for step in (1, -1):
            shape, values = list(tensors[n].shape), list(sample.values)
            shape[dim] += step
            values[n] = reshaped(values[n], shape)
            calls.append(values)
    return Series([sample.values], calls, dynamic) if dims else None


def with_other_numbers(sample, plain, chance):
    """Integers and floats vary, one at a time, to values that the op may refuse."""
    second, varying = list(sample.values), []
    for n, number in enumerate(sample.values):
        others = {int: (1, -1), float: (0.125, -0.125)}.get(type(number), ())
        for trial in ([*second[:n], number + step, *second[n + 1 :]] for step in others):
            if abs(number) < 1000 and _works(plain, trial):
                second, varying = trial, [*varying, n]
                break
    calls = [
        [*second[:n], number, *second[n + 1 :]]
        for n in chance.sample(varying, min(len(varying), 3))
        for number in (INTEGERS if type(second[n]) is int else FLOATS)
    ]
    return Series([sample.values, second], calls) if varying else None
