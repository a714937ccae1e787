"""Ops made from the schemas of torch overloads, and their translation to declared ops."""

from __future__ import annotations

import functools
import inspect
import keyword
from collections.abc import Callable
from typing import Any

import torch

from eagertrace.ops.private import torch_ops
from eagertrace.ops.registry import (
    DECLARED_FORMS,
    FALLBACK_FACTS,
    POINTWISE,
    SHAPE_RULES,
    Args,
    Op,
    leaves,
)
from eagertrace.ops.shapes import elements, gpu, layers  # noqa: F401 - they declare their rules.

# Writes that the schema does not admit to.
_UNDECLARED_WRITES = {
    "native_batch_norm": "training",
    "cudnn_batch_norm": "training",
    "miopen_batch_norm": "training",
    "batch_norm_update_stats": None,
    "batch_norm_gather_stats": None,
    "batch_norm_gather_stats_with_counts": None,
}
# Keyword arguments with these values ask for nothing that leaving them out would not.
_NO_REQUEST = {
    "layout": torch.strided,
    "pin_memory": False,
    "memory_format": torch.preserve_format,
}


@functools.cache
def fallback_op(overload: Any) -> Op:
    """The op for a torch overload, with the facts that its schema and tags give."""
    schema = torch_ops.schema_of(overload)
    namespace, name = schema.name.split("::")
    names = {argument.name for argument in schema.arguments}
    first = "tensor" if "input" in names else "input"  # Python's name for what ATen calls self.
    parameters = [_parameter(argument, first) for argument in schema.arguments]
    written = tuple(
        parameter.name
        for parameter, argument in zip(parameters, schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )

    def with_statistics(args: Args) -> tuple[str, ...]:
        switch = _UNDECLARED_WRITES[name]
        return ("running_mean", "running_var") if switch is None or args[switch] else ()

    is_foreign = namespace != "aten"
    is_view = not written and any(result.alias_info is not None for result in schema.returns)
    is_random = torch.Tag.nondeterministic_seeded in overload.tags
    is_pointwise = not is_random and (
        torch.Tag.pointwise in overload.tags or name.startswith("_foreach_")
    )
    # Not every op that takes sizes from an integer tensor has the tag.
    is_data_shaped = torch.Tag.dynamic_output_shape in overload.tags
    fallback = Op(
        torch_ops.kernel_of(overload),
        name=f"{namespace}.{name}" if is_foreign else name,
        signature=inspect.Signature(parameters, __validate_parameters__=False),
        writes=with_statistics if not is_foreign and name in _UNDECLARED_WRITES else written,
        random=is_random,
        may_raise=is_foreign or (_on_integers if is_pointwise else not is_view),
        data_shaped=is_data_shaped
        or (not (is_view or is_pointwise or is_foreign) and _on_integers),
        foreign=is_foreign,
    )
    fallback.overload = overload
    kinds = {each.name: str(argument.type) for each, argument in zip(parameters, schema.arguments)}
    fallback.scalars = [name for name, kind in kinds.items() if "number" in kind]
    vars(fallback).update(FALLBACK_FACTS.get(_overload_name(fallback), {}))
    return fallback


def _on_integers(args: Args) -> bool:
    """Pointwise ops give NaN for a bad float, but may raise for a bad integer."""
    dtypes = [leaf.dtype for leaf in leaves(args) if hasattr(leaf, "dtype")]
    return not all(dtype is not None and dtype.is_floating_point for dtype in dtypes)


def _parameter(argument: Any, first: str) -> inspect.Parameter:
    name = first if argument.name == "self" else argument.name
    return inspect.Parameter(
        name + ("_" if keyword.iskeyword(name) else ""),
        inspect.Parameter.KEYWORD_ONLY
        if argument.kwarg_only
        else inspect.Parameter.POSITIONAL_OR_KEYWORD,
        default=torch_ops.default_of(argument),
    )


def declared_form(fallback: Op, args: Args, results: int = 1) -> tuple[Op, Args] | None:
    """The same call as a declared op that has at least its first `results`, if there is one."""
    forms = DECLARED_FORMS.get(_overload_name(fallback), [])
    for declared, translate in sorted(forms, key=lambda each: each[0].results or 0):
        if declared.results is not None and declared.results < results:
            continue
        positional, keywords = fallback.split(args)
        keywords = {
            key: value
            for key, value in keywords.items()
            if value is not None and value is not _NO_REQUEST.get(key)
        }
        if translate is None:
            fits = keywords.keys() <= declared.defaults.keys()
            translated = declared.bind(*positional, **keywords) if fits else None
        else:
            translated = translate(*positional, **keywords)
        if translated is not None:
            return declared, translated
    return None


def out_of_place(in_place: Op, args: Args) -> tuple[Op, Args] | None:
    """For `add_` and its like: the declared op that computes what they store in `input`."""
    twin = pure_twin(in_place)
    return None if twin is None else declared_form(twin, twin.bind(**args))


@functools.cache
def pure_twin(in_place: Op) -> Op | None:
    """The fallback op `add` for the fallback op `add_`."""
    if in_place.overload is None or in_place.foreign or not in_place.name.endswith("_"):
        return None
    packet: Any = getattr(torch.ops.aten, in_place.name[:-1], None)
    wanted = _parameter_types(in_place.overload)
    if packet:
        for name in packet.overloads():
            if _parameter_types(getattr(packet, name)) == wanted:
                return fallback_op(getattr(packet, name))
    return None


@functools.cache
def shape_rule_of(fallback: Op) -> Callable[..., Any] | None:
    """An op that works in place has the rule of its twin, unless it has its own."""
    if fallback.overload is None or fallback.foreign or "out" in fallback.keyword_only:
        return None
    if (rule := SHAPE_RULES.get(_overload_name(fallback))) is not None:
        return rule
    if fallback.kind is POINTWISE or torch.Tag.pointwise in fallback.overload.tags:
        return elements.pointwise
    twin = pure_twin(fallback)
    return twin and shape_rule_of(twin)


def _parameter_types(overload: Any) -> list[tuple[str, str]]:
    return [(a.name, str(a.type)) for a in torch_ops.schema_of(overload).arguments]


@functools.cache
def _overload_name(fallback: Op) -> str:
    return str(fallback.overload).removeprefix("aten.").removesuffix(".default")
