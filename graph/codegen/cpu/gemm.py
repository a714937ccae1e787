"""Which of the two gemms computes a product. Neither keeps a packed weight between calls."""

from __future__ import annotations

from eagertrace.graph.codegen.cpu.axes import Gemm, is_fixed, merged, volume
from eagertrace.graph.codegen.cpu.dot_gemm import add_dot_gemm
from eagertrace.graph.codegen.cpu.panel_gemm import add_panel_gemm
from eagertrace.graph.codegen.kernel import Operand, Planner, Result

# Summing the lanes of a dot product costs as much as about 50 steps of its depth with one row to a
# vector, and 4 with many. Few rows repay that at any depth, since packing would cost more.
_SHALLOWEST, _FEW_ROWS = 96, 8
# From here on, transposing the weight costs less than rearranging the activations and the sums.
_MANY_ROWS = 160


def add_gemm(plan: Planner, left: Operand, right: Operand, gemm: Gemm, result: Result) -> None:
    add = add_dot_gemm if _suits_dot_products(gemm) else add_panel_gemm
    add(plan, left, right, gemm, result)


def _suits_dot_products(gemm: Gemm) -> bool:
    """Either gemm is right for any number of rows. If that is fixed, the quicker one is known."""
    (depth, *others), rows = merged(gemm.depth), volume(gemm.rows)
    if others or depth.left != 1 or depth.right != 1:
        return False
    if not is_fixed(rows):
        return depth.size >= _SHALLOWEST
    return rows <= _FEW_ROWS or (depth.size >= _SHALLOWEST and rows < _MANY_ROWS)
