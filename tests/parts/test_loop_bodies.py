"""The bodies of loops are parts, and outlining them changes nothing."""

import contextlib
import importlib
import itertools
import time
import warnings

import pytest
import torch
from harness import assert_same
from torch import nn

import eagertrace as et
from eagertrace.tracing.parts.loops import outline

total = 0


def plain(n):
    a, b = 0, 1
    for _ in range(n):
        c = a + b
        a, b = b, c
    return a


def exits(n):
    found = []
    for i in range(9):
        if i == 1:
            continue
        if i == n:
            break
        if i + n == 9:
            return found, "early"
        found.append(i)
    else:
        return "all"
    return found, i


def nested(n):
    rows = []
    while len(rows) < n:
        row = 0
        for j in range(4):
            if j == n:
                break
            if len(rows) + j == 6:
                return rows, row
            row += j
        else:
            rows.append(-row)
            continue
        rows.append(row)
    return rows


def set_in_some_rounds(n):
    for i in range(n):
        if i == 2:
            late = i
        if i > 2:
            late += i
    return late


def left_by_an_error(n):
    before = after = 0
    with contextlib.suppress(ZeroDivisionError):
        for i in range(4):
            before += 1
            1 / (n - i)
            after += 1
    return before, after


def comprehensions(n):
    x = [1]
    for i in range(n):
        x = [x + i for x in x] + [(last := i) for _ in x[:1]]
    return x, n and last


def declared(n):
    global total
    total = 0
    for i in range(n):
        total += i
    return total


def enclosing():
    calls = 0

    def counting(n):
        nonlocal calls
        calls = 0
        while calls < n:
            calls += 2
        return calls

    return counting


def closure_reads_the_state(n):
    def peek():
        return x

    x, seen = 0, []
    for _ in range(n):
        x += 2
        seen.append(peek())
    return seen


def closure_leaves_the_body(n):
    later = []
    for i in range(n):
        later.append(lambda: i)  # noqa: B023
    return [each() for each in later]


def closure_writes(n):
    def bump():
        nonlocal x
        x += 1

    x, seen = 0, []
    for _ in range(n):
        bump()
        seen.append(x)
    return seen


def reads_its_frame(n):
    for i in range(n):
        square = i * i
    return sorted(locals().items())


class Private:
    __step = 2

    def count(self):
        for _ in range(2):
            found = self.__step
        return found


def outcome(function, n):
    try:
        return function(n)
    except NameError as error:
        return repr(error)


@pytest.mark.parametrize(
    "function",
    [plain, exits, nested, set_in_some_rounds, left_by_an_error, comprehensions, declared],
)
def test_an_outlined_function_does_the_same(function):
    outlined, bodies = outline(function.__code__, function)
    for switches in itertools.product([False, True], repeat=len(bodies)):
        for body, is_on in zip(bodies, switches):
            body.switch.cell_contents = body.function if is_on else None
        for n in range(10):
            assert outcome(outlined, n) == outcome(function, n)


def test_a_body_shares_the_cells_of_its_function():
    counting = enclosing()
    outlined, (body,) = outline(counting.__code__, counting)
    body.switch.cell_contents = body.function
    assert outlined(5) == counting.__closure__[0].cell_contents == 6


def test_a_body_takes_only_what_it_needs():
    _, (body,) = outline(plain.__code__, plain)
    assert body.function(2, 3) == ("continue", None, 3, 5)


@pytest.mark.parametrize(
    "function",
    [
        closure_reads_the_state,
        closure_leaves_the_body,
        closure_writes,
        reads_its_frame,
        Private.count,
    ],
)
def test_a_loop_stays_where_something_could_tell(function):
    assert outline(function.__code__, function) is None


def test_a_source_that_has_been_edited_is_not_used(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    text = "def double(x):\n    for _ in range(3):\n        x = x * 2\n    return x\n"
    (tmp_path / "edited_since.py").write_text(text)
    double = importlib.import_module("edited_since").double
    (tmp_path / "edited_since.py").write_text(text.replace("2", "5"))
    assert outline(double.__code__, double) is None


def test_the_body_of_a_loop_whose_length_changes_replays_whole():
    table, head = nn.Embedding(9, 8), nn.Linear(8, 9)

    @torch.no_grad()
    def write(text, count, temperature):
        for _ in range(count):
            hidden = table(text[:, -6:]).mean(1).tanh()
            chances = (head(hidden) / temperature).softmax(-1)
            text = torch.cat([text, torch.multinomial(chances, 1)], 1)
        return text

    traced = et.trace(write)
    with pytest.warns(et.TraceWarning, match="needs count to be a constant"):
        for call in range(8):
            args = torch.ones(1, 2 + call, dtype=torch.long), 60 + call, 1 + call / 8
            before = traced.stats.part_replays
            torch.manual_seed(call)
            expected = write(*args)
            torch.manual_seed(call)
            assert_same(traced(*args), expected)
    assert traced.stats.captures == 2 and traced.stats.part_replays - before == 67
    assert "the body of a loop in " in traced.explain()


def test_a_loop_without_tensor_work_is_switched_off_again():
    def mixed(x):
        time.perf_counter()
        count = 0
        for n in range(20):
            count += n
        for _ in range(3):
            x = (x / count).sin().tanh() * 2 + 1
        return x

    traced = et.trace(mixed)
    with warnings.catch_warnings(action="ignore"):
        for x in torch.randn(8, 3):
            assert_same(traced(x), mixed(x))
    switches = [x.switch[0] for x in traced._cache.parts.callees.values() if x.switch]
    assert [switch.cell_contents is not None for switch in switches] == [False, True]
    assert traced.stats.part_replays >= 9
