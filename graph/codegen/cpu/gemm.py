"""Which gemm computes a product. None of them keeps a packed weight between calls."""

from __future__ import annotations

from eagertrace.graph.codegen.cpu.axes import Axis, Gemm, is_fixed, merged, volume
from eagertrace.graph.codegen.cpu.dot_gemm import add_dot_gemm
from eagertrace.graph.codegen.cpu.panel_gemm import add_panel_gemm
from eagertrace.graph.codegen.cpu.prefetching import STREAMED
from eagertrace.graph.codegen.cpu.row_gemm import MOST_ROWS, SHALLOWEST, add_row_gemm
from eagertrace.graph.codegen.cpu.sparse_gemm import add_sparse_gemm, can_skip_zeros
from eagertrace.graph.codegen.cpu.weight_formats import plain
from eagertrace.graph.codegen.kernel import Operand, Planner, Result
from eagertrace.ops.variables.expressions import is_one, minimum, typical, varies

# Summing the lanes of a dot product costs as much as about 50 steps of its depth with one row to a
# vector, and 4 with many. Few rows repay that at any depth, since packing would cost more.
_DOT_DEPTH, _FEW_ROWS = 96, 8
# From here on, transposing the weight costs less than rearranging the activations and the sums.
_MANY_ROWS = 160


def add_gemm(
    plan: Planner,
    left: Operand,
    right: Operand,
    gemm: Gemm,
    result: Result,
    is_sparse: bool = False,
) -> None:
    rows = volume(gemm.rows)
    if is_sparse and can_skip_zeros(gemm):
        add_sparse_gemm(plan, left, right, gemm, result)
    elif _suits_dot_products(gemm):
        add_dot_gemm(plan, left, plain(right.dtype), [right], gemm, result)
    elif not _can_stream_rows(gemm, right) or (is_fixed(rows) and rows > MOST_ROWS):
        add_panel_gemm(plan, left, right, gemm, result)
    elif is_fixed(rows):
        add_row_gemm(plan, left, right, gemm, result)
    else:
        # On each call, one of the two is left with nothing to do.
        many = minimum(rows // (MOST_ROWS + 1), 1)  # An expression for `rows > MOST_ROWS`.
        first, *others = gemm.rows
        few_rows = (first._replace(size=first.size * (1 - many)), *others)
        add_row_gemm(plan, left, right, gemm._replace(rows=few_rows), result)
        add_panel_gemm(plan, left, right, gemm._replace(batch=(Axis(many),)), result)


def _can_stream_rows(gemm: Gemm, right: Operand) -> bool:
    if varies(gemm.batch, gemm.depth, gemm.columns[:3]):
        return False
    is_large = volume(gemm.depth) * gemm.columns.size * right.dtype.itemsize > STREAMED
    is_matrix = volume(gemm.batch) == len(merged(gemm.depth)) == 1
    is_deep = volume(gemm.depth) >= SHALLOWEST
    return is_large and is_deep and is_matrix and gemm.columns.right == 1 and bool(gemm.rows)


def _suits_dot_products(gemm: Gemm) -> bool:
    """It is right for any number of rows, and never much slower than the gemm on panels."""
    depth, *others = merged(gemm.depth)
    rows = volume(gemm.rows)
    if others or not is_one(depth.left) or not is_one(depth.right):
        return False
    if not is_fixed(rows):
        return typical(depth.size) >= _DOT_DEPTH
    return rows <= _FEW_ROWS or (typical(depth.size) >= _DOT_DEPTH and rows < _MANY_ROWS)
