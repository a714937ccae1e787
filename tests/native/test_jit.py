import ctypes
import gc
import math
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from eagertrace.graph.codegen.llvm import jit, object_code
from eagertrace.graph.codegen.llvm.builder import Module
from eagertrace.graph.codegen.llvm.values import BOOL, F32, F64, I64, pointer


def run(body, *tensors, isa=None):
    """Compile `body(builder, *pointers)`, and call it on the tensors."""
    elements = {torch.float32: F32, torch.float64: F64, torch.int64: I64, torch.bool: BOOL}

    def define(module):
        b = module.function("body", [pointer(elements[tensor.dtype]) for tensor in tensors])
        body(b, *b.arguments)

    code = jit.compile(body, define, jit.available_targets().get(isa))
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(tensors))(code.address("body"))
    function(*(tensor.data_ptr() for tensor in tensors))


def returning(number):
    return lambda module: module.function("answer", [], I64).ret(number)


@pytest.mark.parametrize("isa", jit.available_targets())
def test_masked_lanes_are_left_alone(isa):
    def double(b, data, count):
        with b.loop(0, count[0], 8) as i:
            mask = b.first_lanes(count[0] - i, 8)
            b.store(data + i, 2 * b.load(data + i, 8, mask), mask)

    data = torch.ones(16)
    run(double, data, torch.tensor([11]), isa=isa)
    assert data.tolist() == [2] * 11 + [1] * 5


def test_loops_and_branches_carry_variables():
    def collatz(b, data):
        number, steps = b.variable(data[0]), b.variable(0)
        with b.forever() as loop:
            b.leave(loop, number.value == 1)
            for is_odd in b.branches(number.value % 2 == 1):
                number.value = 3 * number.value + 1 if is_odd else number.value // 2
            steps.value += 1
        data[0] = steps.value

    data = torch.tensor([27])
    run(collatz, data)
    assert data.item() == 111


def test_gathers_and_bools():
    def pick(b, data, indices, flags):
        b.store(flags, b.load(data + b.load(indices, 4), mask=b.load(flags, 4), other=-1) > 0)

    flags = torch.tensor([True, True, False, True])
    run(pick, torch.tensor([1.0, -1.0]), torch.tensor([0, 1, 2**40, 0]), flags)
    assert flags.tolist() == [True, False, False, True]


@pytest.mark.parametrize("lane", range(4))
def test_a_maximum_keeps_nan(lane):
    def largest(b, data):
        data[0] = b.reduce("max", b.load(data, 4))

    data = torch.arange(4.0)
    data[lane] = math.nan
    run(largest, data)
    assert data[0].isnan()


def test_element_types_do_not_mix_silently():
    single, double = Module(jit.target()).function("mix", [F32, F64]).arguments
    with pytest.raises(TypeError, match="expected float, not double"):
        single + double
    with pytest.raises(TypeError, match="known only at run time"):
        bool(single < 0)


def test_code_is_shared_while_it_lives_and_freed_after():
    code = jit.compile("shared", returning(1))
    assert jit.compile("shared", returning(1)) is code
    watched = weakref.ref(code)
    del code
    gc.collect()
    assert watched() is None


def test_an_interrupted_compilation_leaves_nothing_behind():
    def interrupted(module):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        jit.compile("interrupted", interrupted)
    with ThreadPoolExecutor(1) as pool:
        code = pool.submit(jit.compile, "interrupted", returning(7)).result(30)
    assert ctypes.CFUNCTYPE(ctypes.c_int64)(code.address("answer"))() == 7


def test_ctrl_c_waits_until_llvm_is_done(monkeypatch):
    done, optimised = [], object_code._optimised

    def interrupted(*args):
        signal.raise_signal(signal.SIGINT)
        done.append(True)
        return optimised(*args)

    monkeypatch.setattr(object_code, "_optimised", interrupted)
    monkeypatch.setenv("EAGERTRACE_CACHE", "")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A runner may ignore it.
    with pytest.raises(KeyboardInterrupt):
        jit.compile("deferred", returning(7))
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert done


def test_threads_compile_at_once():
    with ThreadPoolExecutor(4) as pool:
        codes = list(pool.map(lambda n: jit.compile(("thread", n), returning(n)), range(12)))
    answers = [ctypes.CFUNCTYPE(ctypes.c_int64)(code.address("answer"))() for code in codes]
    assert answers == list(range(12))


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("EAGERTRACE_ISA", "mmx")
    with pytest.raises(ValueError, match="EAGERTRACE_ISA is 'mmx', but this machine runs"):
        jit.target()
