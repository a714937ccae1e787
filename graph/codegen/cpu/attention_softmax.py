"""The softmax within attention, on one row of scores in scratch memory."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from eagertrace.graph.codegen.llvm import elementary
from eagertrace.graph.codegen.llvm.values import I32, Index, Register
from eagertrace.graph.codegen.loops.primitives import TYPES, widened


class Softmax(NamedTuple):
    """What shapes the code. A row is a whole number of vectors, of which the last may be spare."""

    stored: torch.dtype  # Of attention's operands. Torch rounds the numerators to it.
    scale: float
    mask_dtype: torch.dtype | None
    hides_nan_below: int  # Keys.

    @property
    def dtype(self) -> torch.dtype:
        return widened(self.stored)

    def mask(
        self, scores: Register, length: Index, visible: Index, mask: Register | None
    ) -> Register:
        """Scale and mask products in place, hide all but the first `visible`, and give the peak."""
        b, element = scores.builder, TYPES[self.dtype]
        lanes = b.target.lanes(element)
        lowest = b.constant(-math.inf, element.vector(lanes))
        largest = b.variable(lowest)
        with b.loop(0, length, lanes) as column:
            is_visible = b.iota(lanes) < (visible - column).to(I32)
            score = b.load(scores + column, lanes) * self.scale
            if mask is not None:
                term = b.load(mask + column, lanes, is_visible)
                score += b.select(term, 0, lowest) if self.mask_dtype == torch.bool else term
            score = b.select(is_visible, score, lowest)
            b.store(scores + column, score)
            largest.value = larger(score, largest.value)
        return b.reduce(larger, largest.value)

    def exponentiate(
        self, scores: Register, length: Index, peak: Register, keys: Register
    ) -> Register:
        """Turn masked scores into numerators in place, and give their sum."""
        b, element = scores.builder, TYPES[self.dtype]
        lanes, is_masked = b.target.lanes(element), peak == -math.inf
        peak, total = b.select(is_masked, 0, peak), b.variable(0, element.vector(lanes))
        with b.loop(0, length, lanes) as column:
            weight = self.exp(b.load(scores + column, lanes) - peak)
            if self.hides_nan_below:
                weight = b.select(is_masked & (keys < self.hides_nan_below), 0, weight)
            b.store(scores + column, weight.to(TYPES[self.stored]))
            total.value += weight
        return b.reduce("add", total.value)

    def exp(self, exponent: Register) -> Register:
        """Subnormal weights are slow and change no sum. Torch drops them too."""
        is_negligible = exponent < math.log(torch.finfo(self.dtype).tiny)
        select = exponent.builder.select
        return select(is_negligible, 0, elementary.normal_exp(select(is_negligible, 0, exponent)))


def normaliser(peak: Register, total: Register) -> Register:
    """As in torch, a query whose keys are all masked gives zeros."""
    return peak.builder.select(peak == -math.inf, 1, 1 / total)


def larger(new: Register, old: Register) -> Register:
    """One instruction, which passes over a new NaN."""
    return new.builder.select(new > old, new, old)
