"""Running a `Graph`: what its fetches and feeds stand for, and which plan computes them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from torch import Tensor

from eagertrace.graph.ir.graph import AnyGraph, Graph
from eagertrace.graph.ir.lookup import expand
from eagertrace.graph.ir.nodes import Value
from eagertrace.graph.passes.pipeline import PASSES, Passes, built_in, edit, optimize
from eagertrace.graph.passes.rules import Pass
from eagertrace.graph.runtime.extraction import extract
from eagertrace.graph.runtime.feeding import Runner
from eagertrace.graph.runtime.python import Run
from eagertrace.graph.variants import ByKind
from eagertrace.ops.private import system
from eagertrace.ops.symbolic import is_observed

COMPILE_AFTER = 2  # Runs as recorded that earn a part of an optimised graph its own compile.
MAX_REQUESTS = 256  # Kinds of fetch and feed that a graph keeps plans for.

Fetch = Value | str
Names = str | dict[str, str]  # What a fetch stands for: one name, or several by a glob's matches.


class Request:
    """One choice of fetches and feeds, with the plan for it."""

    def __init__(self, session: Session, fetches: Sequence[Fetch], feeds: Sequence[Fetch]) -> None:
        graph = session.graph
        self.wanted = [_names(graph, fetch) for fetch in fetches]
        self.labels = [list(_labelled(graph, key)) for key in feeds]
        fetched = [name for names in self.wanted for name in _listed(names)]
        self.positions = list(range(len(fetched)))
        self.copied = set[int]()  # Of the outputs that are the graph's or the caller's own.
        self.runs_to_compile = -1
        self.passes = built_in(graph.lineage.passes)
        inputs = {value.name for value in graph.inputs}
        feeds_only_inputs = all(map(inputs.issuperset, self.labels))
        if feeds_only_inputs and fetched and set(fetched) == set(graph.interface.output_names):
            self.positions = [graph.interface.output_names.index(name) for name in fetched]
            self.copied = {n for n, value in enumerate(graph.outputs) if value.is_outside}
            self.runner = session.whole
            return
        # The passes merged and removed values, so the others are found in the graph as it was.
        fed = {label: name for key in feeds for label, name in _labelled(graph, key).items()}
        self.part = extract(graph.lineage.origin or graph, fetched, fed)
        self.runner = session.new_runner(self.part, None)
        if graph.lineage.origin is not None and graph.is_recorded:
            self.runs_to_compile = COMPILE_AFTER

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        if self.runs_to_compile == 0 and not is_observed():
            optimized = optimize(self.part, self.passes)
            self.runner = Runner(self.part, optimized)
            self.copied = {n for n, value in enumerate(optimized.outputs) if value.is_outside}
        if not is_observed():  # Such a run is op by op, and may be being traced.
            self.runs_to_compile -= 1
        feed = {label: value for labels, value in zip(self.labels, values) for label in labels}
        outputs = self.runner(feed)
        results = (outputs[n].clone() if n in self.copied else outputs[n] for n in self.positions)
        return [
            next(results) if isinstance(names, str) else {path: next(results) for path in names}
            for names in self.wanted
        ]


class Session:
    """The plans by which one version of a graph runs."""

    def __init__(self, graph: Graph, new_runner: Callable[..., Run]) -> None:
        self.graph, self.version = graph, graph.version
        self.new_runner = new_runner  # Takes what `Runner` does. Open graphs need one that traces.
        self._requests = ByKind[Request](MAX_REQUESTS)

    @system.cached_property
    def whole(self) -> Run:
        unoptimized = self.graph.lineage.unoptimized or self.graph.lineage.origin
        return self.new_runner(unoptimized or self.graph, unoptimized and self.graph)

    def run(self, fetches: Sequence[Fetch], feed: Mapping[Any, Any]) -> list[Any]:
        if not isinstance(feed, Mapping):
            raise TypeError(f"A feed is a dict of tensors by name, not a {type(feed).__name__}.")
        key = tuple(fetches), tuple(feed)
        request = self._requests.get(key, lambda: Request(self, fetches, list(feed)))
        return request(list(feed.values()))

    def run_whole(self, feed: Mapping[str, Any]) -> Sequence[Any]:
        """All of the graph's results, in a row."""
        interface = self.graph.interface
        is_whole = interface.call is not None or interface.output_names
        return self.whole(feed) if is_whole else self.run(self.graph.results, feed)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        graph, interface = self.graph, self.graph.interface
        if interface.call is not None:
            return interface.call(self.whole, args, kwargs)
        feed = feed_for(graph, args, kwargs)
        if interface.output_names:
            outputs = zip(graph.outputs, self.whole(feed))
            results: list[Tensor] = [t.clone() if value.is_outside else t for value, t in outputs]
        else:
            results = self.run(graph.results, feed)
        if interface.output_labels:
            return dict(zip(interface.output_labels, results))
        return results[0] if len(results) == 1 else tuple(results)


def feed_for(graph: Graph, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The inputs by name, from the arguments of a call."""
    if graph.interface.feed is not None:
        return graph.interface.feed(args, kwargs)
    if len(args) > len(graph.inputs):
        raise TypeError(f"{graph.name} takes {len(graph.inputs)} inputs, not {len(args)}.")
    feed = dict(zip((value.name for value in graph.inputs), args), **kwargs)
    known = [value.name for value in (*graph.inputs, *(graph.lineage.origin or graph).inputs)]
    unknown = [name for name in feed if name not in known]
    if unknown and graph.lineage.origin is not None:
        raise TypeError(f"{graph.name} has no input {unknown[0]!r}, only {sorted(set(known))}.")
    return feed


def optimized(
    graph: AnyGraph,
    fetches: Sequence[Fetch] | None,
    feeds: Sequence[Fetch],
    passes: Sequence[Pass] | None,
) -> AnyGraph:
    passes = PASSES if passes is None else Passes(passes)
    part = source = edit(graph.lineage.origin or graph, passes)
    is_whole = fetches is None and not feeds
    has_own_results = source.outputs or source.is_recorded or source.is_open
    if is_whole and graph.lineage.unoptimized and graph.interface.output_names:
        part = edit(graph.lineage.unoptimized, passes)
    elif not (is_whole and has_own_results):
        part = _part(graph, source, graph.results if fetches is None else fetches, feeds)
    result = optimize(part, built_in(passes))
    result.lineage.origin, result.lineage.unoptimized = source, part
    return cast(AnyGraph, result)  # Copies keep the class.


def _part(graph: Graph, source: Graph, fetches: Sequence[Fetch], feeds: Sequence[Fetch]) -> Graph:
    """What `graph` calls these fetches and feeds, cut out of `source`."""
    wanted = [pair for fetch in fetches for pair in _labelled(graph, fetch).items()]
    fed = {label: name for key in feeds for label, name in _labelled(graph, key).items()}
    names = [name for _, name in wanted]
    part = extract(source, names, fed)
    part.interface.output_names = names
    if any(isinstance(_names(graph, fetch), dict) for fetch in fetches):
        part.interface.output_labels = [label for label, _ in wanted]
    if fed:
        order = {label: position for position, label in enumerate(fed)}
        part.inputs.sort(key=lambda value: order.get(value.name, len(order)))
        part.interface.feed = None
    return part


def _names(graph: Graph, fetch: Fetch) -> Names:
    """What a fetch stands for in the graph as it was before the passes."""
    source = graph.lineage.origin or graph
    if isinstance(fetch, str):
        return expand(source, fetch)
    if not isinstance(fetch, Value):
        kind = type(fetch).__name__
        raise TypeError(f"Fetch and feed take graph values or names, not {kind}.")
    owner = fetch.graph.lineage.origin or fetch.graph
    if (owner.lineage.unedited or owner) is not (source.lineage.unedited or source):
        raise ValueError(f"{fetch!r} is from another graph.")
    if not fetch.is_output:
        return fetch.name
    position = fetch.graph.outputs.index(fetch)
    if fetch.graph.interface.output_names:
        return fetch.graph.interface.output_names[position]
    result = source.outputs[position]
    writer = source.last_writer(result)
    return result.name if writer is None else f"{result.name}@{writer.name}"


def _labelled(graph: Graph, fetch: Fetch) -> dict[str, str]:
    """The names that a fetch stands for, by what the user would call each."""
    names = _names(graph, fetch)
    if isinstance(names, dict):
        return names
    label = fetch if isinstance(fetch, str) else fetch.name
    return {names if label == f"{names}:0" else label: names}


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names.values())
