"""How capture, passes and compilation grow with the number of nodes, in µs for each node."""

import argparse
import gc
import time

import torch

import eagertrace as et


def chain(nodes):
    def function(x):
        for _ in range(nodes // 2):
            x = (x * 0.5).cos()
        return x

    return function, torch.rand(8)


def fan(nodes):
    """One tensor feeds every branch, and one node takes them all."""
    return lambda x: torch.stack([(x + n).clone() for n in range(nodes // 2)]), torch.rand(8)


def writes(nodes):
    """To an argument, to one result, and to many results that are then joined."""

    def function(x):
        total, parts = torch.zeros(8), []
        for n in range(nodes // 4):
            total += x.neg_()
            parts.append((x + n).relu_())
        return total, torch.cat(parts)

    return function, torch.rand(8)


def views(nodes):
    """Rows of one tensor, read and written, and a view of a view of a view."""

    def function(x):
        y = deep = x * 2
        for n in range(nodes // 4):
            y[n].add_(y[n - 1])
            deep = deep.t()
        return deep

    return function, torch.rand(nodes // 4, 8)


def results(nodes):
    """One node with many results, and as many tensors returned."""
    return lambda x: [(row * 2).clone() for row in x.unbind()], torch.rand(nodes // 2, 8)


def weights(nodes):
    """Many constants, each with work to fold."""
    parameters = [torch.rand(8) for _ in range(nodes // 2)]

    def function(x):
        for parameter in parameters:
            x = x + parameter.sqrt()
        return x

    return function, torch.rand(8)


def lists(nodes):
    """Ops on lists of tensors, as optimizers call them, and the rows of one constant."""
    table = torch.rand(nodes // 2, 8)

    def function(x):
        products = torch._foreach_mul([x + row for row in table.unbind()], 2)
        torch._foreach_add_(products, [row.sqrt() for row in table.unbind()])
        return products

    return function, torch.rand(8)


def state(nodes):
    """Many tensors from outside that are written to, as an optimizer's are."""
    tensors = [torch.zeros(8) for _ in range(nodes // 2)]

    def function(x):
        for n, tensor in enumerate(tensors):
            tensor.copy_(x + n)
        return x + tensors[-1]

    return function, torch.rand(8)


SHAPES = {
    each.__name__: each for each in (chain, fan, writes, views, results, weights, lists, state)
}


def measure(shape, nodes):
    """The processor time of each stage. Compiling includes the first replay."""
    function, x = shape(nodes)
    traced = et.trace(function, strict=True)
    seconds = []
    gc.collect()
    for stage in (lambda: traced(x), lambda: traced.graph, lambda: traced(x)):
        start = time.process_time()
        stage()
        seconds.append(time.process_time() - start)
    assert traced.stats.replays == 1
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", help=f"any of {', '.join(SHAPES)}; all by default")
    parser.add_argument("--nodes", type=int, nargs="+", default=[1_000, 10_000, 100_000])
    options = parser.parse_args()
    torch.set_num_threads(1)
    measure(chain, 10)  # Loads LLVM.
    print(f"{'':8}{'nodes':>9}{'capture':>9}{'passes':>9}{'compile':>9}")
    for name in options.shapes or SHAPES:
        for nodes in options.nodes:
            each = (f"{1e6 * seconds / nodes:9.0f}" for seconds in measure(SHAPES[name], nodes))
            print(f"{name:8}{nodes:9,}{''.join(each)}", flush=True)


if __name__ == "__main__":
    main()
