"""Random programs of views, writes, joins and reductions, held to eager."""

import itertools
import random

import pytest
import torch
from looped import check
from tiled import isa  # noqa: F401

from eagertrace.graph.codegen.loops.statements import Access, merged

SIZES = (1, 2, 3, 4, 6, 8, 16, 17, 24, 40)


def _like(pick, x, values):
    """Another value that broadcasts to `x`, and that lies in other memory."""
    fitting = [
        y
        for y in values
        if y.ndim <= x.ndim and all(m in (1, n) for m, n in zip(y.shape[::-1], x.shape[::-1]))
    ]
    return pick.choice(fitting)


def _view(pick, x):
    dim = pick.randrange(x.ndim)
    size = x.shape[dim]
    match pick.randrange(6):
        case 0:
            return x.permute(pick.sample(range(x.ndim), x.ndim))
        case 1:
            start = pick.randrange(size)
            return x.narrow(dim, start, pick.randint(1, size - start))
        case 2 if x.ndim > 1:
            return x.select(dim, pick.randrange(size))
        case 3 if x.ndim < 5:
            return x.unflatten(dim, (pick.choice([n for n in SIZES if size % n == 0]), -1))
        case 4:
            return x.flatten(dim, pick.randrange(dim, x.ndim))
    return x[..., ::2]


def _step(pick, values):
    x = pick.choice(values[-3:] if pick.random() < 0.7 else values)
    y, dim = _like(pick, x, values), pick.randrange(x.ndim)
    match pick.randrange(16):
        case 0 | 1 | 2:
            return _view(pick, x)
        case 3:
            return x + y
        case 4:
            return x * y.tanh()
        case 5:
            return torch.where(y > 0.1, x, -y)
        case 6:
            return x.mean(pick.sample(range(x.ndim), pick.randint(1, x.ndim)), keepdim=True)
        case 7:
            return x - x.amax(dim, keepdim=True)
        case 8:
            return x.softmax(dim)
        case 9 if x.numel() < 20_000:
            return torch.cat([x, y.expand_as(x), x * 2], dim)
        case 10 if x.ndim < 4 and x.numel() < 20_000:
            return torch.stack([x, y.expand_as(x)], pick.randint(0, x.ndim))
        case 11:
            return x.add_(y * 0.5)
        case 12:
            _view(pick, x).mul_(-0.5)
            return x
        case 13 if x.shape[-1] < 100:
            weight = y.mean() + torch.arange(x.shape[-1] * 24).view(-1, 24).to(x.dtype).sin() / 8
            return x @ weight
        case 14:
            return x.copy_(y.sigmoid())
    return x.clone(memory_format=torch.contiguous_format)


def test_accesses_that_are_said_not_to_cross_do_not():
    def addresses(access):
        steps = ([i * stride for i in range(size)] for size, stride in access.axes)
        return {access.offset + sum(each) for each in itertools.product(*steps)}

    pick, apart = random.Random(0), 0
    for _ in range(3000):
        axes = merged([(pick.randint(1, 4), pick.randrange(25)) for _ in range(pick.randint(1, 3))])
        first, second = (Access(None, offset, axes) for offset in pick.sample(range(30), 2))
        if not first.may_cross(second):
            assert addresses(first).isdisjoint(addresses(second))
            apart += 1
    assert apart > 1000


def random_program(seed):
    def program(*inputs):
        pick, values = random.Random(seed), list(inputs)
        for _ in range(pick.randint(3, 25)):
            values.append(_step(pick, values))
        # A graph's outputs are the distinct tensors that the call made.
        results = {
            id(x): x
            for x in (values[-1].view_as(values[-1]), *pick.sample(values, pick.randrange(3)))
        }
        return tuple(x for x in results.values() if not any(x is given for given in inputs))

    pick = random.Random(seed)
    shape = pick.choices(SIZES, k=pick.randint(1, 3))
    torch.manual_seed(seed)
    inputs = torch.randn(shape[-1]), torch.randn(shape[::-1]).permute(*range(len(shape))[::-1])
    return program, [x.double() for x in (*inputs, torch.randn(shape))]


@pytest.mark.parametrize("seed", range(40))
def test_random_program_matches_eager(seed, isa):  # noqa: F811
    program, inputs = random_program(seed)
    check(program, *inputs, whole=False, rtol=1e-5, atol=1e-5)
