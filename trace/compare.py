"""Finding where a traced function and eager part: at which pass, and at which node."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eagertrace.graph.compile import lower
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node
from eagertrace.graph.ir.printer import printable, quoted
from eagertrace.graph.ir.types import TensorType
from eagertrace.graph.passes.pipeline import PASSES, built_in, pass_name, run_pass
from eagertrace.graph.passes.rules import Pass
from eagertrace.graph.runtime.probing import probed, rehearsal, written_tensors
from eagertrace.ops.checks import CheckFailed
from eagertrace.ops.containers import tensors_in
from eagertrace.ops.registry import CREATION
from eagertrace.tracing.cache import GraphCache
from eagertrace.tracing.decorator import trace
from eagertrace.tracing.record.recorder import Recorder
from eagertrace.tracing.record.recording import finish_or_raise
from eagertrace.tracing.record.rollback import Rollback
from eagertrace.tracing.traced import tracing_of
from eagertrace.tracing.watch.lessons import Lessons

RECORDING, EARLIER, NATIVE = "the recording", "an earlier recording", "native code"
# How far rounding may move an element, as a share of the tensor's largest finite magnitude.
_TOLERANCES = {
    torch.float64: 1e-9,
    torch.complex128: 1e-9,
    torch.float16: 1e-2,
    torch.bfloat16: 5e-2,
}
_TOLERANCE = 1e-4

Tensors = dict[str, Any]


@dataclass(frozen=True, repr=False)
class Comparison:
    """`stage` is the pass at which traced and eager part, and None if they agree."""

    name: str
    stage: str | None = None
    node: Node | None = None
    detail: str = ""

    @property
    def agrees(self) -> bool:
        return self.stage is None

    def __repr__(self) -> str:
        if self.stage is None:
            return printable(f"{self.name} agrees with eager, {self.detail}.")
        is_pass = self.stage not in (RECORDING, EARLIER, NATIVE)
        where = f"the pass {self.stage}" if is_pass else self.stage
        lines = [f"{self.name} parts from eager in {where}"]
        if node := self.node:
            module = f" in {node.module}" if node.module else ""
            lines[0] += f", at the node {node.name} ({node.op.name}){module}"
            lines += [f"  {quoted(node.source)}"] if node.source else []
        lines[0] += "."
        return "\n".join(map(printable, [*lines, self.detail]))


class _Stage(NamedTuple):
    name: str
    graph: Graph
    inputs: Sequence[Any]


def compare(
    target: Any, /, *args: Any, tolerance: float | None = None, **kwargs: Any
) -> Comparison:
    """Check a traced or plain function against eager on these arguments, stage by stage.

    It has the effects of one eager call. Results, and the tensors written to, may differ by
    `tolerance` times their largest magnitude: by default 1e-4, or what suits the dtype.
    """
    if not callable(target):
        raise TypeError(f"compare takes a function or a module, not {type(target).__name__}.")
    tracing = tracing_of(target) or tracing_of(trace(target))
    assert tracing is not None
    cache = tracing._cache
    function, name = cache.function, cache.reporter.name
    earlier = _earlier(cache, args, kwargs)
    recorder = Recorder(Graph(name), (function, args, kwargs), Lessons(), guards=False)
    with Rollback(recorder.tape) as rollback:
        result = recorder.run()
    recording = finish_or_raise(recorder, result, "cannot be compared", standalone=False)

    graph, tape = recording.graph, recorder.tape
    numbers = graph.interface.feed(args, kwargs) if any(v.is_number for v in graph.inputs) else {}
    inputs = [numbers[v.name] if v.is_number else tape.outside[v] for v in graph.inputs]
    returned = {value.root: t for t in tensors_in(result) if (value := tape.find(t)) is not None}
    eager = {
        f"result {position}": tensor
        for position, value in enumerate(graph.outputs)
        if (tensor := returned.get(value.root)) is not None
        and value.type == tape.value(tensor).type
    }
    eager = _copies(eager | written_tensors(graph, inputs))
    afterwards = rollback.go_back()
    try:
        stages = _stages(_Stage(RECORDING, graph, inputs), earlier, cache.passes)
        return _search(name, stages, eager, tolerance)
    finally:
        afterwards.undo()


def _earlier(cache: GraphCache, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Stage | None:
    """The latest graph, if its guards would let it serve this call."""
    entry, served = cache.latest, list[Sequence[Any]]()
    if entry is None:
        return None
    entry.binding.replay(lambda *inputs: served.append(inputs), args, kwargs)  # None is a miss.
    graph = entry.replay.captured
    return _Stage(EARLIER, graph.lineage.unedited or graph, served[0]) if served else None


def _stages(fresh: _Stage, earlier: _Stage | None, passes: Sequence[Pass]) -> Iterator[_Stage]:
    yield fresh
    _, graph, inputs = fresh
    if earlier is not None and _passes_its_checks(earlier):
        _, graph, inputs = earlier
        yield earlier
    for each in [*(each for each in passes if each not in PASSES), *built_in(passes)]:
        run_pass(graph := graph.copy(), each)
        yield _Stage(pass_name(each), graph, inputs)
    yield _Stage(NATIVE, graph, inputs)


def _passes_its_checks(stage: _Stage) -> bool:
    try:
        _outcome(stage)
    except CheckFailed:
        return False  # The call would be recorded afresh.
    return True


def _search(
    name: str, stages: Iterator[_Stage], eager: Tensors, tolerance: float | None
) -> Comparison:
    """Results decide whether a stage differs. Only then are its nodes held to the stage before."""
    previous = None
    for stage in stages:
        try:
            outcome = _outcome(stage)
        except Exception as error:
            notes = " ".join(getattr(error, "__notes__", [""])[0].split())
            return Comparison(name, stage.name, None, f"It raises {error!r}. {notes}".strip())
        if found := _first_difference(eager, outcome, tolerance):
            label, detail = found
            inner = previous and _first_difference(
                _values(previous), _values(stage), tolerance, True
            )
            node = stage.graph.named[inner[0]] if inner else _maker(stage.graph, label)
            detail = f"There, {inner[1]}." if inner else f"In {label}, {detail}."
            return Comparison(name, stage.name, node if isinstance(node, Node) else None, detail)
        # Results that are nested out of sight were the recording's, from here on.
        eager, previous = outcome | eager, stage
    return Comparison(name, detail="as recorded, after each pass and as native code")


def _outcome(stage: _Stage, extra: Sequence[Node] = ()) -> Tensors:
    """The results and the tensors written to, and the first output of each `extra` node."""
    graph = stage.graph.copy()
    labels = [f"result {n}" for n in range(len(graph.outputs))] + [node.name for node in extra]
    twins = dict(zip(stage.graph, graph))
    graph.outputs = graph.outputs + [twins[node].outputs[0] for node in extra]
    if stage.name == NATIVE:
        lower(graph)
    with rehearsal(stage.graph, stage.inputs):
        outputs = dict(zip(labels, probed(graph)(*stage.inputs)))
        return _copies(outputs | written_tensors(stage.graph, stage.inputs))


def _values(stage: _Stage) -> Tensors:
    """What each node computes, by its name."""
    if stage.name == NATIVE:  # Its values can be seen only by making them results.
        nodes = [
            n for n in stage.graph if _computes(n) and n.outputs and not n.outputs[0].is_written
        ]
        outcome = _outcome(stage, nodes)
        return {node.name: outcome[node.name] for node in nodes}
    values: Tensors = {}

    def note(node: Node, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = kernel(*args, **kwargs)
        if _computes(node):
            values[node.name] = next((t.clone() for t in tensors_in(result)), None)
        return result

    with rehearsal(stage.graph, stage.inputs):
        probed(stage.graph.copy(), note)(*stage.inputs)
    return values


def _computes(node: Node) -> bool:
    """Not a view, and not memory that is left to be filled."""
    if node.op.kind is CREATION or not node.inputs:
        return bool(node.outputs) and not node.outputs[0].is_written
    return bool(node.written) or any(value.base is None for value in node.outputs)


def _maker(graph: Graph, label: str) -> Node | None:
    outputs = {f"result {n}": value for n, value in enumerate(graph.outputs)}
    if (value := outputs.get(label) or graph.named.get(label)) is None or isinstance(value, Node):
        return None
    return graph.last_writer(value) or value.root.node


def _first_difference(
    expected: Tensors, found: Tensors, tolerance: float | None, only_shared: bool = False
) -> tuple[str, str] | None:
    for label in found if only_shared else expected:
        old, new = expected.get(label), found.get(label)
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            if (old.dtype, old.shape) == (new.dtype, new.shape):
                if detail := _difference(old, new, tolerance):
                    return label, detail
            elif not only_shared:
                return label, f"there is {TensorType.of(new)} in place of {TensorType.of(old)}"
        elif isinstance(old, Tensor) and not only_shared:
            return label, "there is no such tensor"
    return None


def _difference(old: Tensor, new: Tensor, tolerance: float | None) -> str:
    wrong = old != new
    if old.numel() and (old.is_floating_point() or old.is_complex()):
        share = _TOLERANCES.get(old.dtype, _TOLERANCE) if tolerance is None else tolerance
        allowed = share * old.abs().nan_to_num(0, 0, 0).max().item()
        wrong = ~torch.isclose(new, old, rtol=0, atol=allowed, equal_nan=True)
    if not wrong.any():
        return ""
    index = tuple(wrong.nonzero()[0].tolist())
    return (
        f"{int(wrong.sum()):,} of {old.numel():,} elements differ: at {list(index)} it is "
        f"{new[index].item():.6g} and not {old[index].item():.6g}"
    )


def _copies(tensors: Mapping[str, Any]) -> Tensors:
    return {k: t.detach().clone() if isinstance(t, Tensor) else t for k, t in tensors.items()}
