"""Running a `Graph`: what its fetches and feeds stand for, and which plan computes them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from eagertrace.graph.ir.graph import Fetch, Graph
from eagertrace.graph.ir.lookup import expand
from eagertrace.graph.ir.nodes import Value
from eagertrace.graph.passes.pipeline import PASSES, Passes, built_in, edit, optimize
from eagertrace.graph.passes.rules import Pass
from eagertrace.graph.runtime.extraction import extract
from eagertrace.graph.runtime.feeding import Runner
from eagertrace.ops.private import torch_private

COMPILE_AFTER = 2  # Runs as recorded that earn a part of an optimised graph its own compile.
MAX_REQUESTS = 256  # Kinds of fetch and feed that a graph keeps plans for.

Names = str | dict[str, str]  # What a fetch stands for: one name, or several by a glob's matches.


class Request:
    """One choice of fetches and feeds, with the plan for it."""

    def __init__(self, graph: Graph, fetches: Sequence[Fetch], feeds: Sequence[Fetch]) -> None:
        self.wanted = [_names(graph, fetch) for fetch in fetches]
        self.labels = [list(_labelled(graph, key)) for key in feeds]
        fetched = [name for names in self.wanted for name in _listed(names)]
        self.positions = list(range(len(fetched)))
        self.copied = set[int]()  # Of the outputs that are the graph's or the caller's own.
        self.runs_to_compile = -1
        self.passes = built_in(graph.passes)
        inputs = {value.name for value in graph.inputs}
        if (
            graph.output_names
            and set(fetched) == set(graph.output_names)
            and all(label in inputs for labels in self.labels for label in labels)
        ):
            self.positions = [graph.output_names.index(name) for name in fetched]
            self.copied = {n for n, value in enumerate(graph.outputs) if value.is_outside}
            self.runner = _whole(graph)
            return
        # The passes merged and removed values, so the others are found in the graph as it was.
        fed = {label: name for key in feeds for label, name in _labelled(graph, key).items()}
        self.runner = Runner(extract(graph.origin or graph, fetched, fed))
        if graph.origin is not None and graph.is_recorded:
            self.runs_to_compile = COMPILE_AFTER

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        if self.runs_to_compile == 0:
            part = self.runner.graph
            optimized = optimize(part, self.passes)
            self.runner = Runner(part, optimized)
            self.copied = {n for n, value in enumerate(optimized.outputs) if value.is_outside}
        if not torch_private.is_transformed():  # Such a run is op by op, and may be being traced.
            self.runs_to_compile -= 1
        feed = {label: value for labels, value in zip(self.labels, values) for label in labels}
        outputs = self.runner(feed)
        results = (outputs[n].clone() if n in self.copied else outputs[n] for n in self.positions)
        return [
            next(results) if isinstance(names, str) else {path: next(results) for path in names}
            for names in self.wanted
        ]


def run(graph: Graph, fetches: Sequence[Fetch], feed: Mapping[Any, Any]) -> list[Any]:
    if not isinstance(feed, Mapping):
        raise TypeError(f"A feed is a dict of tensors by name, not a {type(feed).__name__}.")
    key = tuple(fetches), tuple(feed)
    if key not in graph.plans:
        if len(graph.plans) > MAX_REQUESTS:
            graph.plans.pop(next(iter(graph.plans)))
        graph.plans[key] = Request(graph, fetches, list(feed))
    return graph.plans[key](list(feed.values()))


def run_whole(graph: Graph, feed: Mapping[str, Any]) -> Sequence[Any]:
    """All of a graph's results, in a row."""
    is_whole = graph.calling is not None or graph.output_names
    return _whole(graph)(feed) if is_whole else run(graph, graph.results, feed)


def call(graph: Graph, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if graph.calling is not None:
        return graph.calling(_whole(graph), args, kwargs)
    feed = feed_for(graph, args, kwargs)
    if graph.output_names:
        outputs = zip(graph.outputs, _whole(graph)(feed))
        results: list[Tensor] = [t.clone() if value.is_outside else t for value, t in outputs]
    else:
        results = run(graph, graph.results, feed)
    if graph.output_labels:
        return dict(zip(graph.output_labels, results))
    return results[0] if len(results) == 1 else tuple(results)


def feed_for(graph: Graph, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The inputs by name, from the arguments of a call."""
    if graph.feeding is not None:
        return graph.feeding(args, kwargs)
    if len(args) > len(graph.inputs):
        raise TypeError(f"{graph.name} takes {len(graph.inputs)} inputs, not {len(args)}.")
    feed = dict(zip((value.name for value in graph.inputs), args), **kwargs)
    known = [value.name for value in (*graph.inputs, *(graph.origin or graph).inputs)]
    if graph.origin is not None and (unknown := [name for name in feed if name not in known]):
        raise TypeError(f"{graph.name} has no input {unknown[0]!r}, only {sorted(set(known))}.")
    return feed


def optimized(
    graph: Graph,
    fetches: Sequence[Fetch] | None,
    feeds: Sequence[Fetch],
    passes: Sequence[Pass] | None,
) -> Graph:
    passes = PASSES if passes is None else Passes(passes)
    part = source = edit(graph.origin or graph, passes)
    if fetches is None and not feeds and graph.unoptimized and graph.output_names:
        part = edit(graph.unoptimized, passes)
    elif (
        fetches is not None or feeds or not (source.outputs or source.is_recorded or source.is_open)
    ):
        part = _part(graph, source, graph.results if fetches is None else fetches, feeds)
    result = optimize(part, built_in(passes))
    result.origin, result.unoptimized = source, part
    return result


def _part(graph: Graph, source: Graph, fetches: Sequence[Fetch], feeds: Sequence[Fetch]) -> Graph:
    """What `graph` calls these fetches and feeds, cut out of `source`."""
    wanted = [pair for fetch in fetches for pair in _labelled(graph, fetch).items()]
    fed = {label: name for key in feeds for label, name in _labelled(graph, key).items()}
    part = extract(source, names := [name for _, name in wanted], fed)
    part.output_names = names
    if any(isinstance(_names(graph, fetch), dict) for fetch in fetches):
        part.output_labels = [label for label, _ in wanted]
    if fed:
        order = {label: position for position, label in enumerate(fed)}
        part.inputs.sort(key=lambda value: order.get(value.name, len(order)))
        part.feeding = None
    return part


def _whole(graph: Graph) -> Runner:
    if "whole" not in graph.plans:
        unoptimized = graph.unoptimized or graph.origin
        graph.plans["whole"] = Runner(unoptimized, graph) if unoptimized else Runner(graph)
    return graph.plans["whole"]


def _names(graph: Graph, fetch: Fetch) -> Names:
    """What a fetch stands for in the graph as it was before the passes."""
    source = graph.origin or graph
    if isinstance(fetch, str):
        return expand(source, fetch)
    if not isinstance(fetch, Value):
        kind = type(fetch).__name__
        raise TypeError(f"Fetch and feed take graph values or names, not {kind}.")
    owner = fetch.graph.origin or fetch.graph
    if (owner.unedited or owner) is not (source.unedited or source):
        raise ValueError(f"{fetch!r} is from another graph.")
    if not fetch.is_output:
        return fetch.name
    position = fetch.graph.outputs.index(fetch)
    if fetch.graph.output_names:
        return fetch.graph.output_names[position]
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
