"""What torch's Python functions do to tensors without dispatching an op."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor

from eagertrace.ops.private import torch_catalog
from eagertrace.tracing.record.tape import Unrecordable
from eagertrace.tracing.sources import user_line
from eagertrace.tracing.watch.listener import After

if TYPE_CHECKING:
    from eagertrace.tracing.record.recorder import Recorder

MAX_READ = 1024  # Elements that Python may read from one tensor; each is compared in a replay.

# Functions that look only at what the guards and the recorded types fix.
_METADATA = frozenset(
    {"size", "dim", "ndimension", "numel", "nelement", "stride", "element_size", "get_device"}
    | {"is_contiguous", "is_floating_point", "is_complex", "is_signed", "is_conj", "is_neg"}
    | {"is_inference", "is_same_size", "result_type", "has_names", "dense_dim", "sparse_dim"}
    | {"__len__", "type", "to", "_is_zerotensor", "sym_size", "sym_numel"}
)


def before_call(
    recorder: Recorder, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> After | None:
    name = getattr(function, "__name__", "").partition(".")[0]  # Without an overload's.
    if name == "linalg_matrix_rank" and kwargs.get("out") is not None:
        raise Unrecordable(
            "it calls matrix_rank with out=",
            "Torch leaves that tensor unwritten while ops are recorded. Use the result.",
        )
    if name in torch_catalog.BYPASSING or name.startswith(torch_catalog.RAW_WRITERS):
        raise _unseen(f"calls {name}()")
    recorder.uninitialised.is_asked_for = "empty" in name
    recorder.copies_data = name in ("tensor", "new_tensor")
    if name == "one_hot" and _is_count([*args[1:], kwargs.get("num_classes")][0]):
        recorder.only_validates = True  # Its scatter raises for a class out of range, too.
        return lambda result: setattr(recorder, "only_validates", False)
    if name == "run_backward":
        nodes = recorder.history.before_backward(recorder.watch, *args[1:], **kwargs)
        return recorder.second_formulas.follow(nodes if recorder.stands_in else (), args[4])
    if name in ("quantile", "nanquantile"):
        _check_quantiles(recorder, name, [*args[1:], kwargs.get("q")][0])
    if name == "requires_grad_":
        recorder.history.before_flag_is_set(args[0], *args[1:], *kwargs.values())
    elif name == "detach_":
        return recorder.then(recorder.history.detached_in_place, args[0])
    elif name not in _METADATA:
        # `x.view_as(y)` and `y.new_zeros(3)` need no more than the metadata of `y`.
        only_metadata = name.endswith(("_as", "_as_", "_like")) or name.startswith("new_")
        if name == "new_tensor" or name == "new":
            args, only_metadata = args[1:], False
        if not only_metadata and (tensors := list(_tensors((*args, *kwargs.values())))):
            recorder.consumed.difference_update(map(id, tensors))
            for tensor in _surely_read(name, args, kwargs):
                _check_values(recorder, name, tensor)
            return recorder.then(_after_call, recorder, name, tensors)
    return None


def _check_quantiles(recorder: Recorder, name: str, q: Any) -> None:
    """Under a mode, torch does not check that they lie between 0 and 1."""
    if isinstance(q, Tensor):
        if not ((q >= 0) & (q <= 1)).all():
            raise Unrecordable(f"it calls {name} with a bad q", "That raises.")
        _check_values(recorder, name, q)


def _is_count(argument: Any) -> bool:
    return type(argument) is int and argument > 0


def _surely_read(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """Those that an op may take as well: the second `i` of `x[i, [i]]` or `tensor_split(i, i)`."""
    if name == "tensor_split":
        return _tensors([*args[1:], kwargs.get("tensor_indices_or_sections")])
    if name in ("__getitem__", "__setitem__") and isinstance(args[1], tuple | list):
        return _tensors(part for part in args[1] if not isinstance(part, Tensor))
    return iter(())


def _after_call(recorder: Recorder, name: str, tensors: list[Tensor], result: Any) -> None:
    """A tensor that no op took, and that did not simply come back, was read by value."""
    unconsumed = [tensor for tensor in tensors if id(tensor) not in recorder.consumed]
    returned = {id(tensor) for tensor in _tensors((result,))} if unconsumed else ()
    for tensor in unconsumed:
        if id(tensor) not in returned:
            _check_values(recorder, name, tensor)
    if name == torch_catalog.PACK:
        _check_values(recorder, name, result[1])


def _check_values(recorder: Recorder, name: str, tensor: Tensor) -> None:
    if tensor.numel() > MAX_READ:
        raise Unrecordable(
            f"it reads {tensor.numel():,} values of a tensor into Python, with {name}",
            f"A replay checks at most {MAX_READ:,}. Keep the work in tensor ops.",
        )
    if tensor.numel():
        recorder.tape.source = user_line()
        recorder.tape.check(recorder.tape.value(tensor), tensor.tolist())


def before_attribute(
    recorder: Recorder, tensor: Tensor, name: str, store: bool, value: Any
) -> None:
    if name in torch_catalog.BYPASSING:
        raise _unseen(f"reads {name}")
    if not store or name in (*torch_catalog.GRAD_NAMES, "real", "imag"):
        return
    if name == "requires_grad":
        recorder.history.before_flag_is_set(tensor, value)
    elif name == "data" and isinstance(value, Tensor):
        recorder.history.before_data_is_set(tensor, value)
    else:
        raise _unseen(f"sets {name}")


def _unseen(action: str) -> Unrecordable:
    return Unrecordable(
        f"it {action} on a tensor",
        "What happens that way is no tensor op, so a replay would miss it. "
        "Use torch ops, or move it out of the traced function.",
    )


def _tensors(items: Any) -> Iterator[Tensor]:
    pending = list(items)
    seen = set()
    while pending:
        item = pending.pop()
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, list | tuple) and id(item) not in seen:
            seen.add(id(item))
            pending += item
