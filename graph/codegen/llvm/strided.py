"""Loads and stores of lanes that lie a stride apart. Gather instructions are the last resort."""

from __future__ import annotations

from eagertrace.graph.codegen.llvm.values import BOOL, I64, Index, Register

LONGEST_SHUFFLED = 4  # Up to this stride, one wide masked access and a shuffle do it.


def load_lanes(address: Register, stride: Index, lanes: int, mask: Register | None) -> Register:
    b = address.builder
    if address.lanes > 1:
        return b.load(address + b.iota(lanes, I64) * stride, lanes, mask)
    if lanes == 1 or (isinstance(stride, int) and stride <= 1):
        return b.load(address, lanes, mask)
    if isinstance(stride, int):
        wide = b.load(address, lanes * stride, _spaced(address, stride, lanes, mask))
        return b.shuffle(wide, range(0, lanes * stride, stride))
    if mask is not None:
        return b.load(address + b.iota(lanes, I64) * stride, lanes, mask)
    vector = b.splat(b.load(address), lanes)
    for lane in range(1, lanes):
        address += stride
        vector = b.insert(vector, lane, b.load(address))
    return vector


def store_lanes(address: Register, stride: Index, vector: Register, mask: Register | None) -> None:
    b, lanes = address.builder, vector.lanes
    if lanes == 1 or (isinstance(stride, int) and stride <= 1):
        b.store(address, vector, mask)
    elif isinstance(stride, int):
        wide = b.shuffle(vector, [i // stride for i in range(lanes * stride)])
        b.store(address, wide, _spaced(address, stride, lanes, mask))
    elif mask is not None:
        b.store(address + b.iota(lanes, I64) * stride, vector, mask)
    else:
        for lane in range(lanes):
            b.store(address, vector[lane])
            address += stride


def _spaced(address: Register, stride: int, lanes: int, mask: Register | None) -> Register:
    """The mask of the elements that belong to lanes, among all that they span."""
    b, span = address.builder, range(lanes * stride)
    wanted = b.constant([i % stride == 0 for i in span], BOOL)
    return wanted if mask is None else wanted & b.shuffle(mask, [i // stride for i in span])
