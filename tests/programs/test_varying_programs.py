"""Random programs whose sizes vary. `EXAMPLES=5000 pytest tests/programs` searches for longer."""

import dataclasses
import os
import random
import re
import warnings

import random_programs as fixed
import torch
from fences import fenced_allocations, fenced_copies, team_of
from observing import assert_agree, observe
from sweeping import stop_capturing

import eagertrace as et
from eagertrace.tracing.watch.listener import BUG

EXAMPLES = int(os.environ.get("EXAMPLES", "0"))
FIRST_SEED = int(os.environ.get("SEED", random.randrange(1 << 30) if EXAMPLES else 0))
# Each S in a step becomes one of these. The last ones are known only once the graph runs.
SIZES = """
    X.shape[D] | Y.shape[-1] | len(Z) | X.shape[D] // 2 | X.shape[D] - 1 | X.shape[E] + 2
    Y.numel() % 5 | -len(Y) | min(len(Y), 4) | (X.shape[D] + 2) // 3 | X.shape[D] - Y.shape[-1]
    -(X.shape[E] // 2) | 2 * len(Y) | 5 | int((Y > 0).sum()) % 4 | len(Y[Y > 0])
"""
SIZED = """
    X[:S] | X[S:] | X[..., S:S] | X[..., :S] | X[S] | X[S::2] | X.narrow(D, S, 2) | X.select(D, S)
    X.reshape(S, -1) | X.flatten()[S:] | X.split(S, D)[I] | X.tensor_split(2, D)[I] | X + S | X * S
    X.chunk(3, D)[I] | X.roll(S, D) | X.tril(S) | F.pad(X, (S, 1)) | X.unfold(D, S, 1)
    X[:S].add_(1) | X.repeat(S, 1) | X[..., None].expand(*X.shape, abs(S)) | X.new_full((S, 2), S)
    X[:S].copy_(Y[:S]) | X * torch.arange(S)[:, None] | torch.cat([X[S:], X[:S]])
    X[:, :S].contiguous().add_(1) | X if S > 3 else -X | X[1:] if S % 2 else X
    X[..., :S] @ Y[:S] + 0 | X[S].mul_(2) | X.flatten()[: S * 2].view(-1, 2) | X.diagonal(S, D, E)
    X[..., S:] - X[..., :-S] | X * (S / 4) | X.as_strided([S, 2], [1, 1])
    X.index_select(D, torch.arange(S)) | X @ torch.eye(X.shape[-1], S) + 0
"""
LENGTHS = [2, 3, 4, 5, 6, 7, 8, 9, 15, 16, 17, 31, 33, 65]


def _table(text):
    return [each.strip() for each in re.split(r" \| |\n", text.strip())]


def _step(chance):
    tables = [(SIZED, 0, 0)] * 4 + [(fixed.SMOOTH, 0, 0)] * 3 + [(fixed.VIEWS, 0, 0)]
    tables += [(fixed.WRITES, 0, 0), (fixed.SHARP, 0, 1), (fixed.SHARP, 0, 1)]
    tables += [(fixed.ROUNDING, 1, 0), (fixed.SHARP_AND_ROUNDING, 1, 1)]
    table, rounds, is_sharp = chance.choice(tables)
    text = chance.choice(_table(table))
    text = re.sub(r"\bS\b", lambda _: f"({chance.choice(_table(SIZES))})", text)
    return fixed.Step(text, bool(rounds), bool(is_sharp) or ">" in text)


def _sizes(chance):
    """For each call. Two are recorded, and the last ones have a dimension of 1 and of 0."""
    calls = [[chance.choice(LENGTHS[:4]), *chance.choices(LENGTHS, k=2)] for _ in range(9)]
    calls[1] = [size + chance.choice([1, 2, 4]) for size in calls[0]]
    calls[-2][chance.randrange(3)], calls[-1][chance.randrange(3)] = 1, 0
    is_square, is_fixed = chance.random() < 0.3, chance.random() < 0.3
    for sizes in calls:
        sizes[2] = calls[0][2] if is_fixed else sizes[2]
        sizes[1] = sizes[2] if is_square else sizes[1]
    return calls


def write(seed):
    chance = random.Random(seed)
    calls = [
        fixed._operands(random.Random(seed), sizes, random.Random(seed + n))
        for n, sizes in enumerate(_sizes(chance))
    ]
    has_gradient = calls[0][0].is_floating_point() and chance.random() < 0.3
    for tensors in calls:
        tensors[0] = tensors[0].detach().requires_grad_(has_gradient)
    writer = fixed._Writer(calls)
    with warnings.catch_warnings(action="ignore"):
        for _ in range(chance.randrange(3, 12)):
            writer.add(_step(chance), chance)
    made = writer.names[len(fixed.NAMES) :]
    returned = [name for name in made[:-1] if chance.random() < 0.4] + made[-1:]
    lines = [*writer.lines, f"return [{', '.join(f'{name}.detach()' for name in returned)}]"]
    return fixed.Program("\n    ".join(["def program(a, b, c, weight):", *lines]), calls)


def check(program):
    """Gives how many calls at other sizes than the recorded ones were replayed."""
    plain = program.define(None)
    traced = et.trace(plain)
    for turn, tensors in enumerate(program.calls):
        if traced.stats.captures > 2 or (turn > 2 and traced.stats.replays):
            stop_capturing(traced)
        expected, actual = (
            observe(each, fenced_copies(tensors, at_start=turn % 2), copy=False)
            for each in (plain, traced)
        )
        try:
            assert not any(BUG in text for text in actual.refusals), actual.refusals
            assert_agree(actual, expected, zeros=True, precision=torch.float32)
        except AssertionError as fault:
            failing = dataclasses.replace(program, calls=[tensors])
            raise AssertionError(f"call {turn}: {fault}{failing}") from None
    return traced.stats.replays


def test_general_graphs_agree_with_eager():
    served = []
    with fenced_allocations():
        for seed in range(FIRST_SEED, FIRST_SEED + (EXAMPLES or 10)):
            print(f"SEED={seed}")
            with team_of(1 + seed % 3):
                served.append(check(write(seed)))
    assert sum(count >= 2 for count in served) > len(served) / 2
