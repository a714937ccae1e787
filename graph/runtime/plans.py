"""The ways to run a recorded graph without gradients: op by op as recorded, or compiled."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from eagertrace.graph.compile import compile_graph
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.passes.rules import Pass
from eagertrace.graph.runtime.finite import non_finite_check
from eagertrace.graph.runtime.overlap import overlap_check
from eagertrace.graph.runtime.python import Run, generate
from eagertrace.ops.private.torch_tensors import set_versions, version_of


@dataclass(frozen=True)
class Options:
    """What every plan of a graph has to know."""

    passes: Sequence[Pass]
    failed: Callable[[Exception], Any]  # Gives the result of a run that raised and was undone.
    unversioned: Collection[str] = ()  # Inputs and constants written without autograd knowing.


class RunPlan(Protocol):
    """The caller vouches that inputs and constants have the types that were recorded."""

    @property
    def run(self) -> Run:
        """Gives the outputs, or what `failed(error)` gives, with nothing changed."""

    @property
    def compiled(self) -> Sequence[Graph]:
        """The graphs that call its machine code: the forward one, and then any backward ones."""

    def explain(self) -> list[str]: ...


class AsRecorded:
    """One call of a torch kernel for each node. It takes no time to prepare."""

    compiled: Sequence[Graph] = ()

    def __init__(self, graph: Graph, options: Options, *, autograd: bool = False) -> None:
        self.run: Run = generate(graph, autograd=autograd, failed=options.failed)

    def explain(self) -> list[str]:
        return ["it is not compiled yet, and runs as recorded"]


class Compiled:
    """The optimised graph, with its regions as machine code."""

    def __init__(self, graph: Graph, options: Options) -> None:
        self.graph, self._options = graph, options
        compiled = compile_graph(graph, options.passes)
        self.compiled = [compiled]
        self._function = generate(compiled, autograd=False, failed=options.failed)
        self._overlaps = overlap_check(graph)
        self._has_non_finite = non_finite_check(graph)
        self._as_recorded: AsRecorded | None = None
        self._exceptions: dict[str, None] = {}  # The kinds of call that have run as recorded.
        names = options.unversioned
        self._unversioned_inputs = [n for n, v in enumerate(graph.inputs) if v.name in names]
        self._unversioned_constants = [v.data for v in graph.constants if v.name in names]

    @property
    def run(self) -> Run:
        is_plain = self._has_non_finite is None and self._overlaps is None
        return self._function if is_plain else self._run_checked

    def _run_checked(self, *inputs: Any) -> Any:
        if self._has_non_finite is not None and self._has_non_finite(inputs):
            return self._run_as_recorded("whose convolutions' weights are not finite", inputs)
        if self._overlaps is None:  # It writes to nothing outside.
            return self._function(*inputs)
        if self._overlaps(inputs):
            return self._run_as_recorded("that write to overlapping tensors", inputs)
        if not self._options.unversioned:
            return self._function(*inputs)
        # Passes drop `.data`, and native code counts every write, so those counts are put back.
        tensors = self._unversioned_constants + [inputs[n] for n in self._unversioned_inputs]
        versions = list(map(version_of, tensors))
        try:
            return self._function(*inputs)
        finally:
            set_versions(tensors, versions)

    def _run_as_recorded(self, which: str, inputs: Sequence[Any]) -> Any:
        self._exceptions[which] = None
        self._as_recorded = self._as_recorded or AsRecorded(self.graph, self._options)
        return self._as_recorded.run(*inputs)

    def explain(self) -> list[str]:
        exceptions = [f"calls {which} run as recorded" for which in self._exceptions]
        return [*self.compiled[0].log, *exceptions]
