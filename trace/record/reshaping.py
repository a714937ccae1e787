"""Arguments whose shape a call changes in place, as with `x.unsqueeze_(0)`."""

from collections.abc import Container
from typing import Any, NamedTuple

from torch import Tensor

from eagertrace.graph.ir.nodes import Node
from eagertrace.graph.runtime.python import Run
from eagertrace.ops.private.torch_tensors import set_versions, version_of
from eagertrace.ops.registry import Args, Op
from eagertrace.tracing.record.tape import Tape, Unrecordable


class ShapeChange(NamedTuple):
    position: int  # Of an input.
    op: Op
    args: Args
    is_known_after: bool  # The graph takes the tensor as this leaves it.


def changes_of(tape: Tape, with_numbers: Container[Node], *, standalone: bool) -> list[ShapeChange]:
    inputs = tape.graph.inputs
    for value, op, _, view in tape.reshaped:
        if standalone or value not in inputs or op.name == "as_strided_" or view in with_numbers:
            is_resize = op.name == "resize_"
            raise Unrecordable(
                f"it changes the shape or memory of a tensor in place, with {op.name}",
                "Make a new tensor instead." if is_resize else "Use the op without the underscore.",
                (view or next(iter(value.uses))).source,
                is_resize and value not in inputs,  # A buffer keeps its new shape.
            )
    return [ShapeChange(inputs.index(x.value), x.op, x.args, x.view is None) for x in tape.reshaped]


def with_changes(run: Run, changes: list[ShapeChange]) -> Run:
    """They are made first, since autograd may save the inputs. The graph gets aliases."""

    def reshaping(*inputs: Any) -> Any:
        aliases, outputs = list(inputs), None
        changed = {change.position: inputs[change.position] for change in changes}
        counted = [tensor for tensor in changed.values() if not tensor.is_inference()]
        versions = list(map(version_of, counted))
        before = {position: tensor.detach() for position, tensor in changed.items()}
        for position, alias in before.items():
            aliases[position] = alias
        try:
            for position, op, args, is_known_after in changes:
                try:
                    op.run(args | {"input": inputs[position]})
                except RuntimeError:  # Its memory cannot grow, as the call itself will say.
                    return None
                if is_known_after:
                    aliases[position] = inputs[position].detach()
            outputs = run(*aliases)
        finally:
            if outputs is None:
                for position, tensor in changed.items():
                    _give_layout(tensor, before[position])
                set_versions(counted, versions)
        return outputs

    return reshaping


def _give_layout(tensor: Tensor, like: Tensor) -> None:
    tensor.as_strided_(like.shape, like.stride(), like.storage_offset())
