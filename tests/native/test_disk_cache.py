"""Compiled code is kept on disk, and whatever happens to it there costs only time."""

import ctypes
import errno
import hashlib
import itertools
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from eagertrace.__main__ import main
from eagertrace.graph.codegen.llvm import disk_cache, jit, object_code
from eagertrace.graph.codegen.llvm import keys as cache_keys
from eagertrace.graph.codegen.llvm.builder import Module
from eagertrace.graph.codegen.llvm.disk_cache import DiskCache
from eagertrace.graph.codegen.llvm.values import I8, I64, pointer
from eagertrace.ops.private import permissions

on_posix = pytest.mark.skipif(os.name != "posix", reason="it needs Unix's files and signals")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EAGERTRACE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def returning(number):
    return lambda module: module.function("answer", [], I64).ret(number)


def answer(code):
    return ctypes.CFUNCTYPE(ctypes.c_int64)(code.address("answer"))()


def is_compiled_again(number=7):
    """Ask for code as a new process would, and check that it works."""
    with mock.patch.object(object_code, "_compile", wraps=object_code._compile) as compiling:
        assert answer(jit.compile(object(), returning(number))) == number
    return compiling.called


def files(folder):
    return sorted(path for path in folder.rglob("*") if not path.is_dir())


def key(number):
    return hashlib.sha256(str(number).encode()).digest()


JOB = """
import sys, torch, eagertrace as et
from eagertrace.graph.codegen.llvm import object_code
compiled, compile = [], object_code._compile
object_code._compile = lambda *args: compiled.append(None) or compile(*args)
torch.manual_seed(int(sys.argv[1]))
nn = torch.nn
net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Dropout(), nn.Flatten(), nn.Linear(512, 5))
traced, x = et.trace(net.requires_grad_(False), strict=True), torch.randn(2, 3, 10, 10)
for seed in range(3):
    results = [(torch.manual_seed(seed), run(x))[1] for run in (traced, net)]
    torch.testing.assert_close(*results)
traced.graph.profile(x)
print(len(compiled))
"""


def test_a_second_process_compiles_nothing(folder):
    """So no address of the first, and none of its weights, is in the code."""

    def job(seed):
        variables = os.environ | {"EAGERTRACE_PRINT": "program,llvm", "PYTHONHASHSEED": seed}
        command = [sys.executable, "-c", JOB, seed]
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    first, second = job("1"), job("2")
    assert first.returncode == second.returncode == 0, first.stderr[-2000:] + second.stderr[-2000:]
    assert int(first.stdout) == len(files(folder)) > 5
    assert int(second.stdout) == 0
    assert "# program" in first.stderr and "@eagertrace.microkernel" in first.stderr
    assert first.stderr == second.stderr


def test_a_second_process_finds_its_kernels_by_their_manifests(folder):
    """So no recipe's key depends on an address, or on the order of a set."""
    program = JOB.replace("object_code._compile", "object_code.cache_key")  # Once for each text.
    counts = []
    for seed in "12":
        variables = os.environ | {"PYTHONHASHSEED": seed}
        counts.append(
            int(subprocess.check_output([sys.executable, "-c", program, seed], env=variables))
        )
    assert counts[0] > 8 and counts[1] <= 4  # Those that import addresses, such as the driver.


def test_an_address_cannot_be_written_into_code():
    with pytest.raises(TypeError, match="an address cannot be a constant"):
        Module(jit.target()).function("f", []).constant(4096, pointer(I8))


def test_cached_code_is_linked_anew(folder):
    for number in (5, 6):
        word = ctypes.c_int64(number)

        def define(module, word=word):
            b = module.function("answer", [], I64)
            b.ret(b.imported("word", ctypes.addressof(word)).to(pointer(I64))[0])

        assert answer(jit.compile(object(), define)) == number
    assert len(files(folder)) == 1


def test_the_key_covers_all_that_shapes_the_code(monkeypatch):
    host = jit.target()
    keys = [object_code.cache_key(text, host) for text in "ab"]
    for field in ("triple", "cpu", "features"):
        keys.append(object_code.cache_key("a", host._replace(**{field: "other"})))
    monkeypatch.setattr(cache_keys, "_versions", cache_keys._versions.__wrapped__)
    for name, other in {
        "importlib.metadata.version": lambda name: "9",
        "llvmlite.__version__": "9",
        "llvmlite.binding.llvm_version_info": (9,),
        "torch.__version__": "9",
        f"{object_code.__name__}._PASSES": (),
    }.items():
        with mock.patch(name, other):
            keys.append(object_code.cache_key("a", host))
    assert len(set(keys)) == len(keys)


DAMAGE = {
    "empty": lambda data, other: b"",
    "cut short": lambda data, other: data[:-1],
    "longer": lambda data, other: data + b"\0",
    "zeros": lambda data, other: bytes(len(data)),
    "one bit": lambda data, other: data[:100] + bytes([data[100] ^ 1]) + data[101:],
    "another entry": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_replaced(damage, folder):
    assert is_compiled_again(7) and is_compiled_again(8) and not is_compiled_again(7)
    for entry, contents in zip(
        files(folder), itertools.permutations([path.read_bytes() for path in files(folder)])
    ):
        entry.write_bytes(DAMAGE[damage](*contents))
    assert is_compiled_again(7) and not is_compiled_again(7)


@on_posix
@pytest.mark.parametrize("kind", ["mkdir", "mkfifo"])
def test_an_entry_that_is_no_file_is_passed_over(kind, folder):
    is_compiled_again()
    (entry,) = files(folder)
    entry.unlink()
    getattr(os, kind)(entry)
    assert is_compiled_again()


@on_posix
def test_it_is_private_whatever_the_umask(folder):
    before = os.umask(0)
    try:
        is_compiled_again()
    finally:
        os.umask(before)
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.rglob("*")))


@on_posix
@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_folder_that_others_can_write_to_is_not_used(mode, folder, capsys):
    is_compiled_again(7)
    folder.chmod(mode)
    assert is_compiled_again(7) and is_compiled_again(8) and len(files(folder)) == 1
    main(["cache"])
    assert "It is not used, because other users can write to it." in capsys.readouterr().out


@on_posix
def test_another_users_folder_and_an_open_entry_are_not_read(folder):
    is_compiled_again()
    with mock.patch("os.geteuid", return_value=os.geteuid() + 1):
        assert is_compiled_again()
    files(folder)[0].chmod(0o666)
    assert is_compiled_again() and not is_compiled_again()


@pytest.mark.parametrize(
    ("descriptor", "writers"),
    [
        ("O:BAD:P(A;OICI;FA;;;SY)(A;OICI;FA;;;S-1-5-21-7)", {"BA", "SY", "S-1-5-21-7"}),
        ("O:SYD:(A;;0x1200a9;;;BU)(A;OICIIO;GXGR;;;BU)(D;;FA;;;WD)", {"SY"}),
        ("O:SYD:AI(A;ID;0x1301bf;;;AU)(A;CIID;DCLCRPCR;;;BU)", {"SY", "AU", "BU"}),
        ("O:SYD:NO_ACCESS_CONTROL", {"everyone"}),
        ("", {"everyone"}),
    ],
)
def test_who_can_write_under_windows(descriptor, writers):
    assert permissions.writers(descriptor) == writers


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
@pytest.mark.parametrize("call", ["os.mkdir", "os.open", "pathlib.Path.replace", "os.utime"])
def test_a_full_or_read_only_disk_costs_only_time(call, number, folder):
    with mock.patch(call, side_effect=OSError(number, os.strerror(number))):
        assert is_compiled_again()
        assert is_compiled_again() == (call != "os.utime")
    assert not [path for path in files(folder) if path.suffix != ".code"]


def test_a_file_in_the_place_of_the_folder_is_left_alone(folder):
    folder.write_text("mine")
    assert is_compiled_again() and is_compiled_again() and folder.read_text() == "mine"


def test_an_empty_name_turns_it_off(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EAGERTRACE_CACHE", "")
    assert is_compiled_again() and is_compiled_again() and not files(tmp_path)
    assert main(["cache", "--clear"]) == 0 and "There is no cache" in capsys.readouterr().out


def test_the_default_is_among_the_users_caches(tmp_path, monkeypatch):
    monkeypatch.delenv("EAGERTRACE_CACHE")
    for name in ("HOME", "XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(name, str(tmp_path))
    assert is_compiled_again()
    assert files(tmp_path)[0].parents[1].name == "eagertrace"


def test_its_size_is_bounded_and_what_is_in_use_stays(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 256 * 3 * 4096)
    disk, keys = DiskCache(folder), [b"\0" + key(number)[1:] for number in range(6)]
    for time, each in enumerate(keys):
        disk.write(each, b"code")
        os.utime(disk._entry(each), (time, time))
        assert disk.read(keys[0])
    assert [each for each in keys if disk.read(each)] == [keys[0], *keys[-2:]]
    for number in range(2000):
        disk.write(key(number), bytes(number * 4))
    assert sum(path.stat().st_size for path in files(folder)) <= disk_cache.MOST_BYTES


def test_the_command_shows_and_clears_only_its_own_files(folder, capsys):
    is_compiled_again(7), is_compiled_again(8)
    others = [files(folder)[0].with_name("f" * 62), folder / "notes.code"]
    for path in others:
        path.write_text("mine")
    assert main(["cache"]) == main(["cache", "--clear"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"{folder}: {count} files, 0.0 of 128 MiB" for count in (2, 0)
    ]
    assert files(folder) == others


@on_posix
@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_write_at_once_and_are_killed(folder):
    disk = DiskCache(folder)

    def churn(last):
        for turn in range(last):
            disk.write(key(turn % 5), key(turn % 5) * 1000)
            if disk.read(key(turn % 5)) not in (None, key(turn % 5) * 1000):
                return
            if turn % 20 == 0:
                disk.clear()
        with mock.patch("pathlib.Path.replace", lambda *_: os.kill(os.getpid(), 9)):
            disk.write(key(9), b"code")

    children = []
    for last in range(50, 54):
        if (child := os.fork()) == 0:
            try:
                churn(last)
            finally:
                os._exit(1)
        children.append(child)
    assert [os.waitpid(child, 0)[1] for child in children] == [9] * 4
    assert disk.read(key(9)) is None and ".draft" in {path.suffix for path in files(folder)}
    disk.clear()
    assert not files(folder)


@pytest.fixture
def four_threads(monkeypatch):
    monkeypatch.setenv("EAGERTRACE_CACHE", "")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)


def answers(count):
    specs = [object() for _ in range(count)]
    codes = jit.compile_all({spec: returning(number) for number, spec in enumerate(specs)})
    return [answer(codes[spec]) for spec in specs]


def test_modules_are_compiled_side_by_side(four_threads, monkeypatch):
    meeting, compile = threading.Barrier(4), object_code._compile
    monkeypatch.setattr(object_code, "_compile", lambda *x: (meeting.wait(60), compile(*x))[1])
    before = threading.active_count()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(answers, [12, 12])) == [list(range(12))] * 2
    assert threading.active_count() == before


def test_an_error_in_a_helper_thread_reaches_the_caller(four_threads):
    definitions = {object(): returning(number) for number in range(8)}
    definitions[object()] = lambda module: module.function("wrong", []).do("nonsense")
    with pytest.raises(RuntimeError, match="LLVM IR parsing error"):
        jit.compile_all(definitions)


def test_it_compiles_where_no_thread_can_start(four_threads):
    with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError):
        assert answers(5) == list(range(5))
