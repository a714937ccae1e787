"""The arguments of a call of the model, and how a batch becomes them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from eagertrace.graph.ir.signature import Slot, build, describe, map_parts
from eagertrace.ops.containers import tensors_in


class ModelCall(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def key(self) -> Hashable:
        """Equal for calls that differ only in the values of their tensors."""
        tree, tensors, others = self._parts()
        for other in others:
            if not isinstance(other, Hashable):
                kind = type(other).__name__
                raise TypeError(f"A prepared model takes tensors and plain values, not {kind}.")
        types = [(x.shape, x.dtype, x.device) for x in tensors]
        return repr(tree), *types, *map(type, others), *others

    def copied(self) -> ModelCall:
        tree, tensors, others = self._parts()
        return ModelCall(*build(tree, [*(x.clone() for x in tensors), *reversed(others)]))

    def _parts(self) -> tuple[Any, list[Tensor], list[Any]]:
        positions: dict[Tensor, int] = {}
        others: list[Any] = []

        def other(item: Any) -> Slot:
            others.append(item)
            return Slot(-len(others))

        tree = map_parts(
            lambda x: Slot(positions.setdefault(x, len(positions))) if isinstance(x, Tensor) else x,
            describe((*self,), other=other),
        )
        return tree, list(positions), others


class Example(NamedTuple):
    """The form of the call that `prepare` was given, without its tensors."""

    positional: int
    starts_with_dict: bool
    keywords: list[str]  # Those that hold tensors.
    options: dict[str, Any]  # The others.

    @staticmethod
    def of(call: ModelCall) -> Example:
        keywords = [name for name, value in call.kwargs.items() if tensors_in(value)]
        options = {name: value for name, value in call.kwargs.items() if name not in keywords}
        starts_with_dict = bool(call.args) and isinstance(call.args[0], Mapping)
        return Example(len(call.args), starts_with_dict, keywords, options)

    def call_for(self, batch: Any) -> ModelCall:
        """The call of this form. Further items of a tuple, such as labels, are left out."""
        if isinstance(batch, Mapping) and not self.starts_with_dict:
            call = ModelCall((), self.options | dict(batch))
        else:
            items = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
            if self.keywords and self.positional + len(self.keywords) > 1:
                names = ", ".join(self.keywords)
                raise ValueError(f"The example call passed {names} by name, so give dicts.")
            if len(items) < self.positional:
                raise ValueError(
                    f"A batch has {len(items)} of the example call's {self.positional} arguments."
                )
            named = dict(zip(self.keywords, items))
            call = ModelCall(items[: self.positional], self.options | named)
        if missing := [name for name in self.keywords if name not in call.kwargs]:
            raise ValueError(f"A batch lacks {missing[0]}, which the example call had.")
        return call
