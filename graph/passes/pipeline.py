"""The order of the passes, and the driver that runs them."""

from __future__ import annotations

import collections
import difflib
from collections.abc import Iterable, Sequence

from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.verifier import InvalidGraph, verify
from eagertrace.graph.passes.batch_norm import batch_norm_to_scale_and_shift, fold_batch_norm
from eagertrace.graph.passes.constants import fold_constants
from eagertrace.graph.passes.dead_code import remove_dead_code
from eagertrace.graph.passes.duplicates import merge_duplicates
from eagertrace.graph.passes.fuse import fuse
from eagertrace.graph.passes.identities import eliminate_identities
from eagertrace.graph.passes.in_place import remove_in_place
from eagertrace.graph.passes.rows import narrow_rows
from eagertrace.graph.passes.rules import Pass
from eagertrace.graph.passes.weight_only import absorb_dequantization
from eagertrace.graph.progress import counted


class Passes(tuple[Pass, ...]):
    """Passes in the order in which they run."""

    def __new__(cls, passes: Iterable[Pass]) -> Passes:
        if isinstance(passes, str) or not isinstance(passes, Iterable):
            raise TypeError(f"passes is a list, such as PASSES.adding(my_rule), not {passes!r}.")
        made = super().__new__(cls, passes)
        for each in made:
            if not callable(each):
                raise TypeError(f"A pass is a rule, or a function of a graph, not {each!r}.")
        return made

    def adding(self, *passes: Pass) -> Passes:
        """With these in front."""
        return Passes((*passes, *self))

    def without(self, *passes: Pass | str) -> Passes:
        """Less these, which may be given by name."""
        unwanted = self._names(passes)
        return Passes(each for each in self if pass_name(each) not in unwanted)

    def only(self, *passes: Pass | str) -> Passes:
        """Just these, which may be given by name, in their usual order."""
        wanted = self._names(passes)
        return Passes(each for each in self if pass_name(each) in wanted)

    def _names(self, passes: Iterable[Pass | str]) -> list[str]:
        names = list(dict.fromkeys(map(pass_name, self)))
        given = [each if isinstance(each, str) else pass_name(each) for each in passes]
        for name in given:
            if name not in names:
                nearest = difflib.get_close_matches(name, names) or names
                raise ValueError(f"There is no pass {name!r}. Did you mean {' or '.join(nearest)}?")
        return given

    def __repr__(self) -> str:
        return f"Passes([{', '.join(map(pass_name, self))}])"


def pass_name(each: Pass) -> str:
    return getattr(each, "__name__", type(each).__name__)


# These keep values, but not gradients: a graph that autograd follows gets only the first.
PASSES = Passes(
    [
        remove_dead_code,
        remove_in_place,
        eliminate_identities,
        absorb_dequantization,
        merge_duplicates,
        fold_constants,
        fold_batch_norm,
        batch_norm_to_scale_and_shift,
        remove_dead_code,
        narrow_rows,
        fuse,
    ]
)


def edit(graph: Graph, passes: Sequence[Pass]) -> Graph:
    """The graph after the user's own passes, or the graph itself if there are none.

    They may change what it computes, so they come first, and every way to run it starts from here.
    """
    own = [each for each in passes if each not in PASSES]
    if not own:
        return graph
    edited = optimize(graph, own)
    edited.lineage.unedited = graph.lineage.unedited or graph
    return edited


def built_in(passes: Sequence[Pass]) -> list[Pass]:
    """Those that `edit` leaves for later."""
    return [each for each in passes if each in PASSES]


def optimize(graph: Graph, passes: Sequence[Pass] = PASSES) -> Graph:
    """A copy of the graph after the passes. Its `log` says what each did."""
    earlier, graph = graph.lineage.passes, graph.copy()
    graph.lineage.passes = (*earlier, *passes)
    for each in counted(passes, "pass"):
        run_pass(graph, each)
    return graph


def run_pass(graph: Graph, each: Pass) -> str | None:
    """Run a pass in place. Give the line with which the log sums it up, if it gets one."""
    position, before = len(graph.log), _census(graph)
    if each(graph) is False:
        return None
    try:
        verify(graph)
    except InvalidGraph as error:
        raise InvalidGraph(f"the pass {pass_name(each)} broke the graph: {error}") from None
    after = _census(graph)
    changes = [
        f"{verb} {listed(ops)}"
        for verb, ops in (("removed", before - after), ("added", after - before))
        if ops
    ]
    if not changes:
        return None
    graph.log.insert(position, line := f"{pass_name(each)}: {'; '.join(changes)}")
    return line


def history(graph: Graph) -> tuple[Graph, Sequence[Pass]]:
    """A copy of the graph that an optimised one was made from, and the passes that lead from it."""
    start = graph.lineage.unoptimized or graph.lineage.origin or graph
    if not start.interface.output_names:  # A part was cut out after the user's passes had run.
        start = start.lineage.unedited or start
    start = start.copy()
    return start, graph.lineage.passes[len(start.lineage.passes) :]


def _census(graph: Graph) -> collections.Counter[str]:
    return collections.Counter([node.op.name for node in graph])


def listed(counts: collections.Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())
