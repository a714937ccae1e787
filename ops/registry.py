"""The one registry. An `Op` holds every fact about an operation."""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eagertrace.ops.costs import Flops
from eagertrace.ops.symbolic import Symbol, active_recorder

Number = bool | int | float | complex
Operand = Tensor | Number
Args = dict[str, Any]  # A call's arguments by parameter name, in order, defaults filled in.
Fact = bool | Callable[[Args], bool]  # Some facts depend on the arguments.
Samples = Callable[[], Iterable[tuple[tuple[Any, ...], dict[str, Any]]]]

REGISTRY: dict[str, Op] = {}
# The declared ops that may stand for an ATen overload ("add.Tensor"), each with a function from
# the overload's arguments to the op's, or to None if it does not apply.
DECLARED_FORMS: dict[str, list[tuple[Op, Callable[..., Args | None] | None]]] = {}
# What is known of ATen overloads that no declared op stands for, as arguments of `Op`.
FALLBACK_FACTS: dict[str, dict[str, Any]] = {}
SHAPE_RULES: dict[str, Callable[..., Any]] = {}  # By ATen overload: see ops/shapes/common.py.

_TENSORS = frozenset({Tensor, torch.nn.Parameter})
_NOTHING = frozenset({type(None)})
_SEQUENCES = frozenset({list, tuple})
_ACCEPTED = {
    "Tensor": _TENSORS,
    "Tensor | None": _TENSORS | _NOTHING,
    "Operand": _TENSORS | {bool, int, float, complex},
    "Operand | None": _TENSORS | {bool, int, float, complex} | _NOTHING,
    "Sequence[Tensor]": frozenset[type](),
    "Sequence[Tensor | None]": frozenset[type](),
}


class Kind(enum.Enum):
    POINTWISE = "each result element comes from the same position of the broadcast operands"
    REDUCTION = "combines the elements along `dim`"
    VIEW = "the result is other sizes, strides and an offset within the first argument"
    CREATION = "reads no tensor's values"
    OTHER = "anything else"


POINTWISE, REDUCTION, VIEW, CREATION, OTHER = Kind


@dataclass(frozen=True)
class Channels:
    """Says that an op computes `weight` applied to `input`, plus `bias`, channel by channel."""

    result: int  # The result's channel dimension, counted from the end.
    # Output channels are dimension 0 of a weight, except in a transposed convolution: there they
    # are dimension 1 within each of this many groups.
    transposed_groups: int | None = None


class Op:
    """An operation. Called with tensors it runs now; called with graph values it adds a node."""

    __slots__ = ("__call__", "__dict__", "__weakref__")  # Each op has a `__call__` of its own.

    def __init__(
        self,
        kernel: Callable[..., Any],
        kind: Kind = OTHER,
        *,
        name: str | None = None,
        signature: inspect.Signature | None = None,
        writes: tuple[str, ...] | Callable[[Args], tuple[str, ...]] = (),
        random: Fact = False,
        may_raise: Fact = False,
        data_shaped: Fact = False,
        foreign: bool = False,
        raises_first: bool = False,
        guards: bool = False,
        on_sizes: bool = False,
        stops_gradient: bool = False,
        channels: Callable[[Args], Channels] | None = None,
        by_rows: Callable[[Args], list[str]] = lambda args: [],
        whole: bool = False,
        selects: Fact = False,
        clips: Callable[[Args], tuple[Any, Any]] | None = None,
        on_codes: bool = False,
        unrounded: tuple[str, ...] = (),
        views: str | None = None,
        neutral: Callable[[Args], Any] | None = None,
        formula: Callable[..., Any] | None = None,
        flops: Flops | None = None,
        samples: Samples | None = None,
    ) -> None:
        functools.update_wrapper(self, kernel)
        self.kernel = kernel  # A Python function, for eager calls and unfused replay.
        self.kind = kind
        self.name = name or kernel.__name__
        self.signature = signature or inspect.signature(kernel)
        parameters = self.signature.parameters.values()
        self.defaults: Args = {p.name: p.default for p in parameters}
        self._required = {p.name for p in parameters if p.default is p.empty}
        self.keyword_only = frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        returns = _annotation_text(self.signature.return_annotation)
        self.unpacks = returns.lower().startswith(("tuple", "list"))  # It returns a sequence.
        self.results = _result_count(returns)  # None if that depends on the arguments.
        # For each parameter that takes tensors, the types that need no help.
        self.operands = {
            p.name: _ACCEPTED[text]
            for p in parameters
            if (text := _annotation_text(p.annotation)) in _ACCEPTED
        }
        self.writes = writes  # The parameters whose memory it changes.
        self.random = random  # Draws from a random stream.
        self.may_raise = may_raise  # On bad values. Shapes and dtypes were seen to be good.
        self.data_shaped = data_shaped  # The result's shape depends on values.
        self.foreign = foreign  # Effects unknown: never removed, merged or run twice.
        self.raises_first = raises_first  # If it raises, it has written nothing.
        self.guards = guards  # It is a check: later nodes are right only if it does not raise.
        self.on_sizes = on_sizes  # It reads only sizes, and gives a Python number if anything.
        self.stops_gradient = stops_gradient
        self.channels = channels
        # The parameters of which a row of the result needs only the same row. Rows lie along the
        # last dimension. Pointwise ops need not say so.
        self.by_rows = by_rows
        self.whole = whole  # Recorded as one node, and not as the torch ops in its kernel.
        self.selects = selects  # Its result holds elements of `input`, by place or order, and 0s.
        self.clips = clips  # Gives the bounds, if all that it does is limit `input` to them.
        self.on_codes = on_codes  # Its 8-bit tensors are codes of quantized numbers.
        # The operands that, as single numbers, stay float32 beside bfloat16 or float16 tensors.
        self.unrounded = unrounded
        self.views = views  # The parameter whose memory the result may share, besides a VIEW's.
        self.neutral = neutral  # Gives the operand that the result is a mere copy of, or None.
        self.formula = formula  # What it computes, if it fuses: see ops/formula.py.
        self.flops = flops  # How much arithmetic a call is: see ops/costs.py.
        self.samples = samples
        self.onnx: Callable[..., Any] | str | None = None  # Its ONNX form: see ops/onnx.py.
        self.obeys_modes = True  # False if neither autograd nor autocast can see its kernel.
        self.needs_autograd = False  # Shapes the autograd graph, and so is never optimised away.
        self.scalars: list[str] = []  # The parameters that torch converts to a tensor's dtype.
        self.overload: Any = None  # The torch overload that a fallback op stands for.
        self.__call__: Callable[..., Any] = self._shortcut()

    def _shortcut(self) -> Callable[..., Any]:
        """Plain tensors go straight to the kernel. A loop over them would cost a microsecond."""
        if self.whole or not self.operands:
            return self._call
        scope: dict[str, Any] = {"kernel": self.kernel, "general": self._call}
        scope |= {f"{key}_types": accepted for key, accepted in self.operands.items()}
        tests = [
            f"type({key}) in {key}_types" if accepted else f"are_tensors({key})"
            for key, accepted in self.operands.items()
        ]
        positional, keywords = self.split({key: key for key in self.defaults})
        passed = ", ".join([*positional, *(f"{key}={key}" for key in keywords)])
        exec(
            _compiled(
                f"def call({', '.join([*positional, '*', *keywords])}, name=None):\n"
                f"    if name is None and {' and '.join(tests)}:\n"
                f"        return kernel({passed})\n"
                f"    return general({passed}, name=name)"
            ),
            scope,
        )
        scope["are_tensors"], call = _are_tensors, scope["call"]
        call.__qualname__, call.__defaults__ = self.name, self.kernel.__defaults__
        call.__kwdefaults__ |= self.kernel.__kwdefaults__ or {}
        return call

    def _call(self, *args: Any, name: str | None = None, **kwargs: Any) -> Any:
        """The general case: data to convert, graph values, or a recorder to tell."""
        if not _are_tensors(args) or kwargs:
            bound = self._with_tensors(self.bind(*args, **kwargs))
            for leaf in leaves(bound):
                if isinstance(leaf, Symbol):
                    return leaf.apply(self, bound, name)
            args, kwargs = self.split(bound)
        recorder = active_recorder()
        if recorder is None:
            return self.kernel(*args, **kwargs)
        recorder.enter()
        result = None
        try:
            result = self.kernel(*args, **kwargs)
        finally:
            recorder.leave(self, args, kwargs, name, result)
        return result

    def _with_tensors(self, args: Args) -> Args:
        """Turn NumPy arrays, lists and numbers into tensors, on the other operands' device."""
        device = next((leaf.device for leaf in leaves(args) if isinstance(leaf, Tensor)), None)

        def convert(data: Any) -> Any:
            if data is None or isinstance(data, Tensor | Symbol):
                return data
            if isinstance(data, np.ndarray) and not (
                data.flags.writeable and data.flags.c_contiguous
            ):
                data = data.copy()  # torch has neither read-only tensors nor negative strides.
            return torch.as_tensor(data, device=device)

        for key, value in args.items():
            if key not in self.operands:
                args[key] = convert(value) if isinstance(value, np.ndarray) else value
            elif not (accepted := self.operands[key]):
                args[key] = [convert(item) for item in value]
            elif type(value) not in accepted:
                args[key] = convert(value)
        return args

    def bind(self, *args: Any, **kwargs: Any) -> Args:
        """Name the arguments of a call."""
        given = dict(zip(self.defaults, args), **kwargs)
        bound = self.defaults | given
        if (
            len(given) < len(args) + len(kwargs)
            or len(bound) > len(self.defaults)
            or len(args) > len(bound) - len(self.keyword_only)
            or not given.keys() >= self._required
        ):
            try:
                self.signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{self.name}(): {error}") from None
        return bound

    def split(self, args: Args) -> tuple[tuple[Any, ...], Args]:
        """Undo `bind`."""
        keywords = {key: value for key, value in args.items() if key in self.keyword_only}
        return tuple(args.values())[: len(args) - len(keywords)], keywords

    def run(self, args: Args) -> Any:
        positional, keywords = self.split(args)
        return self.kernel(*positional, **keywords)

    def scalar(self, formula: Callable[..., Any]) -> Callable[..., Any]:
        """Declare what the op computes, as ops/formula.py describes, which lets it fuse."""
        self.formula = formula
        return formula

    def exports(self, form: Any) -> Any:
        """Declare the op's ONNX form: a function, or an operator that takes the same inputs."""
        self.onnx = form
        return form

    def stands_for(self, *overloads: str) -> Callable[[Any], Any]:
        """Declare how ATen overloads with other parameters map to this op.

        If an overload has more results than the op, the op stands for the leading ones, and only
        where nothing uses the rest.
        """

        def declare(translate: Callable[..., Args | None] | None) -> Any:
            for overload in overloads:
                # The later declaration is the more specific: `linear` before `addmm`.
                DECLARED_FORMS.setdefault(overload, []).insert(0, (self, translate))
            return translate

        return declare

    def __get__(self, instance: object, owner: type | None = None) -> Op:
        return self  # Being a descriptor makes help() show a signature, as for a function.

    def __deepcopy__(self, memo: dict[int, Any]) -> Op:
        return self

    def __repr__(self) -> str:
        return f"<op {self.name}>"


def op(kind: Kind = OTHER, aten: str = "", **facts: Any) -> Callable[[Callable[..., Any]], Op]:
    """Declare a built-in op. `aten` lists the overloads that have the same parameters."""

    def declare(kernel: Callable[..., Any]) -> Op:
        declared = REGISTRY[kernel.__name__] = Op(kernel, kind, **facts)
        declared.stands_for(*aten.split())(None)
        return declared

    return declare


def aten(kind: Kind, overloads: str, **facts: Any) -> Callable[[Any], Any]:
    """Give a formula to ATen overloads that have no public op, such as those of backward passes."""
    known = {"may_raise": False, "data_shaped": False} | facts

    def declare(formula: Callable[..., Any] | None) -> Any:
        for overload in overloads.split():
            FALLBACK_FACTS[overload] = {"kind": kind, "formula": formula, **known}
        return formula

    return declare


def compiled_op(name: str, parameters: Iterable[str], **facts: Any) -> Op:
    """An op for a run of nodes that a back end has taken over. That then sets its `kernel`."""
    positional = inspect.Parameter.POSITIONAL_ONLY
    signature = inspect.Signature([inspect.Parameter(each, positional) for each in parameters])
    return Op(lambda: None, name=name, signature=signature, **facts)


def holds(fact: Fact, args: Args) -> bool:
    return fact if isinstance(fact, bool) else fact(args)


def leaves(args: Args) -> list[Any]:
    """The arguments, with those that are lists spread out."""
    found: list[Any] = []
    for value in args.values():
        if type(value) in _SEQUENCES:
            found += value
        else:
            found.append(value)
    return found


def map_leaves(function: Callable[[Any], Any], args: Args) -> Args:
    return {
        key: type(value)(map(function, value)) if type(value) in _SEQUENCES else function(value)
        for key, value in args.items()
    }


def _annotation_text(annotation: Any) -> str:
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return text.replace("torch.", "").replace("collections.abc.", "")


def _result_count(returns: str) -> int | None:
    if "..." in returns or returns.lower().startswith("list") or returns.lower() == "tuple":
        return None
    return 0 if returns == "None" else returns.count(",") + 1


@functools.cache
def _compiled(source: str) -> Any:
    return compile(source, "<op>", "exec")


def _are_tensors(items: Any) -> bool:
    if type(items) not in _SEQUENCES:
        return False
    for item in items:  # noqa: SIM110 - a generator would double the cost of an eager call.
        if type(item) not in _TENSORS:
            return False
    return True
