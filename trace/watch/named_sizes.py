"""`dynamic={"x": {0: "batch"}}`: which dimensions of a call's tensors have names."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from eagertrace.graph.ir.signature import describe, parts

Dynamic = Mapping[str, Mapping[int, str]]  # By parameter or input, and then by dimension.


class NamedInput(NamedTuple):
    name: str
    tensor: Tensor
    dims: dict[int, str]


def check_form(dynamic: Any) -> None:
    if not isinstance(dynamic, Mapping):
        raise TypeError(f'dynamic is a dict, such as {{"x": {{0: "batch"}}}}, not {dynamic!r}.')
    for key, dims in dynamic.items():
        if not isinstance(dims, Mapping) or not all(map(_names_a_dimension, dims.items())):
            raise TypeError(f'dynamic[{key!r}] is a dict, such as {{0: "batch"}}, not {dims!r}.')


def _names_a_dimension(item: tuple[Any, Any]) -> bool:
    dim, name = item
    return type(dim) is int and type(name) is str and name != ""


def check_parameters(dynamic: Dynamic, function: Any) -> None:
    """Catch a misspelt name where the function's signature shows it."""
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters
    except (TypeError, ValueError):  # Many C functions have no signature.
        return
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return
    for key in dynamic:
        if not any(stands_for(parameter, key) for parameter in parameters):
            raise ValueError(f"dynamic names {key!r}, but the inputs are {', '.join(parameters)}.")


def tensors_by_name(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors in the arguments, by names such as "x", "args[0]" and "batch['ids']"."""
    return {
        parameter + "".join(f"[{step!r}]" for step in path): part
        for parameter, argument in arguments.items()
        for path, part in parts(describe(argument))
        if isinstance(part, Tensor)
    }


def stands_for(key: str, input: str) -> bool:
    """A parameter stands for all the tensors in it."""
    return input == key or input.startswith(f"{key}[")


def named_inputs(dynamic: Dynamic, arguments: Mapping[str, Any]) -> dict[int, NamedInput]:
    """By the id of each tensor that has a named size."""
    found: dict[int, NamedInput] = {}
    if not dynamic:
        return found
    for input, tensor in tensors_by_name(arguments).items():
        for key in (key for key in dynamic if stands_for(key, input)):
            named = found.setdefault(id(tensor), NamedInput(input, tensor, {}))
            for dim, name in dynamic[key].items():
                if not -tensor.ndim <= dim < tensor.ndim:
                    raise ValueError(f"{input} has {tensor.ndim} dimensions, so none is {dim}.")
                named.dims[dim % tensor.ndim] = name
    return found
