"""The public `Graph`: the plain IR, with ways to build it by hand, run it, draw it and save it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from eagertrace.eager.data import as_tensor
from eagertrace.eager.names import name_of, scoped
from eagertrace.graph.formats.files import FilePath
from eagertrace.graph.formats.loading import read_graph
from eagertrace.graph.formats.saving import save
from eagertrace.graph.ir import graph as ir
from eagertrace.graph.ir.nodes import Value
from eagertrace.graph.ir.printer import namespace, to_python
from eagertrace.graph.ir.types import TensorType
from eagertrace.graph.passes.pipeline import built_in, optimize
from eagertrace.graph.passes.rules import Pass
from eagertrace.graph.runtime.feeding import Runner, checked_inputs
from eagertrace.graph.runtime.fetching import Fetch, Session, feed_for, optimized
from eagertrace.graph.view.changes import Changes
from eagertrace.graph.view.outline import outline
from eagertrace.graph.view.picture import Picture
from eagertrace.graph.view.profile import Profile
from eagertrace.ops.registry import Args, Op
from eagertrace.tracing.sizes.serving import OpenRunner, recorded_at

_OTHER_FORMATS = {
    ".onnx": "graph.to_onnx(path)",
    **dict.fromkeys([".html", ".htm", ".svg"], "graph.show().save(path) for a picture"),
    **dict.fromkeys([".png", ".jpg", ".pdf"], 'graph.show().save("graph.svg") for a picture'),
}


class Graph(ir.Graph):
    """One program over tensors, recorded by `capture` or built by hand from placeholders."""

    _session: Session | None = None

    @property
    def session(self) -> Session:
        """The plans by which it runs. An edit drops them."""
        session = self._session
        if session is None or session.version != self.version:
            session = self._session = Session(self, _new_runner)
        return session

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Graph cannot be pickled or deep-copied. Use save and load, or graph.copy(), which "
            "shares the weights."
        )

    def __str__(self) -> str:
        return to_python(self)

    def namespace(self) -> dict[str, Any]:
        """The globals that the printed graph needs: `exec(str(graph), graph.namespace())`."""
        return namespace(self)

    def __repr__(self) -> str:
        return outline(self)

    def _repr_html_(self) -> str:
        return self.show()._repr_html_()

    def show(self, depth: int | None = None, module: str | None = None) -> Picture:
        """A picture of the graph, or of the modules with this path or glob.

        `depth` levels of boxes are open; by default, as many as fit on a page.
        """
        return Picture(self, depth, module)

    def changes(self) -> Changes:
        """Before and after: what each pass did to make this graph, or would do to it."""
        graph = self if self.lineage.origin else self.optimize()
        return Changes(graph.lineage.replayed or graph)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Time, FLOPs and bytes of each kernel and module, when optimised, on these arguments.

        Tensors that the graph writes to, and the random stream, are left as they were.
        """
        graph = self if self.lineage.origin else self.optimize()
        inputs = checked_inputs(graph, feed_for(graph, args, kwargs))
        if graph.lineage.replayed is not None:  # One program for all sizes is what is timed.
            return Profile(graph.lineage.replayed, inputs)
        if graph.is_open:
            typed, inputs = recorded_at(graph.lineage.unoptimized or graph, inputs)
            return Profile(optimize(typed, built_in(graph.lineage.passes)), inputs)
        return Profile(graph, inputs)

    def placeholder(
        self,
        name: str = "placeholder",
        shape: Sequence[int | None] | None = None,
        dtype: torch.dtype | None = None,
        default: Any = None,
    ) -> Value:
        """Add an input. None stands for an unknown size, or as the shape for an unknown rank."""
        if default is not None:
            default = as_tensor(default, dtype)
            dtype = default.dtype
        value = self.add_input(
            TensorType(dtype, None if shape is None else tuple(shape)), scoped(name)
        )
        value.default = default
        return value

    def constant(self, value: Any, name: str | None = None) -> Value:
        """Add a constant. A tensor is not copied: the graph follows later changes to it."""
        return self.constant_for(as_tensor(value), name and scoped(name))

    def _name_for(self, tensor: Tensor) -> str:
        return name_of(tensor) or scoped("constant")

    def apply(self, op: Op, args: Args, name: str | None = None) -> Any:
        return super().apply(op, args, scoped(name or op.name))

    def run(self, fetch: Fetch | Sequence[Fetch], feed: Mapping[Any, Any] | None = None) -> Any:
        """Compute the fetched values, given by value, name, module path or glob.

        A list gives a list, and a glob a dict. `feed` may set any value, and what lies behind it
        is then not run.
        """
        if isinstance(fetch, Value | str):
            return self.session.run([fetch], {} if feed is None else feed)[0]
        return self.session.run(_listed(fetch), {} if feed is None else feed)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the whole graph, with the arguments of the function that was captured."""
        return self.session.call(args, kwargs)

    def optimize(
        self,
        fetch: Fetch | Sequence[Fetch] | None = None,
        feed: Fetch | Sequence[Fetch] = (),
        passes: Sequence[Pass] | None = None,
    ) -> Graph:
        """A new, faster graph that computes the fetched values, or else all results.

        The values named in `feed` become its first inputs. `passes` is as for `trace`.
        """
        return optimized(self, None if fetch is None else _listed(fetch), _listed(feed), passes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph and its tensors, as they are now, to one file that `load` opens."""
        suffix = Path(path).suffix.lower()
        if suffix in _OTHER_FORMATS:
            raise ValueError(
                f"Graph.save writes a file for et.load, not {suffix}. Use {_OTHER_FORMATS[suffix]}."
            )
        save(self, path)

    def to_onnx(self, path: str | os.PathLike[str], *, keep_checks: bool = False) -> None:
        """Write an ONNX model. It needs the `onnx` package.

        A graph with a check on its inputs' values is refused, unless `keep_checks`: then the model
        fails where the graph would raise.
        """
        from eagertrace.graph.formats.onnx import export  # It loads that package.

        export(self, path, keep_checks)


def load(path: FilePath, device: torch.device | str | None = None) -> Graph:
    """Open a file that `Graph.save` wrote, with its tensors on `device` or else on the CPU.

    Raises `FormatError`, with the cause, for a file that is damaged, foreign or too new.
    """
    return read_graph(Graph(), path, device)


def _new_runner(graph: ir.Graph, optimized: ir.Graph | None) -> Runner | OpenRunner:
    return (OpenRunner if graph.is_open else Runner)(graph, optimized)


def _listed(fetch: Any) -> list[Fetch]:
    is_several = isinstance(fetch, Iterable) and not isinstance(fetch, Value | str | Tensor)
    return list(fetch) if is_several else [fetch]
