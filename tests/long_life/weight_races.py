"""Races on weights. They run in a process of their own, since they would fail by crashing.

python weight_races.py SECONDS [SEED [RACE ...]]
"""

import copy
import faulthandler
import gc
import os
import random
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.testing import assert_close

from eagertrace import trace


def in_threads(*functions):
    def run(function):
        try:
            with torch.no_grad():
                function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    threads = [threading.Thread(target=run, args=[function]) for function in functions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def close(actual, expected):
    assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def cold_start(is_on, folder, seed):
    """Threads start to serve a model that was just loaded, and one runs it plainly."""
    torch.save(nn.Sequential(*(nn.Linear(3000, 3000) for _ in range(3))), folder / "model.pt")

    def serve(function, number):
        time.sleep(number * 0.02)
        for _ in range(4):
            function(torch.ones(4 + 60 * number, 3000))

    while is_on():
        model = torch.load(folder / "model.pt", weights_only=False)
        functions = [trace(model)] * 4 + [model]
        in_threads(*(lambda f=f, n=n: serve(f, n % 4) for n, f in enumerate(functions)))


def shared_lstm(is_on, folder, seed):
    """Torch's LSTM asks for pointers to write through, though it only reads."""
    torch.set_num_threads(1)
    model, x = nn.LSTM(8, 8, num_layers=2).eval(), torch.randn(2, 2, 8)
    traced = trace(model)
    while is_on():
        for _ in range(8):
            traced(x)
        gate = threading.Barrier(2)
        in_threads(*[lambda gate=gate: (gate.wait(), model(x))] * 2)


def loading_while_serving(is_on, folder, seed):
    """Whatever a call saw of a load under way, the calls after it see all of it."""
    layer, gain, x = nn.Linear(1024, 1024), nn.Linear(1024, 1), torch.randn(4, 1024)
    model = nn.ModuleList([layer, gain])
    states = [nn.ModuleList([nn.Linear(1024, 1024), nn.Linear(1024, 1)]).state_dict() for _ in "ab"]

    def function(x):
        return layer(x) * (30 * gain.weight).exp()

    traced, stop = trace(function), threading.Event()

    def serve():
        while not stop.is_set():
            traced(x)

    def load():
        time.sleep(0.005)
        model.load_state_dict(states[0])
        stop.set()

    while is_on():
        stop.clear()
        states.reverse()
        in_threads(serve, load)
        close(traced(x), function(x))
    assert traced.stats.replays


class Network(nn.Module):
    """It has a weight for each way of reading one."""

    def __init__(self):
        super().__init__()
        layers = [nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()]
        layers += [nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 3, groups=32), nn.Flatten()]
        self.body = nn.Sequential(*layers, nn.Linear(32 * 36, 300), nn.Tanh())
        self.head = nn.Parameter(torch.randn(300, 260) / 17)
        self.log_gain = nn.Parameter(torch.randn(260) / 4)

    def forward(self, x):
        return self.body(x) @ self.head * self.log_gain.exp()


class Served:
    """A model that threads share. Its lock is for changing it, and not for serving it."""

    def __init__(self, model):
        self.model, self.lock = model.eval(), threading.Lock()
        self.traced = trace(model)


def everything(is_on, folder, seed):
    """Threads load, train, serve, fork and drop models at once."""
    checkpoints = [folder / f"{number}.pt" for number in range(3)]
    for path in checkpoints:
        torch.save(Network().state_dict(), path)
    models, inputs = [Served(Network()) for _ in range(2)], torch.randn(3, 3, 8, 8)

    def images(pick):
        return inputs[: pick.choice([1, 3])]

    def serve(served, pick):
        for _ in range(5):
            served.traced(images(pick))
        served.model(images(pick))

    def check(served, pick):
        with served.lock:
            close(served.traced(x := images(pick)), served.model(x))

    def load(served, pick):
        state = torch.load(pick.choice(checkpoints), mmap=pick.random() < 0.5)
        with served.lock:
            served.model.load_state_dict(state, assign=pick.random() < 0.2)

    def poke(served, pick):
        with served.lock:
            weight = pick.choice(list(served.model.parameters()))
            weight.detach().numpy().flat[pick.randrange(weight.numel())] = pick.uniform(-1, 1)

    def train(served, pick):
        with served.lock, torch.enable_grad():
            optimizer = torch.optim.SGD(served.model.parameters(), 1e-3, fused=pick.random() < 0.5)
            pick.choice([served.model, served.traced])(images(pick)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    def drop(served, pick):
        with served.lock:
            fresh = Served(copy.deepcopy(served.model))
        models[pick.randrange(len(models))] = fresh
        gc.collect()

    def fork(served, pick):
        with served.lock:
            if not (child := os.fork()):
                signal.alarm(300)  # Ends a child that hangs.
                torch.set_num_threads(1)
                for _ in range(3):
                    close(served.traced(x := images(pick)), served.model(x))
                os._exit(0)
        assert os.waitpid(child, 0)[1] == 0

    actions = {serve: 40, check: 40, load: 6, poke: 8, train: 5, drop: 0.5}
    actions |= {fork: 1} if hasattr(os, "fork") else {}

    def work(number):
        pick = random.Random(seed * 100 + number)
        first = [list(actions)[(2 * number + i) % len(actions)] for i in range(2)]
        while first or is_on():
            action = first.pop() if first else pick.choices(*zip(*actions.items()))[0]
            action(pick.choice(models), pick)

    sys.setswitchinterval(1e-4)
    in_threads(*(lambda number=number: work(number) for number in range(4)))
    for served in models:
        for _ in range(40):
            check(served, random)
        assert served.traced.stats.replays, served.traced.explain()


RACES = {
    each.__name__: each for each in (cold_start, shared_lstm, loading_while_serving, everything)
}


def race(name, seconds, seed):
    print(name, file=sys.stderr)
    torch.manual_seed(int(seed))
    ends = []

    def is_on():
        """The clock starts when it is first asked, so there is always one round."""
        if not ends:
            ends.append(time.monotonic() + float(seconds))
        return time.monotonic() < ends[0]

    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        RACES[name](is_on, Path(folder), int(seed))


def main(seconds, seed=0, *names):
    faulthandler.enable()
    warnings.simplefilter("ignore", DeprecationWarning)  # Of forking with threads.
    threads = torch.get_num_threads()
    for name in names or RACES:
        torch.set_num_threads(threads)
        race(name, seconds, seed)


if __name__ == "__main__":
    main(*sys.argv[1:])
