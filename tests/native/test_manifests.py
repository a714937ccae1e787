"""A kernel that was compiled before is found by its recipe, and only by the very same one."""

import functools
import os
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import eagertrace as et
from eagertrace.graph.codegen.cpu.panel_kernel import Source
from eagertrace.graph.codegen.kernel import Kernel
from eagertrace.graph.codegen.llvm import jit, keys, object_code
from eagertrace.graph.codegen.loops.fusion import Instruction
from eagertrace.graph.codegen.loops.nests import Chain, emit_loop
from eagertrace.graph.codegen.specs import define_kernel


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EAGERTRACE_CACHE", str(tmp_path))
    monkeypatch.setattr(keys, "_source_digest", lambda: b"source")  # It may be being edited.
    return tmp_path


def texts_written():
    """Trace a model with other weights as a new process would, and check its results."""
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Flatten(2), nn.Linear(64, 5), nn.Softmax(-1)
    model, x = nn.Sequential(*layers).requires_grad_(False), torch.randn(2, 3, 10, 10)
    with (
        mock.patch.object(jit, "_compiled", weakref.WeakValueDictionary()),
        mock.patch.object(object_code, "object_code", wraps=object_code.object_code) as building,
    ):
        traced = et.trace(model, strict=True)
        for _ in range(2):
            torch.testing.assert_close(traced(x), model(x))
    assert "native:" in traced.explain()
    return sum(len(call.args[0]) for call in building.call_args_list)


def test_no_text_is_written_again_until_an_entry_is_lost(folder):
    assert texts_written() > 3 and not texts_written()
    entries = [path for path in folder.rglob("*.code") if b"launch" not in path.read_bytes()]
    manifests = [path for path in entries if path.read_bytes()[32:33] == b"["]
    for lost in (manifests, set(entries) - set(manifests)):
        for path in lost:
            path.write_bytes(path.read_bytes()[:-1])
        assert texts_written() and not texts_written()


def test_a_kernel_is_not_linked_without_the_function_that_it_calls(folder):
    texts_written()
    callees = [path for path in folder.rglob("*.code") if b'["shared"]' in path.read_bytes()]
    assert callees
    for path in callees:
        path.unlink()
    assert texts_written() and not texts_written()


def key(*spec, emit=emit_loop):
    return keys.recipe_key(functools.partial(define_kernel, Kernel(emit, spec)), b"")


def test_recipes_that_differ_in_anything_have_other_keys():
    load = Instruction("load", torch.float32, ())
    specs = [1, 1.0, True, "1", 0.0, -0.0, None, (1,), ((1,),), (1, 1), "1, 1", *Source]
    specs += [torch.float32, load, tuple(load), Chain(), Chain((load,)), define_kernel, emit_loop]
    found = [*map(key, specs), key(1, emit=define_kernel)]
    assert None not in found and len(set(found)) == len(found)


@pytest.mark.parametrize("spec", [object(), lambda: 1, texts_written, torch.ones(1), [1]])
def test_a_recipe_with_anything_but_our_own_plain_data_has_no_key(spec):
    assert key((spec,)) is None


def test_the_surroundings_cover_the_host_the_versions_and_the_source():
    host = jit.target()
    found = [keys.surroundings_of(host), keys.surroundings_of(host._replace(features="+other"))]
    for owner, name, other in [
        (jit.Target, "cache_bytes", 1),
        (torch.cpu, "get_capabilities", dict),
        (keys, "_versions", tuple),
        (keys, "_source_digest", lambda: b"edited"),
    ]:
        with mock.patch.object(owner, name, other):
            found.append(keys.surroundings_of(host))
    assert None not in found and len(set(found)) == len(found)


def test_source_counts_only_if_it_is_older_than_the_import(tmp_path, monkeypatch):
    monkeypatch.undo()
    digest, source = keys._source_digest.__wrapped__, tmp_path / "kernel.py"
    monkeypatch.setattr("eagertrace.graph.__path__", [str(tmp_path)])
    monkeypatch.setattr("eagertrace.ops.__path__", [str(tmp_path)])
    assert digest() is None  # As in a frozen program.
    found = set()
    for text in ("one", "two"):
        source.write_text(text)
        monkeypatch.setattr(keys, "_IMPORTED_AT", os.stat(source).st_ctime_ns + 10**10)
        found.add(digest())
    assert len(found - {None}) == 2
    monkeypatch.setattr(keys, "_IMPORTED_AT", 0)
    assert digest() is None
