"""What a process shares: random streams, locks across a fork, and signal handlers."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import eagertrace as et
from eagertrace.graph.runtime.undo import Journal
from eagertrace.ops.streams import PrivateStreams

FULL = os.environ.get("EAGERTRACE_FULL") == "1"
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="This system has no fork.")


def run(source):
    head = "import os, signal, sys, threading, time, torch, eagertrace as et\n"
    command = [sys.executable, "-c", head + textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-1000:]


@pytest.fixture
def _frequent_switches():
    interval, threads = sys.getswitchinterval(), torch.get_num_threads()
    sys.setswitchinterval(1e-5), torch.set_num_threads(1)
    yield
    sys.setswitchinterval(interval), torch.set_num_threads(threads)


@pytest.mark.usefixtures("_frequent_switches")
def test_threads_draw_different_dropout_masks():
    """A race, between two threads that replay and one that is eager."""

    def dropped(x):
        return F.dropout(x, 0.5) * 2

    traced, x = et.trace(dropped), torch.ones(1 << 12)
    for _ in range(4):
        traced(x)

    def masks_of(function):
        return [function(x)[:256].numpy().tobytes() for _ in range(3000)]

    with ThreadPoolExecutor(3) as pool:
        masks = [mask for some in pool.map(masks_of, [traced, traced, dropped]) for mask in some]
    assert len(masks) == len(set(masks))


def drawing_in_another_thread(drawn):
    thread = threading.Thread(target=lambda: drawn.append(torch.rand(4).tolist()))
    thread.start(), thread.join()


def test_a_failed_replay_does_not_rewind_over_the_draws_of_another_thread():
    journal, drawn = Journal(), []
    journal.keep_stream(None, None)
    torch.rand(4)
    journal.note_draw(None, None)
    drawing_in_another_thread(drawn)
    assert journal.undo()
    assert drawn[0] not in torch.rand(2, 4).tolist()


DRAWS = [
    lambda: F.dropout(torch.ones(9), 0.5),
    lambda: F.rrelu(-torch.ones(3), training=True),
    lambda: (torch.rand(3), torch.randn_like(torch.ones(3)), torch.randint(2, 5, (3,))),
    lambda: (torch.randperm(4), torch.multinomial(torch.ones(4), 2), torch.poisson(torch.ones(2))),
    lambda: (torch.normal(torch.ones(2), 2.0), torch.normal(1.0, torch.ones(2))),
    lambda: (torch.ones(3).bernoulli(), torch.ones(3).bernoulli_(torch.ones(3) / 2)),
    lambda: torch.native_dropout(torch.ones(4), 0.5, True),
    lambda: torch.randint_like(torch.ones(3), torch.tensor(4)),
]


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("is_inference", [False, True])
def test_a_trial_run_neither_draws_from_the_stream_nor_rewinds_it(draw, is_inference):
    expected, drawn = torch.rand(2, 4).tolist(), []
    torch.manual_seed(0)
    with PrivateStreams(), torch.inference_mode(is_inference):
        draw()
        drawing_in_another_thread(drawn)
    assert [*drawn, torch.rand(4).tolist()] == expected


CHILD = """
def child_works():
    if not (child := os.fork()):
        signal.alarm(200)  # Ends a child that hangs.
        work = lambda: [f(torch.ones(4, 64)) for _ in range(3)]
        f = et.trace(lambda x: x.cos() * 2)
        work()
        f = et.trace(lambda x: x.exp() * 2)
        thread = threading.Thread(target=work)
        thread.start(), thread.join()
        os._exit(f.stats.replays != 2)
    return os.waitpid(child, 0)[1] == 0

torch.set_num_threads(1)
warm = et.trace(lambda x: x.sin() + 1)
[warm(torch.ones(8)) for _ in range(3)]
"""
HELD = """
import llvmlite.binding as llvm
from eagertrace.ops.private import system

def hold(lock, seconds):
    with lock:
        inside.set()
        time.sleep(seconds)

def recorded(x):
    inside.set()
    time.sleep(600)

@torch.library.custom_op("test::slow", mutates_args=())
def slow(x: torch.Tensor) -> torch.Tensor:
    return recorded(x)

jobs = [
    lambda: hold(llvm.ffi.lib._lock, 0.5),  # As while code is freed.
    lambda: [lock.acquire() for lock in list(system._locks)] and recorded(None),
]
for job in [lambda: et.trace(lambda x: slow(x))(torch.ones(1)), *jobs]:
    inside = threading.Event()
    threading.Thread(target=job, daemon=True).start()
    inside.wait()
    if not child_works():
        os._exit(1)
os._exit(0)
"""
CHURN = """
def churn():
    for i in range(10**9):
        f = et.trace(lambda x: (x ** (i % 5)).sin().softmax(i % 2) * i)
        [f(torch.ones(i % 17 + 1, 64)) for _ in range(3)]

threading.Thread(target=churn, daemon=True).start()
for _ in range(500):
    time.sleep(0.02)
    if not child_works():
        os._exit(1)
os._exit(0)
"""


@needs_fork
def test_a_forked_child_finds_no_lock_held_and_no_call_half_recorded():
    run(CHILD + HELD)


@needs_fork
@pytest.mark.skipif(not FULL, reason="A long race.")
def test_a_forked_child_can_compile_while_a_thread_drops_graphs():
    run(CHILD + CHURN)


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="Only POSIX chains handlers.")
def test_compiling_keeps_signal_handlers_that_c_installed():
    run("""
        import faulthandler, gc, tempfile
        log, handled = tempfile.TemporaryFile("w+"), []
        signal.signal(signal.SIGTERM, lambda *_: handled.append(1))
        faulthandler.register(signal.SIGTERM, file=log, chain=True)
        def dumps():
            before = os.fstat(log.fileno()).st_size
            signal.raise_signal(signal.SIGTERM)
            return os.fstat(log.fileno()).st_size > before
        assert dumps() and dumps()
        traced = et.trace(lambda x: x.sin() * 3)
        for _ in range(3):
            traced(torch.ones(3))
        assert dumps(), "compiling removed the handler"
        del traced
        gc.collect()
        assert dumps() and len(handled) == 4, "freeing the code removed the handler"
    """)


def test_a_simulated_host_without_fork():
    program = """
import os, torch
vars(os).pop("register_at_fork", None)
from eagertrace import trace
traced = trace(lambda x: x + 1, strict=True)
assert [traced(torch.ones(())).item() for _ in range(3)] == [2] * 3
"""
    subprocess.run([sys.executable, "-c", program], check=True)
