import contextlib
import os

import imitated_avx512
import other_targets
import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="for the contract and the op samples")
    parser.addoption("--also-compile-for", help="a target of other_targets.py, for every graph")
    parser.addoption("--imitate-avx512", action="store_true", help="on a processor with AVX2")


def pytest_configure(config):
    """Workers and child processes share one cache of compiled code, and it is not the user's."""
    os.environ["EAGERTRACE_CACHE"] = str(config.rootpath / "build" / "test-cache")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _flags_can_be_set(monkeypatch):
    """Importing torch's samples forbids setting a backend's flags, as users do."""
    monkeypatch.setattr(torch.backends.m, "__allow_nonbracketed_mutation_flag", True)


@pytest.fixture
def on_device(request):
    """Make the chosen device the default one."""
    device = request.config.getoption("device")
    torch.set_default_device(None if device == "cpu" else device)
    yield
    torch.set_default_device(None)


@pytest.fixture(scope="session")
def _listings():
    yield (listings := other_targets.Listings())
    if listings:
        print(f"\n{len(listings)} modules were compiled for the other target.")


@pytest.fixture(autouse=True)
def _other_target(request, _listings):
    name = request.config.getoption("also_compile_for")
    if name:  # Only the compiling is tested then.
        reason = "a test that counts plans sees those of both targets"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))
    with other_targets.also_compiling_for(name, _listings) if name else contextlib.nullcontext():
        yield


@pytest.fixture
def avx512():
    with imitated_avx512.imitating_avx512():
        yield


@pytest.fixture(autouse=True)
def _avx512_throughout(request):
    if request.config.getoption("imitate_avx512"):
        request.getfixturevalue("avx512")
