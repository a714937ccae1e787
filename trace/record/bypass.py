"""What torch's Python functions do to tensors without dispatching an op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from eagertrace.ops.containers import SEQUENCES, tensors_in
from eagertrace.ops.private import torch_catalog
from eagertrace.ops.private.torch_checkpoints import SAVE_OTHERWISE
from eagertrace.tracing.record.history import History
from eagertrace.tracing.record.tape import Tape, Unrecordable
from eagertrace.tracing.record.uninitialised import UninitialisedTensors
from eagertrace.tracing.sources import user_line
from eagertrace.tracing.watch.listener import After

MAX_READ = 1024  # Elements that Python may read from one tensor; each is compared in a replay.

# Functions that look only at what the guards and the recorded types fix.
_METADATA = frozenset(
    {"size", "dim", "ndimension", "numel", "nelement", "stride", "element_size", "get_device"}
    | {"is_contiguous", "is_floating_point", "is_complex", "is_signed", "is_conj", "is_neg"}
    | {"is_inference", "is_same_size", "result_type", "has_names", "dense_dim", "sparse_dim"}
    | {"__len__", "type", "to", "_is_zerotensor", "sym_size", "sym_numel"}
)


class Bypass:
    """Records what these functions do, where it can, and refuses the call where it cannot."""

    def __init__(
        self,
        tape: Tape,
        history: History,
        uninitialised: UninitialisedTensors,
        then: Callable[..., After],
    ) -> None:
        self.tape, self.history, self.uninitialised = tape, history, uninitialised
        self._then = then  # Puts work off until the function has returned.
        self.consumed: set[int] = set()  # The ids of the tensors that ops have taken lately.
        self.only_validates = False  # Torch reads values just to raise, as a later op would.
        self.copies_data = False  # The running function keeps no array that it is given.

    def before_call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> After | None:
        if name == "linalg_matrix_rank" and kwargs.get("out") is not None:
            raise Unrecordable(
                "it calls matrix_rank with out=",
                "Torch leaves that tensor unwritten while ops are recorded. Use the result.",
            )
        if name in SAVE_OTHERWISE and self.history.saves is not None:
            raise Unrecordable(
                f"it calls {name} inside a checkpoint",
                "That saves other tensors while ops are recorded. Call it outside the checkpoint.",
            )
        if name in torch_catalog.BYPASSING or name.startswith(torch_catalog.RAW_WRITERS):
            raise _unseen(f"calls {name}()")
        self.uninitialised.is_asked_for = "empty" in name
        self.copies_data = name in ("tensor", "new_tensor")
        if name == "one_hot" and _is_count([*args[1:], kwargs.get("num_classes")][0]):
            self.only_validates = True  # Its scatter raises for a class out of range, too.
            return lambda result: setattr(self, "only_validates", False)
        if name in ("quantile", "nanquantile"):
            self._check_quantiles(name, [*args[1:], kwargs.get("q")][0])
        if name == "requires_grad_":
            self.history.before_flag_is_set(args[0], *args[1:], *kwargs.values())
        elif name == "detach_":
            return self._then(self.history.detached_in_place, args[0])
        elif name not in _METADATA:
            # `x.view_as(y)` and `y.new_zeros(3)` need no more than the metadata of `y`.
            only_metadata = name.endswith(("_as", "_as_", "_like")) or name.startswith("new_")
            if name == "new_tensor" or name == "new":
                args, only_metadata = args[1:], False
            if not only_metadata and (tensors := _tensors((*args, *kwargs.values()))):
                self.consumed.difference_update(map(id, tensors))
                for tensor in _surely_read(name, args, kwargs):
                    self._check_values(name, tensor)
                return self._then(self._after_call, name, tensors)
        return None

    def before_attribute(self, tensor: Tensor, name: str, store: bool, value: Any) -> None:
        if name in torch_catalog.BYPASSING:
            raise _unseen(f"reads {name}")
        if not store or name in (*torch_catalog.GRAD_NAMES, "real", "imag"):
            return
        if name == "requires_grad":
            self.history.before_flag_is_set(tensor, value)
        elif name == "data" and isinstance(value, Tensor):
            self.history.before_data_is_set(tensor, value)
        else:
            raise _unseen(f"sets {name}")

    def _check_quantiles(self, name: str, q: Any) -> None:
        """Under a mode, torch does not check that they lie between 0 and 1."""
        if isinstance(q, Tensor):
            if not ((q >= 0) & (q <= 1)).all():
                raise Unrecordable(f"it calls {name} with a bad q", "That raises.")
            self._check_values(name, q)

    def _after_call(self, name: str, tensors: list[Tensor], result: Any) -> None:
        """A tensor that no op took, and that did not simply come back, was read by value."""
        unconsumed = [tensor for tensor in tensors if id(tensor) not in self.consumed]
        returned = {id(tensor) for tensor in _tensors(result)} if unconsumed else ()
        for tensor in unconsumed:
            if id(tensor) not in returned:
                self._check_values(name, tensor)
        if name == torch_catalog.PACK:
            self._check_values(name, result[1])

    def _check_values(self, name: str, tensor: Tensor) -> None:
        if tensor.numel() > MAX_READ:
            raise Unrecordable(
                f"it reads {tensor.numel():,} values of a tensor into Python, with {name}",
                f"A replay checks at most {MAX_READ:,}. Keep the work in tensor ops.",
            )
        if tensor.numel():
            self.tape.source = user_line()
            self.tape.check(self.tape.value(tensor), tensor.tolist())


def _is_count(argument: Any) -> bool:
    return type(argument) is int and argument > 0


def _surely_read(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Those that an op may take as well: the second `i` of `x[i, [i]]` or `tensor_split(i, i)`."""
    if name == "tensor_split":
        return _tensors([*args[1:], kwargs.get("tensor_indices_or_sections")])
    if name in ("__getitem__", "__setitem__") and isinstance(args[1], tuple | list):
        return _tensors([part for part in args[1] if not isinstance(part, Tensor)])
    return []


def _unseen(action: str) -> Unrecordable:
    return Unrecordable(
        f"it {action} on a tensor",
        "What happens that way is no tensor op, so a replay would miss it. "
        "Use torch ops, or move it out of the traced function.",
    )


def _tensors(value: Any) -> list[Tensor]:
    return tensors_in(value, SEQUENCES)  # Torch's functions take no dicts of tensors.
