"""Whatever Python does with a number that varies, it is followed or pinned, and never goes stale.

In each line, `x` has `n` rows, `k` is an int, `r` a float and `s` a string, and all of them vary.
"""

import collections
import dataclasses
import enum
import importlib
import math
import os
import random
import re
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import assert_same
from sweeping import stop_capturing

from eagertrace import trace
from eagertrace.tracing.watch.listener import BUG

MODULES = """
    bisect copy fractions functools heapq itertools json operator statistics struct sys
"""
NAMES = {name: importlib.import_module(name) for name in MODULES.split()}
NAMES |= {"np": np, "F": torch.nn.functional}
importlib.import_module("torch.fx.experimental.symbolic_shapes")  # Autograd would, in a call.
FULL = "EAGERTRACE_FULL" in os.environ
HALF, MEAN = 0.5, "mean"
CALLS = [
    (6, 2, 0.25, "sum"),
    (7, 3, HALF, MEAN),
    (9, 5, 0.75, "none"),
    (4, 4, 1.5, "max"),
    (8, 1, 2.0, "a"),
    (12, 7, 0.125, "sum"),
    (5, 0, -0.0, ""),
    (3, -2, -1.25, "5"),
    (2, 300, math.nan, MEAN),
    (1, 2, math.inf, "max"),
    (0, 3, 1e300, "sum"),
]
Pair = collections.namedtuple("Pair", "first second")
Level = enum.Enum("Level", {f"L{n}": n for n in range(8)})


class Row(list):
    pass


@dataclasses.dataclass(frozen=True, order=True)
class Box:
    number: int

    def __len__(self):
        return self.number

    def __getitem__(self, index):
        return range(self.number)[index]

    def __index__(self):
        return self.number


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        return x * factor

    @staticmethod
    def backward(context, grad):
        return grad * context.factor, None


def gradient(function, x, seed=None):
    x = x.detach().requires_grad_()
    result = function(x)
    return torch.autograd.grad(result.square().sum() if seed is None else result, x, seed)[0]


def cases(table, every=1):
    lines = [each.strip() for each in re.split(r" \| |\n", table.strip())]
    return pytest.mark.parametrize("body", lines[:: 1 if FULL else every])


def new_state():
    """The call may change the first few. The caller changes the others, before each call."""
    own = SimpleNamespace(items=[4, 1, 9], table={2: 0.5, 5: 1.5}, seen=set(), last=0)
    own.window, own.random = collections.deque([1], 3), random.Random(0)
    own.generator = np.random.default_rng(0)
    own.counts, own.recent, own.array = [1], collections.deque([0.5], 4), np.zeros(12)
    return own


def advance(state, k, r, s):
    state.counts.append(k)
    state.recent.append(s if k == 300 else r)
    state.array += np.arange(12) * k
    state.rate, state.pair, state.options = r, (k, r), {"k": k}


def described(state):
    generators = hash(state.random.getstate()), state.generator.bit_generator.state
    return repr(vars(state) | {"random": generators, "generator": 0, "array": state.array.tolist()})


def traced_like_plain(body):
    """Two calls are recorded. Each of the others is replayed rightly, or not at all."""
    *statements, result = body.split("; ")
    lines = ["def use(x, k, r, s):", "n = x.shape[0]", *statements, f"return {result}"]
    functions, states = [], []
    for _ in range(2):
        states.append(new_state())
        scope = {**globals(), **NAMES, "state": states[-1]}
        exec("\n    ".join(lines), scope)
        functions.append(scope["use"])
    traced = trace(functions[0])
    for rows, *numbers in CALLS:
        if traced.stats.captures + traced.stats.eager_calls == 2:
            stop_capturing(traced)
        x = torch.arange(rows * 3.0).view(rows, 3) / 4 - 1
        for state in states:
            advance(state, *numbers)
        found, wanted = (outcome(each, x.clone(), *numbers) for each in (traced, functions[1]))
        assert_same(found, wanted, f"with {rows} rows and {numbers}")
        assert described(states[0]) == described(states[1])
    assert traced.stats.captures + traced.stats.eager_calls == 2, "too few calls succeed"
    assert BUG not in traced.explain()
    return traced


def outcome(function, *args):
    torch.manual_seed(0)
    try:
        with warnings.catch_warnings(action="ignore"):
            result = function(*args)
    except Exception as error:
        assert not isinstance(error, NameError)
        result = repr(error)
    has_tensor = any(map(torch.is_tensor, result if type(result) in (tuple, list) else [result]))
    return result if has_tensor else repr(result), repr(args[0].tolist())


@cases("""
    k + n, k * r, n // 2, n % 3, -k, abs(r), divmod(n, 4), n / 2, k ** 2, n << 1, n & k, ~k
    math.sqrt(n), round(r, 1), int(r), math.ceil(r * n), max(k, n), min(r, 1.0), float(n)
    f"{s}: {k:03d} {r:.2f} {n!r}", "%s %d" % (s, k), "{} {}".format(s, r), str(x.shape), s.upper()
    sum([k, n]), math.prod(x.shape), x.shape.numel(), len(x), x.numel(), x.size(0)
    [k, {"a": n}, Pair(r, s)], x.shape[:1] + (k,), torch.Size([k, n]), slice(k, n), Box(k)
    sorted([k, n, 5]) | list(v * k for v in (1, 2))
    tuple(map(lambda v: v * k, (1, 2))) | a, b = (v + n for v in (1, 2)); a * b
    all(map(lambda a, b: a == b, x.shape, (n, 3))) | gradient(torch.sin, x, x * 2)
    np.sqrt(n) * r | x * k + r | x[:, 0] * n ** -0.5 | torch.tensor([r, k]) | torch.arange(n) + k
    x.new_full((n, 2), r) | x.stride(), x.T.stride(), x[1:].shape | x.clamp(max=r) | x > r
    state.items.append(k); state.items[-1] | state.last += k; state.last | state.last = s; n
""")
def test_it_is_followed(body):
    traced = traced_like_plain(body)
    assert traced.stats.replays >= 4, traced.explain()


@cases("""
    r is HALF | s is MEAN | s is not MEAN and k | k is n | a = k; a is k | k is len(x) - 4
    r in [HALF, math.nan] | [r] == [r] | [r + math.nan] == [math.nan] | (k, n) < (4, 6)
    {"a": k} == {"a": 3}
    3 in [k, n] | 3 in {"a": k}.values() | k in range(4) | k in state.table | s in "maximum"
    Pair(k, 1) == (3, 1) | Pair(k, 1) < Pair(4, 0) | Box(k) < Box(4) | Row([k]) == [3]
    hash(k) | hash(Pair(k, 1)) | hash(Box(k)) | Pair(k, 1) in {(3, 1)} | {(3, 1): 2}.get(Pair(k, 1))
    len({Pair(k, 1), Pair(3, 1)}) | len({Pair(k, 1): 0, (3, 1): 0}) | len({k, 3, n})
    d = {(3, 1): 0}; d[Pair(k, 1)] = 1; len(d) | len(dict.fromkeys([k, 3])) | len({*[k, 3]})
    len(dict(zip([k, 3], "ab"))) | len(set(v + k for v in (0, 1)) & {3})
    len({v: 0 for v in (k, 3)}) | a = {3}; a.add(k); len(a) | a = {3}; a.update([k]); len(a)
    a = {3}; a.discard(k); len(a) | state.seen.add(k); len(state.seen)
    state.seen.add(k); 3 in state.seen | state.table.get(k, -1)
    state.table[k] = r; len(state.table) | state.table[k] | state.items[k - 1] | state.items[:k]
    operator.itemgetter(k)([5, 6, 7, 8, 9, 4]) | operator.itemgetter(slice(k))("abcdefgh")
    sorted(["abcdef", "fedcba"], key=operator.itemgetter(k)) | operator.attrgetter(s)(x).__name__
    operator.methodcaller("count", k)([3, 3, 2]) | functools.partial(max, k)(3) | k.__add__(1)
    list(map(k.__mul__, (1, 2))) | list(map(functools.partial(pow, k), (1, 2))) | k.bit_length()
    list(map(abs, (v - k for v in (1, 4)))) | a, b = map(int, (v * r for v in (7, 9))); a, b
    list(filter(lambda v: v % k, range(7))) | [*filter(None, (v - k for v in range(5)))]
    list(itertools.accumulate(v * k for v in (1, 2))) | list(map(str, map(lambda v: v + k, (1,))))
    list(itertools.takewhile(lambda v: v - k, range(6))) | list(itertools.islice(range(9), k))
    list(iter(functools.partial(next, (v * k for v in range(9))), 12))
    next(itertools.count(k)) + 1 | list(itertools.compress("ab", (v - k for v in (3, 4))))
    list(enumerate("ab", k)) | list(zip("ab", map(abs, (v - k for v in (1, 4)))))
    max(*map(abs, (v - k for v in (1, 4)))) | a = []; a += map(abs, (v - k for v in (1, 4))); a
    list(map(abs, Box(k))) | list(reversed(Box(k))) | [*reversed(Box(k))] | len(Box(k))
    bool(Box(k)) | "abcdefgh"[Box(k)] | [0] * k | k * [0] | (n,) * k | "ab" * k | a = [1]; a *= k; a
    list(range(k)) | bytes(k) | a = [1, 2, 3]; a.insert(k, 0); a | a = [k, 3, n]; a.sort(); a
    a = [k, 3]; a.remove(3); a | a = list("abcdefgh"); del a[k]; a
    a = list("abcdefgh"); a[:k] = []; a | [k, 3].index(3) | a = list("abcdefgh"); a.pop(k)
    a = collections.deque("abcd"); a.rotate(k); a | collections.deque("abcdef", k)
    collections.deque([k, 3]).count(3) | collections.Counter([k, 3])
    heapq.heappush(state.items, k); state.items[0] | heapq.heappushpop(state.items, k)
    bisect.insort(state.items, k); len(state.items) | bisect.bisect(state.items, k)
    a = [4, 6]; heapq.heappush(a, k); a | a = [4, 6]; bisect.insort(a, k); a
    heapq.nlargest(1, [k, 4]) | a = [k, 4]; heapq.heapify(a); a
    a = [3, 4]; heapq.heapreplace(a, k); a | a = [1]; operator.iadd(a, [k]); a
    a = [1, 2, 3, 4, 5, 6]; operator.delitem(a, k); a | operator.iadd(state.items, [k]); n
    a, b = [k], [4]; max(a, b).append(0); a, b | max((k, 4), key=lambda v: -v)
    sorted((1, 5), key=lambda v: abs(v - k)) | any([k - 3]) | not k - 3 | k - 3 or r | s and k
    (k > 3) + 1 | 2 < k < n | isinstance(k, int), type(r) | 2 ** (k - 4) | (r - 1) ** 0.5
    n // (k - 4) | r % (k - 4) | math.log(k - 1) | min(k, r) | max(k, True)
    k // -2, k % -2, (k - 5) // 2, (k - 5) % n | n * k // k | (n * k + 1) % n
    round(k, -1), round(r) | complex(k, r) | fractions.Fraction(k, n) | struct.pack("i", k)
    json.dumps({s: [k, r]}) | Level(k) | copy.deepcopy([k, r]) | statistics.mean([k, n])
    str(ValueError(k)) | int(s, 32) | f"{[k]} {({1: r})} {Pair(k, 1)} {Box(k)}" | f"{1.5:{k}}"
    "%(a)d" % {"a": k} | ",".join([s, s]) | "%d %d" % Pair(k, n) | s[k] | s[:k] | len(s) | list(s)
    s.split("a") | re.sub("a", s, "banana") | getattr(state, s, None) | hasattr(x, s)
    dict(**{s: k}) | slice(k).indices(4) | s < "n" | SimpleNamespace(a=k) == SimpleNamespace(a=3)
    slice(k) == slice(3) | x.shape == (4, 3) | x.shape.index(3) | x.shape.count(4)
    {(4, 3): 1}.get(x.shape) | torch.broadcast_shapes(x.shape, (k, 1, 1)) | np.zeros(k).shape
    np.arange(n)[k] | np.ones(4)[:k].sum() | np.float32(r) + np.int8(k)
    a = np.zeros(9); b = a[:k]; a[0] = 1; b | a = np.zeros(9); b = a[:k]; a += 1; torch.tensor(b)
    a = np.zeros(9); a[:k] = 1; a | a = np.zeros(9); a[:k][:] = r; a | a = np.ones(n); a[0] = 2; a
    a = np.ones(4); a *= r; a | a = np.ones(4); np.add(a, r, a); a | a = np.ones(n); a.fill(2); a
    a = np.ones(n); a.flat[0] = 2; a | a = np.ones(n); a.shape = (1, -1); a | list(np.arange(k))
    a = np.ones(9); b = a[:k]; b is a, b.base is a | np.array(Pair(k, n)) | np.asarray(x).shape
    a = np.ones(12); a.shape = (k, -1); a | a = np.arange(n) / 4; np.clip(a, 0, r * 3, a); a
    list(map(lambda v: v, s)) | max(map(lambda v: v, [k, 4])) | list(map(lambda v: v, np.ones(k)))
    1 if s == "sum" else 2 | 1 if s.islower() and not s.startswith("s") else 2
    sys.intern(s) + "!" | os.path.normpath(s) | str(torch.device("cpu", k)) | list(map(Box, [k, n]))
    a = np.ones(12); np.add.at(a, k, 1); a | a = np.ones(n); np.nan_to_num(a, False, r) is a
""")
def test_python_gives_what_it_does_untraced(body):
    traced_like_plain(body)


@cases("""
    torch.zeros(Pair(n, k)) | x.view(Pair(3, n)) | torch.zeros(Row([k, 2]))
    torch.tensor(Pair(k, r)) | torch.tensor(collections.deque([k])) | torch.tensor([Pair(k, n)])
    x[Pair(k, 0)] | x.as_strided((k, 2), (3, 1)) * 2 | x.as_strided((14,), (1,)) * 2
    x.as_strided((2,), (1,), k) + 1 | torch.empty_strided((n, 2), (1, 7)).stride()
    x.new_empty_strided((2, k), (3, 1)).stride() | str(x) | F.mse_loss(x, -x, reduction=s)
    list(map(torch.zeros, (k, n))) | list(map(x.mul, [r])) | list(map(len, [x]))
    list(map(torch.Tensor.size, [x])) | x.repeat(abs(k - 2), n) * 2
    torch.hstack(Pair(x, x[:, :k])) | torch.block_diag(*Pair(x, x))
    list(map(x.mul, (v * r for v in (1, 2))))
""")
def test_torch_meets_them_in_odd_places(body):
    traced_like_plain(body)


OPS = """
    torch.zeros(Box(k)) | torch.tensor(range(k)) | torch.tensor([x[0, 0], r])
    torch.as_tensor(x.shape) | torch.FloatTensor([r]) | torch.Tensor(k).shape | x.new(k).shape
    x.new([r]) | x.new_tensor(k) | torch.asarray([k]) | torch.scalar_tensor(r) | torch.full((2,), k)
    torch.zeros(size=(k, n)) | x[[0, k]] | x[k] | x[k, k % 3] | x[k:] | x[:k] | x[::k] | x[-k:]
    x[k:n - 1] | x[[[k], [0]], 1] | x[k] = r; x | x[:k] = k; x | x[[k]] = 0; x | x[x > r] = k; x
    x[:, 0] = torch.tensor(r); x | x.sum(k % 2) | x.size(k % 2) | x.flatten(k % 2) | x.roll(k, 0)
    x.tril(k) | x.topk(k, 0)[0] | x.split(k) | x.chunk(k) | x.tensor_split(2) | x.tensor_split(k)
    x.tensor_split([k]) | list(x) | x.narrow(0, k, 2) | x.unfold(0, k, 2) | x.repeat(k, 1)
    x.repeat_interleave(k, 0) | x.diagonal(k) | x.is_contiguous(), x[:, :k].is_contiguous()
    x[k:].storage_offset() | x[:, :k].contiguous().add_(1) | x.flatten()[:k].view(-1, 1).stride()
    x.untyped_storage().nbytes() | x.is_same_size(x[:6]) | x[:k].squeeze() | x[:k] + x[:n - 4]
    x[:k].reshape(3, -1) | x[:k].expand(n - 4, 3) | x[:k].amax(0) | x.tolist()
    x[:k].sum().item() + 1 | k in x | torch.equal(x[:k], x[:4]) | bool(x[:k, 0]) | x ** k
    x.abs() ** r | k ** x | x.long() ** k | x.long() // k | x.long() % k | x / r | r / x
    x.char() + k | x.char() < k | x.byte() == k | x.half() * r | x.half() + r | x.bool() * k
    x.char().clamp(max=k) | x.char().masked_fill(x > 0, k) | x.masked_fill(x > 0, r) | x.long() * r
    torch.where(x > 0, r, x) | torch.where(x > 0, k, r) | x.add(x, alpha=r) | x.lerp(x * x, r)
    x.clamp(r, 1) | F.leaky_relu(x, r) | F.hardtanh(x, -1, r) | F.softplus(x, r) | F.dropout(x, r)
    x.addmm(x, x[:3], beta=r) | F.layer_norm(x, (3,), eps=r) | x.norm(r) | x.var(0, correction=k)
    torch.arange(k, n) | torch.arange(0, n, k) | torch.arange(0, 2, r) | torch.linspace(0, r, k)
    torch.arange(k, dtype=torch.int8) | torch.eye(n, k) | torch.randint(k, (n,)) | torch.rand(k)
    F.pad(x, (k, 0, 0, n - 5), value=r) | F.one_hot(x.long().abs() % 2, k)
    F.interpolate(x[None, None], scale_factor=r) | F.interpolate(x[None, None], (k, 3)) | x.fill_(r)
    F.avg_pool1d(x.T, k) | F.adaptive_avg_pool1d(x.T, k) | torch.ops.aten.mul(x, k)
    x.round(decimals=k) | torch.zeros(*(v for v in (k, n))) | functools.reduce(torch.mul, [r, k], x)
    functools.partial(torch.mul, other=r)(x) | sum([x, k]) | math.prod([x, r]) | operator.mul(x, r)
    max(x.sum(), r) | abs(x) * pow(x, k) | x * np.float32(r) | np.float64(r) * x | x * np.sqrt(n)
    x[np.int64(k)] | x[np.arange(k)] | operator.attrgetter("shape")(x) | getattr(x, "shape")
    torch.Tensor.shape.__get__(x) | x.data.shape | operator.length_hint(x) | copy.deepcopy(x)
    Scale.apply(x, r) | gradient(lambda x: Scale.apply(x, r * n), x)
    gradient(lambda x: x[k:].mean(), x) | gradient(lambda x: x ** k, x)
    gradient(lambda x: x[k] * r, x) | y = x[x[:, 0] > r]; y.shape, y.mean(0) | x[: int(x.sum()) % 5]
    torch.zeros((x > r).sum()) | x.clone().resize_(k, 2).shape
    torch.add(x, 1, out=torch.empty(7, 3)) | x.clone().t_()[:, :k]
    torch.cat([x, x], out=torch.empty(0)) | x.to(torch.float64).view(torch.int32).shape | x.nbytes
    F.pad(x, (abs(k - 3), 1)) * 2 | F.pad(x, (0, 0, 0, -n % 7)) + 1 | x.roll(k - 3, 0) * 2
    torch.cat([x[: k - 3], x]) * 2 | x.narrow(0, k - 3, 2) * 2 | x.triu(k - 3)
    torch.vstack(x.max(1)) | sorted([x[:k], x[:4]], key=len)[0]
"""


@cases(OPS, every=6)
def test_torch_gives_what_it_does_untraced(body):
    traced_like_plain(body)


@cases("""
    sum(state.counts) | math.prod(state.counts) | max(state.counts) | sum(state.counts[-2:])
    state.items.append(k); sum(state.items) | state.window.append(k); sum(state.window)
    sum(state.recent) | x.add_(1); sum(state.recent) | len(state.recent) | x * sum(state.counts)
    state.counts[-1] | state.counts[len(state.counts) // 2] | state.counts[:] | list(state.counts)
    state.counts + [k] | state.counts * k | state.counts == [1, 2, 3] | 5 in state.counts
    np.mean(state.counts) | sorted(state.counts) | state.counts.count(2) | str(state.counts)
    torch.tensor(state.counts) | x[[v % 2 for v in state.counts]]
    state.recent[-1], state.recent[0] | a = state.counts[1:]; a.append(k); a
    a = state.counts[1:]; state.counts.pop(); a | state.items.append(k); state.items[-2:]
    state.items.append(k); state.items[-2] | state.items.append(k); state.items.pop(0)
    state.items.append(k); state.items.clear(); n
    state.items.append(k); a = sum(state.items); state.items.append(a); len(state.items)
    a = state.items[k % 3]; state.items[0] = k; a, state.items[k % 2] | state.items += [k]; n
    state.items.append(k); state.items[k % 3] | state.items.append(k); 3 in state.items
    state.window.extend([k, n, k, n]); state.window[0]
    state.window.appendleft(k); len(state.window)
    state.window.append(k); state.window[-1], len(state.window) | state.items.extend(x.shape); n
    state.table[k] = r; state.table[k] | state.table[k] = r; 2 in state.table, state.table[2]
    state.table[2] = r; state.table[k % 2 * 3 + 2] | state.table.setdefault(k, r)
    state.table[k] = 1; state.table[2] = n; n | state.table[2] = n; state.table[k] = 1; n
    a = [k]; state.last = a; a.append(n); n | state.last = {k: n}; n | state.last = {k, n}; n
    state.last += r; state.last | state.last, state.rate = state.rate, state.last; state.rate
    state.last = max(state.last, k); x * state.last | state.rate *= 2; vars(state)["rate"]
    state.pair[0] + state.pair[1] | state.pair == (3, 0.5) | max(*state.pair)
    state.pair is state.pair | dict(**state.options) | state.options.get("k")
    state.options.pop("k") | copy.copy(state).rate | operator.attrgetter("rate")(state)
    "{k}".format_map(state.options) | "%(k)d" % state.options | state.array[k]
    state.array[:k].sum() | torch.tensor(state.array[k:]) | state.array * r
    a = state.array[k:]; a[0] = 0; n | a = state.array[k]; state.array[k] = 0; a
    torch.from_numpy(state.array[:k]).add_(1); state.array[k - 1] | state.array[:k].base is None
    state.random.random() * k | state.random.randrange(k) | state.random.choice(state.counts)
    a = [k, n, 1]; state.random.shuffle(a); a | state.random.sample(range(9), k)
    state.random.gauss(r, 1) > 0 | x[state.random.randrange(n)] | state.random.choice([[k], [n]])
    state.generator.normal(r, 1, k) | x[state.generator.permutation(n)]
    state.generator.integers(k) | a = np.arange(n); state.generator.shuffle(a); x[a[:k]]
    state.generator.choice(state.counts)
    a = np.arange(n); b = a[:2]; state.generator.shuffle(a); b.copy() | state.random.random() / k
""")
def test_state_is_read_and_left_as_it_is_untraced(body):
    traced_like_plain(body)
