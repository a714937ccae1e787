"""The processor's measured peak in float32, and the nominal arithmetic of each real model.

    python peak.py [WORKLOAD ...]

A model counts two operations for each product in its convolutions, linear layers and attention, as
they are written. Whoever leaves products out can therefore pass 100% of the peak.
"""

import ctypes
import functools
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from workloads import MODELS, WORKLOADS

TURNS, TRIES = 5_000_000, 30


@functools.cache
def peak_flops():
    """Operations a second, with each of torch's threads in a loop of multiply-adds in registers."""
    from eagertrace.graph.codegen.llvm import jit
    from eagertrace.graph.codegen.llvm.values import F32, pointer

    lanes, chains = jit.target().lanes(F32), jit.target().registers * 3 // 4

    def define(module):
        b = module.function("spin", [pointer(F32)])
        (data,) = b.arguments
        sums = [b.variable(b.load(data + i * lanes, lanes)) for i in range(chains)]
        factor = b.load(data + chains * lanes, lanes)
        with b.loop(TURNS):
            for total in sums:
                total.value = b.fma(factor, factor, total.value)
        for i, total in enumerate(sums):
            b.store(data + i * lanes, total.value)

    code = jit.compile("peak", define)
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address("spin"))
    buffers, seconds = torch.ones(torch.get_num_threads(), (chains + 1) * lanes), []
    with ThreadPoolExecutor(len(buffers)) as pool:
        for _ in range(TRIES):
            start = time.perf_counter()
            list(pool.map(spin, [buffer.data_ptr() for buffer in buffers]))
            seconds.append(time.perf_counter() - start)
    return 2 * TURNS * chains * lanes * len(buffers) / min(seconds)


@torch.no_grad()
def flops(work):
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        work.fn(*work.args)
    return counter.get_total_flops()


if __name__ == "__main__":
    print(f"peak {peak_flops() / 1e9:.0f} GFLOP/s on {torch.get_num_threads()} threads")
    for name in sys.argv[1:] or [build.__name__ for build in MODELS]:
        count = flops(WORKLOADS[name]())
        print(f"{name:12}{count / 1e9:6.2f} GFLOP{count / peak_flops() * 1e3:8.2f} ms at peak")
