"""Each assumption holds here. Where one does not, calls give the same results, with one warning."""

import array
import ctypes
import threading
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from compiled import native_programs
from logged import Log
from torch import nn
from torch.testing import assert_close

import eagertrace as et
from eagertrace.graph.codegen.llvm import jit
from eagertrace.graph.runtime import bridge, driver, dropout
from eagertrace.ops.private import cpython_checks, cpython_private, system, torch_layout

ASSUMPTIONS = {
    "frames": cpython_checks.frames_are_known,
    "objects": cpython_checks.objects_are_known,
    "data": torch_layout.data_getters,
    "metadata": torch_layout._metadata_fields,
    "generator": torch_layout.generator_fields,
    "threads": driver._team,
    "code": jit.may_execute,
}


@pytest.mark.parametrize("name", ASSUMPTIONS)
def test_it_holds_under_any_mode_and_leaves_no_trace(name):
    probe, state = ASSUMPTIONS[name].probe, torch.get_rng_state()
    with torch.inference_mode(), torch.device("meta"), torch.autocast("cpu"), Log() as log:
        found = probe()
    assert found and found == probe()
    assert not log.seen and torch.equal(torch.get_rng_state(), state)


def without(missing):
    c_function = system.c_function
    return lambda name: 0 if missing in name else c_function(name)


# What a different build would look like, and the assumptions that then fail.
MISMATCHES = [
    (cpython_private, "LOCALS_OFFSET", cpython_private.LOCALS_OFFSET + 1, "frames"),
    (cpython_private, "FUNCTION_OFFSET", cpython_private.FUNCTION_OFFSET + 1, "frames"),
    (cpython_private, "frame_word", lambda frame: 0, "frames"),
    (cpython_private, "size_word", lambda x: cpython_private.word_at(id(x)) + 1, "objects"),
    (cpython_private, "class_word", lambda x: cpython_private.word_at(id(x)) + 47, "objects"),
    (cpython_private, "_MEMBER_DEFINITION", 3, "objects"),
    (torch_layout, "HANDLE_OFFSET", 0, "data"),
    (torch_layout, "HANDLE_OFFSET", 0, "metadata"),
    (torch_layout, "_gradient_fields", lambda autograd: [0, 8], "metadata"),
    (torch_layout, "TWISTER_FIELDS", (8, 16, 24), "generator"),
    (system, "MUTEX_BYTES", 8, "generator"),
    (system, "c_function", without("data_ptr"), "data"),
    (system, "c_function", without("omp_"), "threads"),
    (jit.llvm, "check_jit_execution", mock.Mock(side_effect=PermissionError), "code"),
]


@pytest.fixture
def forget(monkeypatch):
    """Have an assumption tried again. What is compiled once for all tests is compiled first."""
    bridge._code(), driver._code(), dropout._bernoulli.cache_clear()
    yield lambda name: monkeypatch.setattr(ASSUMPTIONS[name], "_findings", [])
    dropout._bernoulli.cache_clear()


@pytest.mark.parametrize(("owner", "attribute", "wrong", "name"), MISMATCHES)
def test_after_a_mismatch_it_runs_without(owner, attribute, wrong, name, forget, monkeypatch):
    forget(name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with monkeypatch.context() as patches:
            patches.setattr(owner, attribute, wrong)
            assert ASSUMPTIONS[name]() is None
        traced = follows_every_change()
    (warning,) = caught
    assert warning.category is et.TraceWarning and "it does not know" in str(warning.message)
    assert bool(native_programs(traced)) == (name not in ("frames", "code"))


def follows_every_change():
    model, settings = nn.Linear(64, 256), {"gain": 2.0}
    total = torch.zeros(())

    def function(x):
        return F.dropout(model(x) * settings["gain"], 0.5).add_(total.add_(1))

    changes = [
        lambda: settings.update(gain=3.0),
        lambda: model.weight.data.neg_(),
        lambda: setattr(model.bias, "data", torch.ones(1)),
    ]
    traced = et.trace(function)
    for change in [lambda: None, *changes]:
        change()
        for seed in range(4):
            x, results = torch.randn(64, 64), []
            for each in (traced, function):
                torch.manual_seed(seed)
                total.zero_()
                results.append((each(x), total.clone()))
            assert_close(*results, rtol=1e-4, atol=1e-4)
    return traced


def test_the_mutex_that_was_found_is_the_one_that_draws_wait_for():
    generator, done = torch.Generator(), threading.Event()
    mutex = torch_layout.generator_address(generator) + torch_layout.generator_fields().mutex
    take, release = (
        ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t)(system.c_function(name))
        for name in (system.LOCK_MUTEX, system.UNLOCK_MUTEX)
    )
    drawn = array.array("f", [0])
    tensor = torch.frombuffer(drawn, dtype=torch.float32)
    take(mutex)
    threading.Thread(
        target=lambda: (tensor.uniform_(1, 2, generator=generator), done.set())
    ).start()
    has_waited = not done.wait(0.1) and drawn[0] == 0
    release(mutex)
    assert has_waited and done.wait(60) and drawn[0] >= 1
