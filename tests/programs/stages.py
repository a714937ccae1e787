"""Hold a program's recorded graph, that graph after each pass, and native code to eager."""

import torch
from observing import assert_agree, copied, observe

import eagertrace as et
from eagertrace.graph.passes.pipeline import PASSES, optimize
from eagertrace.graph.runtime.overlap import overlap_check
from eagertrace.graph.runtime.python import generate, reraise
from eagertrace.ops.checks import CheckFailed
from eagertrace.tracing.watch.listener import BUG


class Subject:
    """The program with a weight of its own, which each call overwrites first."""

    def __init__(self, program):
        self.weight = copied(program.calls[0][-1])
        self.function = program.define(self.weight)

    def observe(self, function, tensors, *, overlapping=False):
        def call(*arguments):
            return function(*arguments[:-1])

        self.weight.untyped_storage().copy_(tensors[-1].untyped_storage())
        arguments = [*copied(tensors[:-1]), self.weight]
        return observe(call, _overlapping(arguments) if overlapping else arguments, copy=False)


def _overlapping(tensors):
    """Move each argument to the memory of a later one, or of the weight, if it fits there."""
    for position in reversed(range(len(tensors) - 1)):
        tensor = tensors[position]
        for host in tensors[position + 1 :]:
            fits = host.untyped_storage().nbytes() >= tensor.untyped_storage().nbytes()
            if fits and host.dtype is tensor.dtype and not tensor.requires_grad:
                layout = tensor.shape, tensor.stride(), tensor.storage_offset()
                tensors[position] = host.as_strided(*layout)
    return tensors


def check_stages(program):
    """Returns the traced function."""
    expected = [Subject(program) for _ in program.calls]
    expected = [each.observe(each.function, x) for each, x in zip(expected, program.calls)]
    if not any(tensor.requires_grad for tensor in expected[0].result):
        _check_graphs(program, expected)
    subject = Subject(program)
    traced = et.trace(subject.function)
    for number in (0, 1, 2, 0):
        actual = subject.observe(traced, program.calls[number])
        assert not any(BUG in text for text in actual.refusals), actual.refusals
        _compare(actual, expected[number], f"traced, call {number}")
    if not program.rounds:  # Or a write could bring a rounding error to a step that magnifies it.
        pairs = (subject, traced), (twin := Subject(program), twin.function)
        sightings = (s.observe(f, program.calls[0], overlapping=True) for s, f in pairs)
        _compare(*sightings, "traced, on overlapping tensors")
    return traced


def _check_graphs(program, expected):
    subject = Subject(program)
    recorded = subject.observe(lambda *args: et.capture(subject.function, *args), program.calls[0])
    if recorded.error and recorded.error[0] is et.TraceError:
        return  # The traced function is then tested for running eagerly.
    graphs = {"recorded": recorded.result}
    overlaps = overlap_check(recorded.result)
    if not (overlaps and overlaps(program.calls[0])):  # Replays check this too.
        graphs |= {each.__name__: optimize(recorded.result, [each]) for each in PASSES}
        graphs["all passes"] = optimize(recorded.result)
    texts = set()
    for stage, graph in graphs.items():
        if (text := str(graph)) in texts:
            continue
        texts.add(text)
        function = _as_function(graph)
        for number, (tensors, wanted) in enumerate(zip(program.calls, expected)):
            actual = subject.observe(function, tensors)
            if wanted.error:
                assert actual.error, f"{stage}, call {number}: did not raise {wanted.error}"
            elif not (number and actual.error and actual.error[0] is CheckFailed):
                _compare(actual, wanted, f"{stage}, call {number}")


def _as_function(graph):
    run = generate(graph, autograd=False, failed=reraise)

    def by_name(feed):
        return run(*(feed[value.name] for value in graph.inputs))

    return lambda *arguments: graph.interface.call(by_name, arguments, {})


def _compare(actual, expected, stage):
    try:
        assert_agree(actual, expected, zeros=True, precision=torch.float32)
    except AssertionError as fault:
        raise AssertionError(f"{stage}: {fault}") from None
