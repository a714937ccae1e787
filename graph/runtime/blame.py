"""From an error in generated code to the line of the user's that was recorded there."""

import linecache
from collections.abc import Callable, Mapping

from eagertrace.graph.ir.nodes import Node
from eagertrace.graph.ir.printer import printable
from eagertrace.ops.checks import CheckFailed


def blame(name: str, nodes: Mapping[int, Node], offset: int) -> Callable[[Exception], None]:
    """A function that adds to an error the place of the node on whose line it was caught.

    `nodes` are keyed by their line numbers less `offset`. They are not kept alive.
    """
    places = {
        line + offset: (node.name, node.module, node.source, node.op.obeys_modes)
        for line, node in nodes.items()
    }

    def annotate(error: Exception) -> None:
        place = error.__traceback__ and places.get(error.__traceback__.tb_lineno)
        if place:
            error.add_note(_note(name, *place))
            *_, source, is_op = place
            if is_op and isinstance(error, CheckFailed):
                error.source = source

    return annotate


def _note(graph: str, node: str, module: str, source: tuple[str, int] | None, is_op: bool) -> str:
    what = f"at the node {node}" if is_op else "in native code whose first check is"
    lines = [f"In the replay of {graph}, {what}" + (f" in {module}" if module else "")]
    if source is not None:
        lines.append(f'  File "{source[0]}", line {source[1]}')
        lines.append(f"    {linecache.getline(*source).strip()}".rstrip())
    return "\n".join(printable(line) for line in lines if line)
