"""What each of two processes runs. It saves what it saw, for the tests to compare."""

import sys
import warnings

import torch
import torch.distributed as dist
from compiled import has_native_backward, native_programs
from data_parallel import make_model, make_step
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from eagertrace import trace

STEPS = 8


def batches():
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(STEPS, 16, 64, generator=generator)
    return zip(x, torch.randint(10, (STEPS, 16), generator=generator))


def trained(model, step, traced):
    for x, y in batches():
        step(x.chunk(2)[dist.get_rank()], y.chunk(2)[dist.get_rank()])
    assert not isinstance(traced, nn.Module) or has_native_backward(traced)
    return [parameter.detach() for parameter in model.parameters()], traced.stats.replays


def model_inside_ddp():
    traced = trace(make_model(), strict=True)
    return trained(traced, make_step(DistributedDataParallel(traced), average=False), traced)


def model_inside_ddp_that_looks_for_unused_parameters():
    traced = trace(make_model(), strict=True)
    wrapped = DistributedDataParallel(traced, find_unused_parameters=True)
    return trained(traced, make_step(wrapped, average=False), traced)


def step_around_ddp():
    model = make_model()
    step = trace(make_step(DistributedDataParallel(model), average=False))
    return trained(model, step, step)


def step_with_all_reduce():
    model = make_model()
    step = trace(make_step(model), strict=True)
    result = trained(model, step, step)
    assert step.graph.count("distributed.all_reduce") == 1 and native_programs(step)
    return result


def ranks_out_of_step(decorate):
    """One rank captures, fails a check or gives up while the other replays."""
    rank, total = dist.get_rank(), torch.zeros(3)
    pair = dist.new_group([0, 1])

    def exchange(x, how):
        total.add_(1)
        part = (x * 2 if x.sum() > 0 else -x).sum(0)
        dist.all_reduce(part, how)
        dist.all_reduce(torch.ones(1), group=pair)  # Unused, and yet the other rank waits for it.
        dist.broadcast(total, src=1)
        gathered = [torch.empty(3) for _ in range(dist.get_world_size())]
        dist.all_gather(gathered, part * (dist.get_rank() + 1))
        dist.barrier()
        total.add_(part)
        return part, gathered, total + 0

    def check_afterwards(x):
        part = x.sum(0)
        dist.all_reduce(part)
        return part if x[0, 0] > 0 else -part

    functions, seen = [decorate(exchange), decorate(check_afterwards)], []
    for call in range(40):
        x = torch.full([1 + rank * (call // 7), 3], -1.0 if rank and call % 5 == 4 else 1.0 + call)
        how = dist.ReduceOp.SUM if call < 30 else dist.ReduceOp.MAX
        seen.append((functions[0](x, how), functions[1](x)))
    stats = getattr(functions[0], "stats", None)
    return seen, stats and (stats.captures, stats.replays)


def buffers_follow_ddp(decorate):
    """DDP broadcasts buffers behind the version counters, and folded weights must follow."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
    traced, seen = decorate(model), []
    for call in range(8):
        if call % 3 == 2:
            model[1].running_mean.data += 1 - dist.get_rank()
            dist.broadcast(model[1].running_mean, src=0)
            dist.all_reduce(model[0].weight.data)
        with torch.no_grad():
            seen.append(traced(torch.ones(2, 4)))
    return seen


TRAININGS = [
    model_inside_ddp,
    model_inside_ddp_that_looks_for_unused_parameters,
    step_around_ddp,
    step_with_all_reduce,
]

if __name__ == "__main__":
    dist.init_process_group("gloo")
    results = {}
    for training in TRAININGS:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results[training.__name__] = training()
        ours = [str(each.message) for each in caught if each.category.__name__ == "TraceWarning"]
        results[training.__name__] += (ours,)
    for scenario in (ranks_out_of_step, buffers_follow_ddp):
        results[scenario.__name__] = scenario(trace), scenario(lambda function: function)
    torch.save(results, f"{sys.argv[1]}/{dist.get_rank()}.pt")
    dist.barrier()  # Or gloo's thread may still hold a tensor as Python exits, and abort.
    dist.destroy_process_group()
