"""Whether the layout of tensors shows in a call's values, and not only in its speed."""

from collections.abc import Container, Sequence

from eagertrace.graph.ir.nodes import Value
from eagertrace.tracing.variables.follower import FinishedCall

# By the strides or the sizes of 1 that they find, these give a view or a copy.
_MAY_COPY = frozenset({"contiguous", "reshape", "reshape_as", "flatten", "ravel", "sum_to_size"})
_READ_STRIDES = frozenset(
    {"stride", "is_contiguous", "storage_offset", "dim_order", "as_strided", "as_strided_"}
)


def layout_shows(calls: Sequence[FinishedCall], compared: Container[Value | None]) -> bool:
    """It does if Python reads strides, or if a later write or `is` can tell a copy from none."""
    written_later: set[Value] = set()
    for call in reversed(calls):
        name = getattr(call.function, "__name__", "")
        values = [each for each in (*call.args[:1], *call.results) if type(each) is Value]
        if any(value.type.varies for value in values):
            may_copy = name in _MAY_COPY or (name == "to" and "memory_format" in call.kwargs)
            is_written = any(value.root in written_later for value in values)
            is_compared = all(value in compared for value in values)
            if name in _READ_STRIDES or (may_copy and (is_written or is_compared)):
                return True
        written_later.update(v.root for node in call.nodes for v in node.written)
    return False
