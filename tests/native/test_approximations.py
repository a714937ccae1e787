"""Each approximation keeps the bound that its docstring states, on every instruction set.

EAGERTRACE_EXHAUSTIVE=1 tries every float32 number instead of a sample.
"""

import ctypes
import math
import os
import re

import numpy as np
import pytest
import torch

from eagertrace.graph.codegen.llvm import elementary, jit
from eagertrace.graph.codegen.llvm.values import F32, F64, I64, pointer

REFERENCES = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": lambda x: torch.from_numpy(x.astype(np.float64)).erf().numpy(),
}
SPECIAL = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 1e-45, -1e-45, 5e-324, 3e38, -3e38]
each_target = pytest.mark.parametrize("isa", jit.available_targets())
each_function = pytest.mark.parametrize("name", REFERENCES)


def apply(name, x, isa, lanes=None):
    element, target = F32 if x.dtype == np.float32 else F64, jit.available_targets()[isa]
    lanes = lanes or target.lanes(element)

    def define(module):
        b = module.function("apply", [pointer(element), I64])
        data, count = b.arguments
        with b.loop(0, count, lanes) as i:
            b.store(data + i, getattr(elementary, name)(b.load(data + i, lanes)))

    code = jit.compile((name, element, lanes), define, target)
    result = np.concatenate([x, np.zeros(lanes, x.dtype)])
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(code.address("apply"))
    function(result.ctypes.data, len(x))
    return result[: len(x)]


@np.errstate(all="ignore")
def check(name, x, isa, lanes=None):
    actual = apply(name, x, isa, lanes)
    exact = REFERENCES[name](x.astype(np.float64 if x.dtype == np.float32 else np.longdouble))
    if name == "sigmoid":
        exact[np.isinf(np.exp(-x))] = 0
    rounded = exact.astype(x.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(actual[finite]), np.signbit(rounded[finite]))
    errors = (abs(actual - exact) / np.spacing(abs(rounded)))[finite]
    bound = float(re.search(r"([\d.]+) ULP", getattr(elementary, name).__doc__)[1])
    assert errors.max(initial=0) <= bound, f"at {x[finite][errors.argmax()]!r}"


def float32_numbers():
    if os.environ.get("EAGERTRACE_EXHAUSTIVE"):
        for start in range(0, 2**32, 2**24):
            yield np.arange(start, start + 2**24, dtype=np.uint32).view(np.float32)
    yield np.arange(0, 2**32, 16411, dtype=np.uint32).view(np.float32)
    yield np.linspace(-110, 110, 100_001, dtype=np.float32)
    yield np.linspace(-4, 4, 100_001, dtype=np.float32)
    yield (np.arange(50_000) * 13 * math.pi / 2).astype(np.float32)


@each_target
@each_function
def test_float32_keeps_its_bound(name, isa):
    for x in float32_numbers():
        check(name, x, isa)


@each_target
@each_function
def test_float64_keeps_its_bound(name, isa):
    if np.finfo(np.longdouble).nmant <= 52:
        pytest.skip("this platform has no wider type to compare with")
    random = np.random.default_rng(0)
    patterns = random.integers(0, 2**64, 10_000, dtype=np.uint64).view(np.float64)
    ranges = [random.uniform(-size, size, 10_000) for size in (0.5, 2, 30, 750, 2e6)]
    check(name, np.concatenate([patterns, *ranges, np.arange(9000) * 71 * math.pi / 2]), isa)


@each_function
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("lanes", [1, None])
def test_special_values(name, dtype, lanes):
    check(name, np.array(SPECIAL, dtype), jit.target().isa, lanes)


@each_target
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_normal_exp_equals_exp_in_its_range(dtype, isa):
    lowest = np.log(np.finfo(dtype).tiny) * 0.9999
    x = np.append(np.linspace(lowest, 0, 10_001), [-1e-30, -0.0, math.nan]).astype(dtype)
    np.testing.assert_array_equal(apply("normal_exp", x, isa), apply("exp", x, isa))
