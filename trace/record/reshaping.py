"""Arguments whose shape a call changes in place, as with `x.unsqueeze_(0)`."""

from collections.abc import Container
from typing import Any

from torch import Tensor

from eagertrace.graph.ir.nodes import Node
from eagertrace.graph.runtime.python import Run
from eagertrace.ops.private.torch_tensors import set_versions, version_of
from eagertrace.ops.registry import Args, Op
from eagertrace.tracing.record.tape import Tape, Unrecordable

Change = tuple[int, Op, Args]  # The position of an input, and what is done to it.


def changes_of(tape: Tape, with_numbers: Container[Node], *, standalone: bool) -> list[Change]:
    inputs = tape.graph.inputs
    for value, op, view in tape.reshaped:
        if standalone or value not in inputs or op.name == "as_strided_" or view in with_numbers:
            raise Unrecordable(
                f"it changes the shape or memory of a tensor in place, with {op.name}",
                "Use the op without the underscore.",
                view.source,
            )
    return [(inputs.index(value), op, view.args.copy()) for value, op, view in tape.reshaped]


def with_changes(run: Run, changes: list[Change]) -> Run:
    """They are made first, since autograd may save the inputs. The graph gets aliases."""

    def reshaping(*inputs: Any) -> Any:
        aliases, outputs = list(inputs), None
        changed = {position: inputs[position] for position, _, _ in changes}
        counted = [tensor for tensor in changed.values() if not tensor.is_inference()]
        versions = list(map(version_of, counted))
        for position, tensor in changed.items():
            aliases[position] = tensor.detach()
        try:
            for position, op, args in changes:
                op.run(args | {"input": inputs[position]})
            outputs = run(*aliases)
        finally:
            if outputs is None:
                for position, tensor in changed.items():
                    _give_layout(tensor, aliases[position])
                set_versions(counted, versions)
        return outputs

    return reshaping


def _give_layout(tensor: Tensor, like: Tensor) -> None:
    tensor.as_strided_(like.shape, like.stride(), like.storage_offset())
