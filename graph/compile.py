"""The whole pipeline, from a recorded graph to a function that runs it.

    Graph ─passes→ Graph ─partition→ regions ─fuse→ loops ─assemble→ Program ─load→ Executable

Each stage is a function from one kind of data to the next. `EAGERTRACE_PRINT=all` prints them.
"""

from collections.abc import Callable, Sequence

from eagertrace.graph.codegen.cpu.bands import in_bands
from eagertrace.graph.codegen.cpu.replication import replicate_small_steps
from eagertrace.graph.codegen.cuda.planning import plan_cuda_graphs
from eagertrace.graph.codegen.llvm.jit import may_execute
from eagertrace.graph.codegen.loops.fusion import checks_come_first, fuse
from eagertrace.graph.codegen.loops.printer import loops_text
from eagertrace.graph.codegen.loops.statements import Step
from eagertrace.graph.codegen.loops.steps import steps_of
from eagertrace.graph.codegen.program import Program, assemble
from eagertrace.graph.codegen.regions import Region, native_regions
from eagertrace.graph.codegen.stitching import stitch
from eagertrace.graph.codegen.traffic import count_traffic
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.printer import to_python
from eagertrace.graph.passes.batch_norm import unfold_batch_norms
from eagertrace.graph.passes.decompositions.encoder import decompose_encoders
from eagertrace.graph.passes.decompositions.lstm import decompose_lstms
from eagertrace.graph.passes.fuse import fuse as label_kernels
from eagertrace.graph.passes.pipeline import optimize
from eagertrace.graph.passes.rules import Pass
from eagertrace.graph.runtime.dropout import use_quick_draws
from eagertrace.graph.runtime.executable import load
from eagertrace.graph.stages import show
from eagertrace.ops.settings import COLLECTOR

Instrument = Callable[[Region, list[Step]], list[Step]]


@COLLECTOR.held(False)  # Compiling makes many objects and frees few.
def compile_graph(graph: Graph, passes: Sequence[Pass]) -> Graph:
    """A copy of the graph, optimised, in which one node calls each region's machine code."""
    show("recorded", lambda: to_python(graph))
    # The labels of `fuse` are for a reader. The fusion itself comes below.
    graph = optimize(graph, [each for each in passes if each is not label_kernels])
    show("optimized", lambda: to_python(graph))
    unfold_batch_norms(graph)  # An epilogue does the same, and needs no copy of the weight.
    if graph.is_recorded:  # One that was built by hand has no strides, and runs op by op.
        lower(graph)
    return graph


def lower(graph: Graph, instrument: Instrument = lambda region, steps: steps) -> None:
    """Compile an optimised graph in place. A profile adds steps that read the clock."""
    plan_cuda_graphs(graph)
    if not may_execute():
        return
    decompose_lstms(graph)
    decompose_encoders(graph)
    use_quick_draws(graph)  # Dropout's masks get a kernel of their own.
    regions = native_regions(graph)
    show("regions", lambda: "\n".join(map(str, regions)))
    programs = [generate_program(region, instrument) for region in regions]
    calls = stitch(graph, regions, programs)  # One node in the place of each region.
    load(calls)  # Only here is machine code made, or fetched from the cache.


def generate_program(region: Region, instrument: Instrument) -> Program:
    loops = fuse(region.statements)
    show("loops", lambda: loops_text(loops))
    steps = in_bands(replicate_small_steps(steps_of(loops)))
    steps = instrument(region, count_traffic(steps))
    outputs = list(region.results.values())
    program = assemble(steps, region.inputs, outputs, fails_first=checks_come_first(loops))
    show("program", program.listing)
    return program
