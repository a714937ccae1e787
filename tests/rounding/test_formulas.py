"""Against float64, the error of every formula is of the size of eager's."""

import functools
import itertools
import os
from unittest import mock

import formula_cases
import pytest
import torch
from formula_cases import is_float
from observing import map_tensors, tensors_in

import eagertrace as et
from eagertrace.graph.codegen.region_builder import RegionBuilder
from eagertrace.graph.compile import lower
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.types import TensorType
from eagertrace.graph.runtime.python import generate

IS_FULL = os.environ.get("EAGERTRACE_FULL") == "1"
CASES = formula_cases.cases()
FLOAT32 = torch.finfo(torch.float32)
# An error may be this many times eager's, plus this many ULP of the largest element.
TIMES_EAGER, ULPS = 4, 4
MOST_DRAWS = 64  # Eager is often exact by luck, so its error is the largest in so many draws.

KINDS = {
    "constant": lambda noise: torch.ones_like(noise),
    "negative": lambda noise: -torch.ones_like(noise),
    "spread": lambda noise: noise / 3,
    "offset": lambda noise: 1 + 1e-4 * noise,
    "cancelling": lambda noise: noise.sign() + 1e-6 * noise,
}
SIZES = [1e-40, 1e-30, 1e-20, 1e-6, 0.1, 1, 4, 30, 100, 1e3, 1e9, 1e17, 1e22, 1e30]
FAMILIES = [*itertools.product(KINDS, SIZES), ("constant", 3e38), ("negative", 3e38)]
if not IS_FULL:
    FAMILIES = [("constant", 1e3), ("constant", 3e38), ("negative", 4), ("negative", 1e9)]
    FAMILIES += [("spread", 1e-20), ("spread", 1e30), ("offset", 30), ("cancelling", 1e3)]

reached = {}  # By case, the formulas that it came down to.


def drawn(args, chosen, kind, size):
    """The arguments, with new values in the `chosen` ones. A variance or a count stays positive."""

    def draw(x):
        if not any(x is each for each in chosen):
            return x
        values = KINDS[kind](torch.randn_like(x).clamp(-3, 3)) * (3 + torch.rand(())) / 4 * size
        return values.abs() if (x > 0).all() else values

    return map_tensors(draw, args)


def outcome(function, args, dtype):
    """The results and the arguments afterwards, or None if it rejects the values."""
    args = map_tensors(lambda x: x.to(dtype if is_float(x) else x.dtype, copy=True), args)
    try:
        result = function(*args)
    except (RuntimeError, TypeError):
        return None
    return [x.double().flatten() for x in tensors_in([result, args]) if x.numel()]


# Large scores give one-hot weights, and this then subtracts two dot products of the same numbers.
# On some processors torch sums both in one order and gets 0, which is no measure of its error.
ZERO_BY_LUCK = {"attention_backward"}


def excess(ours, eager, exact):
    """Our error, the one that is allowed, and whether an overflow is allowed too."""
    fits = ours.isclose(eager, equal_nan=True) | ours.isclose(exact, equal_nan=True)
    assert fits[~exact.isfinite()].all(), "NaN or an infinity is out of place"
    counts = eager.isfinite() & exact.float().isfinite()
    error, eagers, largest = (
        x.where(counts, 0).abs().nan_to_num(torch.inf, torch.inf).max().item()
        for x in (ours - exact, eager - exact, exact)
    )
    # Near the top of the range, the order of a sum decides whether it overflows on the way.
    overflows = (exact.isfinite() & ~counts).any() or largest > FLOAT32.max / 16
    may_overflow = bool(overflows or eagers > largest / 2)
    limit = TIMES_EAGER * eagers + ULPS * FLOAT32.eps * largest + FLOAT32.tiny / 1000
    return error, limit, may_overflow


def assert_accurate(native, function, draw, what, zero_is_luck):
    worst = None
    for _ in range(MOST_DRAWS):
        args = draw()
        ours, eager = (outcome(each, args, torch.float32) for each in (native, function))
        assert (ours is None) == (eager is None), what
        if eager is None:
            return
        exact = outcome(function, args, torch.float64) or eager  # Some ops take only float32.
        errors = torch.tensor([*map(excess, ours, eager, exact)], dtype=torch.float64).view(-1, 3)
        worst = errors if worst is None else worst.maximum(errors)
        error, limit, may_overflow = worst.T
        if zero_is_luck:
            operands = max(x.abs().max().item() for x in tensors_in(args) if is_float(x))
            limit = limit.where(limit > 1e-10, TIMES_EAGER * ULPS * FLOAT32.eps * operands)
        if ((error <= limit) | (error.isinf() & may_overflow.bool())).all():
            return
    pytest.fail(f"on {what}, the errors and their limits are {worst.tolist()}")


def _reraise(error):
    raise error


def as_one_node(op, args, kwargs):
    """A trace would hold the ATen ops that the op's kernel calls, and miss its own formula."""
    graph = Graph()
    bound = op.bind(*map_tensors(lambda x: graph.add_input(TensorType.of(x), "x"), args), **kwargs)
    results = tensors_in(op(*map_tensors(torch.clone, args), **kwargs))
    graph.outputs = graph.add(op, bound, [*map(TensorType.of, results)]).outputs
    lower(graph)
    run = generate(graph, autograd=False, failed=_reraise)
    return lambda *args: run(*tensors_in(args))


def as_traced(function, args):
    traced = et.trace(function, strict=True)
    for _ in range(3):  # The first may have to import a part of torch.
        outcome(traced, args, torch.float32)
    assert traced.stats.replays, traced.explain()
    return traced


def compiled(name):
    function, args = CASES[name]
    real = RegionBuilder._evaluate
    with mock.patch.object(RegionBuilder, "_evaluate", autospec=True, side_effect=real) as spy:
        if isinstance(function, functools.partial):
            native = as_one_node(function.func, args, function.keywords)
        else:
            native = as_traced(function, args)
    reached[name] = {call.args[1].formula for call in spy.call_args_list}
    return native


@pytest.mark.parametrize("name", CASES)
def test_error_is_of_the_size_of_eagers(name):
    native, (function, args) = compiled(name), CASES[name]
    floats = [x for x in tensors_in(args) if is_float(x) and x.ndim]
    choices = [floats] * bool(floats) + [[x] for x in floats[:2] if len(floats) > 1]
    for (number, chosen), family in itertools.product(enumerate(choices), FAMILIES):
        for _ in range(4 if IS_FULL else 1):
            what = f"{family} values in choice {number}"
            draw = functools.partial(drawn, args, chosen, *family)
            assert_accurate(native, function, draw, what, name in ZERO_BY_LUCK and family[1] >= 100)


def test_the_cases_reach_every_formula():
    for name in CASES.keys() - reached.keys():
        compiled(name)
    found = set().union(*reached.values())
    assert not [name for formula, name in formula_cases.formulas().items() if formula not in found]
