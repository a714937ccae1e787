"""Batch norm with fixed statistics is a scale and a shift for each channel.

A graph shows, saves and exports it folded into the layer before it. To run the graph, it is taken
out again, since a folded weight would be a second copy, and could be stale.
"""

import torch
from torch import Tensor

from eagertrace import ops
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.ir.nodes import Node, Value
from eagertrace.graph.ir.types import TensorType
from eagertrace.graph.passes.rules import Skip, rule
from eagertrace.graph.weights.derived import Derived, derive, recipe
from eagertrace.graph.weights.snapshots import can_follow, is_plain
from eagertrace.ops.checks import CheckFailed

MAX_SCALE = 2.0**40  # Beyond it, a scaled weight could overflow where the plain sum does not.
_VECTORS = ("running_mean", "running_var", "weight", "bias")


@rule(ops.batch_norm)
def fold_batch_norm(graph: Graph, norm: Node) -> Value | Skip | None:
    """A convolution or a linear layer can take the scale and shift into its weights."""
    x = norm.args["input"]
    layer = x.node
    if layer is None or layer.op.channels is None:
        return None
    channels = layer.op.channels(layer.args)
    if skip := _refusal(norm):
        return skip
    if len(x.uses) > 1 or x.is_output:
        return Skip(f"the result of {layer.op.name} is also needed without normalisation")
    if len(x.shape) + channels.result != _channel_dim(norm):
        return Skip(f"it normalises another dimension than {layer.op.name} produces")
    weight, bias = layer.args["weight"], layer.args["bias"]
    if not all(value is None or _is_constant(value) for value in (weight, bias)):
        return Skip("a weight is not constant")
    scale, shift = _scale_and_shift(norm, bias, weight.dtype)
    scaled = derive(_scaled_weight, recipe(weight, is_plain), scale, channels.transposed_groups)
    count = x.shape[channels.result] or norm.args["running_mean"].shape[0]
    kept_layout = TensorType(weight.dtype, weight.shape, weight.type.strides, weight.device)
    vector = TensorType.contiguous(weight.dtype, [count], weight.device)
    folded = {
        "weight": graph.add_constant(scaled, kept_layout, f"{weight.name}.folded"),
        "bias": graph.add_constant(shift, vector, f"{norm.name}.shift"),
    }
    layer.become(layer.op, layer.args | folded)
    layer.note = "batch norm folded in"
    return x


@rule(ops.batch_norm)
def batch_norm_to_scale_and_shift(graph: Graph, norm: Node) -> Value | Skip:
    """Any other becomes `x * scale + shift`, which fuses with its neighbours."""
    if skip := _refusal(norm):
        return skip
    x, mean = norm.args["input"], norm.args["running_mean"]
    shape = [mean.shape[0]] + [1] * (len(x.shape) - 1 - _channel_dim(norm))
    type = TensorType.contiguous(mean.dtype, shape, mean.device)
    scale, shift = (
        graph.add_constant(derive(_shaped, vector, shape, mean.dtype), type, f"{norm.name}.{name}")
        for vector, name in zip(_scale_and_shift(norm, None, mean.dtype), ("scale", "shift"))
    )
    result = x * scale + shift
    result.node.note = "was a batch norm"
    return result


def unfold_batch_norms(graph: Graph) -> None:
    """Give each layer its own weights back, and follow it by its norm on the live statistics."""
    for layer in list(graph):
        while layer.op.channels is not None and _is_folded(layer):
            _unfold(graph, layer)
    graph.drop_unused_constants()


def _is_folded(layer: Node) -> bool:
    weight, bias = (getattr(layer.args[name], "data", None) for name in ("weight", "bias"))
    if not (isinstance(weight, Derived) and isinstance(bias, Derived)):
        return False
    is_pair = (weight.function, bias.function) == (_scaled_weight, _shift)
    return is_pair and weight.args[1] is bias.args[0]


def _unfold(graph: Graph, layer: Node) -> None:
    def constant(data: Tensor | Derived | None) -> Value | None:
        if data is None:
            return None
        type = TensorType.of(data.current() if isinstance(data, Derived) else data)
        return graph.add_constant(data, type, f"{layer.name}.unfolded")

    weight, scale, _ = layer.args["weight"].data.args
    _, mean, beta, bias, _ = layer.args["bias"].data.args
    variance, gamma, eps = scale.args
    layer.become(layer.op, layer.args | {"weight": constant(weight), "bias": constant(bias)})
    assert layer.op.channels is not None
    data_format = "NHWC" if layer.op.channels(layer.args).result == -1 else "NCHW"
    vectors = map(constant, (mean, variance, gamma, beta))
    args = ops.batch_norm.bind(layer.output, *vectors, eps=eps, data_format=data_format)
    norm = graph.add(ops.batch_norm, args, [layer.output.type], before=layer.next)
    norm.module, norm.source, norm.grad_enabled = layer.module, layer.source, layer.grad_enabled
    # The norm takes over the old result, with all its views and writers.
    layer.outputs, norm.outputs = norm.outputs, layer.outputs
    layer.output.node, norm.output.node = layer, norm
    norm.become(norm.op, args | {"input": layer.output})


def _is_constant(value: Value) -> bool:
    """Of any size if it is a tensor of its own. A large view could not be unfolded as it was."""
    return recipe(value, is_plain if value.node is None else can_follow) is not None


def _refusal(norm: Node) -> Skip | None:
    x, vectors = norm.args["input"], [norm.args[name] for name in _VECTORS]
    if norm.args["training"] or vectors[0] is None or vectors[1] is None:
        return Skip("it uses the statistics of the batch")
    given = [vector for vector in vectors if vector is not None]
    if any(vector.device is not None and vector.device.type != "cpu" for vector in given):
        return Skip("nothing that is derived from a weight on a device is kept")
    if any(recipe(vector) is None for vector in given):
        return Skip("a weight is not constant")
    if x.shape is None:
        return Skip("the rank of its input is not known")
    if {value.dtype for value in (x, *given)} - {None} not in ({torch.float32}, {torch.float64}):
        return Skip("in a narrow dtype the scaled values could overflow")
    if x.type.has_layout and not x.type.looks_like(norm.output.type):
        return Skip("it changes the layout of its input")
    try:
        _scale_recipe(norm).evaluate()
    except CheckFailed as failure:
        return Skip(str(failure))
    return None


def _channel_dim(norm: Node) -> int:
    return 1 if norm.args["data_format"] == "NCHW" else len(norm.args["input"].shape) - 1


def _scale_and_shift(
    norm: Node, before: Value | None, dtype: torch.dtype
) -> tuple[Derived, Derived]:
    """Recipes for both. The shift takes in a bias that was added before the norm."""
    scale = _scale_recipe(norm)
    others = _recipes(norm.args["running_mean"], norm.args["bias"], before)
    return scale, derive(_shift, scale, *others, dtype)


def _scale_recipe(norm: Node) -> Derived:
    sources = _recipes(norm.args["running_var"], norm.args["weight"])
    return derive(_scale, *sources, norm.args["eps"])


def _recipes(*values: Value | None) -> list[Tensor | Derived | None]:
    return [None if value is None else recipe(value, is_plain) for value in values]


def _scale(variance: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    scale = (1 if weight is None else weight.double()) / (variance.double() + eps).sqrt()
    if (scale.abs() > MAX_SCALE).any():
        raise CheckFailed("its scale is so large that the scaled values could overflow")
    return scale


def _shift(
    scale: Tensor, mean: Tensor, bias: Tensor | None, earlier: Tensor | None, dtype: torch.dtype
) -> Tensor:
    shift = ((0 if earlier is None else earlier.double()) - mean.double()) * scale
    return (shift if bias is None else shift + bias).to(dtype)


def _shaped(vector: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return vector.to(dtype).view(shape)


def _scaled_weight(weight: Tensor, scale: Tensor, transposed_groups: int | None) -> Tensor:
    factors = scale.to(weight.dtype)[:, None]
    if transposed_groups is not None:
        factors = factors.view(transposed_groups, -1)
        factors = factors.repeat_interleave(len(weight) // transposed_groups, 0)
    factors = factors.view(*factors.shape, *[1] * (weight.ndim - 2))
    # The strides stay, since a convolution's result takes its layout from them.
    scaled = weight.new_empty_strided(weight.shape, weight.stride())
    return torch.mul(weight, factors, out=scaled)
