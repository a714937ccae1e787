"""Functions whose C++ cannot take sizes that vary, as they come down to ops that can."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from eagertrace.ops.private import torch_ops
from eagertrace.ops.private.torch_symbols import number_of, symbol
from eagertrace.ops.variables.expressions import Expr, hint

aten = torch.ops.aten
# Torch takes these as a plain number, and so would pin them. It only passes them on to its op.
_PASSED_NUMBERS = {
    "batch_norm": ("momentum", 6),
    "native_batch_norm": ("momentum", 6),
    "_fused_adagrad_": ("lr", 4),
    "linspace": ("steps", 2),
}


def with_symbols(function: Any) -> Any:
    """What to call on stand-ins in the place of a function. Its ops are held to the real call's."""
    return _REPLACEMENTS.get(getattr(function, "__name__", ""), function)


def without_passed_numbers(title: str, args: Any, kwargs: Any) -> tuple[Any, Any, dict[str, Any]]:
    """The arguments with such a number as it now is, and by name what the op is then to get."""
    name, position = _PASSED_NUMBERS.get(title, ("", len(args)))
    if position < len(args):
        plain = (*args[:position], hint(args[position]), *args[position + 1 :])
        return plain, kwargs, {name: args[position]}
    if name in kwargs:
        return args, kwargs | {name: hint(kwargs[name])}, {name: kwargs[name]}
    return args, kwargs, {}


def _scaled(size: Any, scale: float) -> Any:
    if scale == int(scale) or not isinstance(size, Expr):
        return size * int(scale) if scale == int(scale) else math.floor(size * scale)
    return size.scope.calculate(math.floor, size * scale)


def _resizing(overload: Any, rank: int) -> Callable[..., Any]:
    def resize(x: Any, size: Sequence[Any] | None, *options: Any) -> Any:
        is_spelt_out = len(options) == len(torch_ops.schema_of(overload).arguments) - 2
        if is_spelt_out and size is not None and not isinstance(options[-1], list | tuple):
            return overload(x, size, *options)
        *flags, scales = options
        if size is None:
            scales = [float(number_of(scale)) for scale in scales]
            size = [symbol(_scaled(*each)) for each in zip(x.layout_type.shape[2:], scales)]
        return overload(x, size, *flags, *(scales or [None] * rank))

    return resize


class _Selecting(torch_ops.DispatchMode):
    """Gives each `select` the next of these indices."""

    def __init__(self, indices: Iterable[Any]) -> None:
        super().__init__()
        self._indices = iter(indices)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.select.int:
            args = (*args[:2], next(self._indices))
        return op(*args, **kwargs or {})


class _Chunking(torch_ops.DispatchMode):
    """Recurrent cells take a plain shape only to cut their gates apart, whose width is fixed."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.size.default:
            *others, width = args[0].layout_type.shape
            return [*hint(others), int(width)]
        return op(*args, **kwargs or {})


def _under(mode: Any, function: Any, *args: Any) -> Any:
    torch_ops.push_mode(mode)
    try:
        return function(*args)
    finally:
        torch_ops.remove_mode(mode)


def _lstm(x: Any, states: Any, weights: Any, has_biases: bool, *options: Any) -> Any:
    """As it goes on oneDNN, with one op for each layer and direction."""
    if x.dtype is torch.float64 or not torch.backends.mkldnn.enabled:
        return _under(_Chunking(), torch.lstm, x, states, weights, has_biases, *options)
    layers, dropout, is_training, is_bidirectional, is_batch_first = options
    x = (x.transpose(0, 1) if is_batch_first else x).contiguous()
    states, count = [state.contiguous() for state in states], 4 if has_biases else 2
    flags = has_biases, is_bidirectional, is_batch_first, is_training
    finals: list[Any] = []
    for layer in range(layers):
        results = []
        for is_reversed in (False, True)[: 1 + is_bidirectional]:
            index = len(finals)
            own, first = weights[index * count :][:count], [state[index] for state in states]
            biases = own[2:] or [torch.zeros(each.shape, dtype=each.dtype) for each in own]
            settings: Any = is_reversed, [], 2, first[0].shape[-1], layers, *flags
            result, *final, _ = aten.mkldnn_rnn_layer(x, *own[:2], *biases, *first, *settings)
            results.append(result)
            finals.append(final)
        x = torch.cat(results, -1) if is_bidirectional else results[0]
        if dropout and is_training and layer < layers - 1:
            x = torch.dropout(x, dropout, True)
    hidden, cell = map(torch.stack, zip(*finals))
    return x.transpose(0, 1) if is_batch_first else x, hidden, cell


def _max_pool1d(
    input: Any,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:
    """As pictures of one row."""
    given = kernel_size, stride or kernel_size, padding, dilation
    options = [
        [across, *(along if isinstance(along, Sequence) else [along])]
        for across, along in zip((1, 1, 0, 1), given)
    ]
    pooled = aten.max_pool2d_with_indices(input.unsqueeze(-2), *options, ceil_mode)
    return [each.squeeze(-2) for each in pooled]


def _zeros(shape: list[Any], like: Any) -> Any:
    return aten.zeros(shape, dtype=like.dtype, layout=like.layout, device=like.device)


def _one_hot(input: Any, num_classes: Any = -1) -> Any:
    if num_classes < 0:
        raise ValueError("the count of classes depends on values")
    for extreme in aten.aminmax(input):
        extreme.item()
    result = _zeros([*input.shape, num_classes], input)
    return result.scatter_(-1, input.unsqueeze(-1), 1)


def _stft(x: Any, width: int, hop: Any, _: Any, window: Any, *options: Any) -> Any:
    """Of real signals that Python has padded already."""
    is_normalized, is_one_sided, is_complex = options[:3]
    hop, rows = hop or width // 4, x if x.dim() > 1 else x.unsqueeze(0)
    if window is not None and window.shape[0] < width:
        short, window = window, _zeros([width], window)
        window.narrow(0, (width - len(short)) // 2, len(short)).copy_(short)
    (batch, length), (outer, step) = rows.shape, rows.stride()
    frames = rows.as_strided((batch, 1 + (length - width) // hop, width), (outer, hop * step, step))
    frames = frames if window is None else frames * window
    result = aten._fft_r2c(frames, [2], int(is_normalized), is_one_sided is not False)
    result.transpose_(1, 2)
    result = result if x.dim() > 1 else result.squeeze_(0)
    return result if is_complex else torch.view_as_real(result)


def _is_plain_index(item: Any) -> bool:
    """Torch makes an integer of some other things too, and selects with that."""
    if isinstance(item, torch.Tensor):
        return item.dim() > 0
    return type(item) in (int, torch.SymInt, slice, type(None), type(...))


def _indexing(method: Any) -> Callable[..., Any]:
    """Torch takes an index as a plain int, so it is given 0, and its ops get the symbol."""

    def index(x: Any, key: Any, *value: Any) -> Any:
        items = key if type(key) is tuple else (key,)
        if torch.SymInt not in map(type, items) or not all(map(_is_plain_index, items)):
            return method(x, key, *value)
        mode = _Selecting(item for item in items if type(item) in (int, torch.SymInt))
        key = tuple(0 if type(item) is torch.SymInt else item for item in items)
        return _under(mode, method, x, key, *value)

    return index


_RESIZING = {
    1: "upsample_nearest1d _upsample_nearest_exact1d upsample_linear1d",
    2: """upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d upsample_bicubic2d
        _upsample_bilinear2d_aa _upsample_bicubic2d_aa""",
    3: "upsample_nearest3d _upsample_nearest_exact3d upsample_trilinear3d",
}
_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    name: _resizing(getattr(aten, name).default, rank)
    for rank, names in _RESIZING.items()
    for name in names.split()
}
_REPLACEMENTS |= {"lstm": _lstm, "one_hot": _one_hot, "stft": _stft}
_REPLACEMENTS |= {"max_pool1d": _max_pool1d, "max_pool1d_with_indices": _max_pool1d}
for _name in ("gru", "gru_cell", "lstm_cell"):
    _REPLACEMENTS[_name] = functools.partial(_under, _Chunking(), getattr(torch, _name))
for _name in ("__getitem__", "__setitem__"):
    _REPLACEMENTS[_name] = _indexing(getattr(torch.Tensor, _name))
