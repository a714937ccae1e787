"""Calls that, between them, reach every formula. Each is a function and its arguments."""

import functools

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from eagertrace.ops.registry import FALLBACK_FACTS, REGISTRY
from eagertrace.ops.samples import floats, integers, positives

aten = torch.ops.aten


def is_float(leaf):
    return isinstance(leaf, torch.Tensor) and leaf.is_floating_point()


def with_gradient(function):
    """The function's result, and its gradients by its first argument and by the weights."""

    def both(*args):
        args = tree_map_only(is_float, lambda x: x.detach().requires_grad_(), args)
        result = function(*args[1:])
        leaves = [leaf for leaf in tree_leaves(args[1:]) if is_float(leaf)]
        return result.detach(), torch.autograd.grad(result, leaves, args[0].detach())

    return both


def _is_ordinary(sample):
    """An op's other samples vary its layout, rank and dtype, and not its arithmetic."""
    tensors = [x for x in tree_leaves(sample) if is_float(x)]
    return all(x.dtype is torch.float32 and x.numel() > 1 and x.isfinite().all() for x in tensors)


def _declared():
    for name, op in REGISTRY.items():
        samples = list(op.samples()) if op.formula else []
        for number, (args, kwargs) in enumerate([*filter(_is_ordinary, samples)] or samples[:1]):
            yield f"{name}-{number}", functools.partial(op, **kwargs), args


def _norm(stock, dims, shape=lambda x: x.shape):
    """At 1e19, torch's gradient of a norm cancels to nothing even in float64. This one does not."""

    def norm(x, *affine):
        if x.dtype is torch.float32:
            return stock(x, *affine)
        deviation = x.reshape(shape(x)) - x.reshape(shape(x)).mean(dims, keepdim=True)
        y = (deviation * (deviation.square().mean(dims, keepdim=True) + 1e-5).rsqrt()).view_as(x)
        return (y.movedim(1, -1) * affine[0] + affine[1]).movedim(-1, 1) if affine else y

    return norm


def _differentiated():
    def image():
        return floats(2, 4, 12, 12)

    row, vector = floats(3, 64), floats(64)
    classes, pixels = integers(64, 3), integers(4, 2, 12, 12)
    statistics = floats(4), positives(4)
    pointwise = [F.relu, F.sigmoid, F.tanh, F.silu, F.mish, F.gelu, F.leaky_relu, F.hardtanh, F.elu]
    pointwise += [F.softplus, F.hardsigmoid, F.hardswish, F.logsigmoid, F.glu, torch.abs]
    yield from ((each.__name__, each, [row]) for each in pointwise)
    losses = F.mse_loss, F.smooth_l1_loss, F.huber_loss
    yield from ((each.__name__, each, [row, floats(3, 64)]) for each in losses)
    yield "tanh_gelu", lambda x: F.gelu(x, approximate="tanh"), [row]
    yield "elu_in_place", lambda x: F.elu_(x * 1), [row]
    yield "prelu", F.prelu, [row, vector]
    yield "softmax", lambda x: x.softmax(1), [floats(3, 1000)]
    yield "cross_entropy", lambda x: F.cross_entropy(x, classes), [row]
    yield "pixel_nll", lambda x: F.nll_loss(x, pixels), [image()]
    yield "bce", lambda x: F.binary_cross_entropy(x.sigmoid(), x.detach().flip(0).sigmoid()), [row]
    layer = _norm(lambda x, *affine: F.layer_norm(x, x.shape[1:], *affine), 1)
    group = _norm(lambda x, *affine: F.group_norm(x, 2, *affine), 2, lambda x: (2, 2, -1))
    batch = _norm(lambda x, *affine: F.batch_norm(x, None, None, *affine, True), [0, 2, 3])
    yield "layer_norm", layer, _affine(floats(3, 768), 768)
    yield "plain_layer_norm", layer, [floats(3, 100)]
    yield "group_norm", group, _affine(image(), 4)
    yield "plain_group_norm", group, [image()]
    yield "batch_norm", batch, _affine(image(), 4)
    yield "instance_norm", _norm(F.instance_norm, [2, 3]), [image()]
    yield "frozen_norm", lambda x: F.batch_norm(x, *(s.to(x.dtype) for s in statistics)), [image()]
    yield "embedding", lambda table: F.embedding(classes, table), [floats(64, 8)]
    yield "pieces", lambda x: x[1, 2:9], [row]
    yield "upsample", lambda x: F.interpolate(x, scale_factor=2), [image()]
    yield "attention", F.scaled_dot_product_attention, [floats(1, 2, 9, 8) for _ in range(3)]


def _affine(x, channels):
    return [x, floats(channels), floats(channels)]


def _others():
    row, other, ids = floats(3, 64), floats(3, 64), integers(3, 3, 64)
    yield "threshold", lambda x: F.threshold(x, 0.1, 2), [row]
    yield "isinf", torch.isinf, [row]
    yield "isin", lambda x: (torch.isin(x, x[1, :9]), torch.isin(x, x[0, 0], invert=True)), [row]
    yield "xlogy", torch.xlogy, [row, positives(3, 64)]
    yield "logistic_loss", aten.binary_cross_entropy_with_logits, [row, other, other, positives(64)]
    yield "safe_softmax", lambda x: aten._safe_softmax(x, 1), [row]
    yield "extremes", lambda x: (x.max(), x.min(), *x.max(1), *x.min(0)), [row]
    yield "truth", lambda x: (torch._is_all_true(x > 0), torch._is_any_true(x > 0)), [row]
    yield "dot", torch.dot, [floats(3000), floats(3000)]
    yield "mv", torch.mv, [floats(3, 500), floats(500)]
    yield (
        "baddbmm",
        lambda *x: torch.baddbmm(*x, alpha=0.3, beta=2),
        [floats(2, 8, 8) for _ in range(3)],
    )
    yield "one_row", torch.mm, [floats(1, 200), floats(200, 170)]
    yield "one_column", torch.mm, [floats(170, 200), floats(200, 1)]
    yield "one_output", F.linear, [floats(170, 200), floats(1, 200), floats(1)]
    yield "long_sum", torch.sum, [floats(30_000)]
    yield "split_sum", torch.sum, [floats(70_001)]
    yield "column_sums", lambda x: x.sum(0), [floats(128, 20)]
    yield "long_mean", lambda x: x.exp().mean(1), [floats(2, 2000)]
    yield "long_variance", torch.var, [floats(5000)]
    yield "long_norm", torch.linalg.vector_norm, [floats(5000)]
    yield "norms", lambda x, y: torch._foreach_norm([x, y]), [row, other]
    yield "fourth_power", lambda x: x**4, [row]
    yield "scaled_sum", lambda x, y: (x.add(y, alpha=0.3), x.sub(y, alpha=0.3)), [row, other]
    yield "index_add", lambda x, y: x.index_add_(0, ids[:, 0], y), [row, other]
    yield "index_copy", lambda x, y: x.index_copy(0, ids[:1, 0], y[:1]), [row, other]
    yield "index_copy_", lambda x, y: x.index_copy_(0, ids[:1, 0], y[:1]), [row, other]
    yield "scatter_add", lambda x, y: x.scatter_add_(0, ids, y), [row, other]
    yield "scatter", lambda x: x.scatter_(0, ids, 2.0), [row]
    yield "put", lambda x, y: x.index_put([ids[:, 0]], y, accumulate=True), [row, other]
    yield "put_in_place", lambda x, y: x.index_put_([ids[:, 0]], y, accumulate=True), [row, other]
    yield "filled", lambda x, y: (x.zero_(), y.new_empty(3).fill_(2)), [row, other]
    yield "replicated", lambda x: aten.replication_pad1d(x, [2, 1]), [row]
    yield "reflected", lambda x: aten.reflection_pad1d(x, [2, 1]), [row]


def _templates():
    def convolve(x, weight):
        return F.conv2d(x, weight, padding=1, groups=x.shape[1] // weight.shape[1])

    yield "convolution", convolve, [floats(1, 32, 16, 16), floats(32, 32, 3, 3)]
    yield "depthwise", convolve, [floats(1, 16, 8, 8), floats(16, 1, 3, 3)]
    yield "deep_product", torch.mm, [floats(8, 2048), floats(2048, 16)]
    yield "many_keys", F.scaled_dot_product_attention, [floats(1, 1, n, 16) for n in (9, 400, 400)]
    yield "pooling", lambda x: F.avg_pool2d(x, 3), [floats(1, 16, 9, 9)]


def cases():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        plain = *_declared(), *_others(), *_templates()
        found = {name: (function, args) for name, function, args in plain}
        for name, function, args in _differentiated():
            seed = torch.randn_like(function(*args))
            found[f"{name}_backward"] = with_gradient(function), [seed, *args]
    return found


def formulas():
    """Every formula, with the name of an op that has it. A foreach op borrows a plain op's."""
    found = {facts["formula"]: name for name, facts in FALLBACK_FACTS.items()}
    found |= {op.formula: name for name, op in REGISTRY.items()}
    return {formula: name for formula, name in found.items() if formula and "_foreach" not in name}
