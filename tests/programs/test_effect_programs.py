"""Random programs with effects, failures and obstacles between their ops.

`EXAMPLES=2000 pytest tests/programs/test_effect_programs.py` searches for longer.
"""

import collections
import contextlib
import io
import os
import random
import time
import warnings

import numpy as np
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from random_programs import SEEDS, STEPS, copied, write

from eagertrace import trace

EXAMPLES = int(os.environ.get("EXAMPLES", "0"))
CALLS = 15
# `dial` holds two small integers, which differ from call to call.
EFFECTS = [
    "books['count'] += 1",
    "books['sum'] += dial.sum().item() * 0.5",
    "books['best'] = max(books['best'], dial[0].item())",
    "books['last'] = dial * 2",
    "history.append(dial[1].item())",
    "history.append((len(history), random.random()))",
    "history.extend([books['count'], np.random.rand()])",
    "recent.append(dial + books['count'])",
    "print('at', books['count'], f'{dial.float().mean().item():.2f}')",
    "total.add_(dial.sum())",
    "total.mul_(0.5).add_(torch.rand(()))",
    "total.add_(table[np.random.randint(0, 4, 3)].sum() * random.uniform(0, 1))",
    "dial.unsqueeze_(0).squeeze_(0)",
    "order = [0, 1, 2]; random.shuffle(order); total.add_(table[order][0])",
]
FAILURES = [
    "total.add_(table[dial].sum())",  # An index may be out of range.
    "total.add_(table.gather(0, dial).sum())",
    "books['ratio'] = 1 / dial[0].item()",
    "books['ratio'] = 1 // (books['count'] % 4)",
    "assert dial[1] != 2, 'two'",
    "if random.random() < 0.2: raise KeyError(len(history))",
    "if dial[0] > 1: history.append('large')",  # A check fails, and nothing raises.
    "if dial[0] == 3: time.perf_counter()",  # An obstacle on some calls.
]
INSERTIONS = st.lists(
    st.tuples(st.sampled_from(EFFECTS) | st.sampled_from(FAILURES), SEEDS), min_size=2, max_size=7
)


def with_insertions(program, insertions):
    lines = program.source.split("\n    ")[1:]
    for line, place in insertions:
        lines.insert(place % len(lines), line)
    return "\n    ".join(["def program(a, b, c, dial):", *lines])


def observe(source, program, decorator):
    """All that each call gives, raises and leaves behind, and the decorated program."""
    state = {"books": {"count": 0, "sum": 0.0, "best": 0}, "history": [], "total": torch.zeros(())}
    state |= {"recent": collections.deque(maxlen=3), "weight": copied(program.calls[0])[-1]}
    scope = {"torch": torch, "F": torch.nn.functional, "np": np, "random": random, "time": time}
    scope |= state | {"table": torch.arange(4.0), "__name__": "program"}
    exec(source, scope)
    function, dials, seen = decorator(scope["program"]), random.Random(0), []
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    for call in range(CALLS):
        *args, weight = copied(program.calls[call % len(program.calls)])
        state["weight"].copy_(weight)
        args.append(torch.tensor(dials.choices(range(5), [1, 4, 1, 1, 1], k=2)))
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                outcome = function(*args)
            except Exception as error:
                outcome = type(error).__name__, str(error)
        streams = torch.rand(1), np.random.rand(), random.random()
        seen.append(frozen([outcome, args, state, printed.getvalue(), streams]))
    return seen, function


def frozen(value):
    """Tensors and numbers for `assert_close`, in which a text is the key of a dict."""
    if isinstance(value, dict):
        return {key: frozen(each) for key, each in value.items()}
    if isinstance(value, list | tuple | collections.deque):
        return [frozen(each) for each in value]
    if isinstance(value, str):
        return {value: 0}
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def test_effects_and_failures_come_out_as_in_eager():
    replays = []

    @settings(
        max_examples=EXAMPLES or 20,
        derandomize=not EXAMPLES,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(SEEDS, st.lists(st.tuples(STEPS, SEEDS), min_size=2, max_size=6), INSERTIONS)
    def check(seed, steps, insertions):
        source = with_insertions(program := write(seed, steps), insertions)
        with warnings.catch_warnings(action="ignore"):
            expected, _ = observe(source, program, lambda function: function)
            actual, traced = observe(source, program, trace)
        options = {"rtol": 1e-3, "atol": 1e-3, "equal_nan": True}
        torch.testing.assert_close(actual, expected, **options, msg=lambda m: f"{m}\n{source}")
        replays.append(traced.stats.replays)

    check()
    # About half have an obstacle. Which are drawn also depends on the constants in loaded modules.
    assert sum(count > 0 for count in replays) > len(replays) / 4
