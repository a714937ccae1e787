"""PyTorch's operator samples, made into functions to trace and arguments to call them with."""

import dataclasses
import functools
import itertools
import random
import warnings
from collections.abc import Callable

import torch
from observing import copied, is_dense, map_tensors, tensors_in
from torch.utils._pytree import tree_leaves

DTYPES = [
    torch.float32,
    torch.float64,
    torch.bfloat16,
    torch.float16,
    torch.complex64,
    torch.int64,
    torch.bool,
]


@functools.cache
def entries():
    """The entries of `op_db` by name."""
    from torch.testing._internal import common_methods_invocations as samples

    # Random ops come wrapped in a call that seeds the generator, which `observe` does outside.
    samples.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return {entry.full_name: entry for entry in samples.op_db}


@dataclasses.dataclass
class Case:
    label: str
    way: str
    dtype: torch.dtype | None
    # Gives the function to observe, from `trace` or from a decorator that does nothing.
    build: Callable
    captured: tuple  # An input, further arguments and keyword arguments.
    replayed: tuple  # The same with other values.


# Layouts


def _is_laid_out_freely(tensor):
    return is_dense(tensor) and tensor.is_contiguous() and tensor.ndim and not tensor.is_conj()


def _with_gaps(tensor):
    if not _is_laid_out_freely(tensor):
        return tensor
    filler = torch.nan if tensor.is_floating_point() else 1
    wide = tensor.new_full((*tensor.shape, 2), filler)
    return wide[..., 1].copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


def _permuted(tensor):
    """Channels last for a batch of images, and otherwise the reverse order."""
    if not _is_laid_out_freely(tensor):
        return tensor
    dims = list(range(tensor.ndim))
    order = [0, *dims[2:], 1] if tensor.ndim > 3 else dims[::-1]
    twin = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)
    return twin.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


LAYOUTS = {"contiguous": lambda tensor: tensor, "gaps": _with_gaps, "permuted": _permuted}


# Ways to call an entry


def _caller(op):
    return lambda input, args, kwargs: op(input, *args, **kwargs)


def _plain(entry):
    return lambda decorate: decorate(_caller(entry.op))


def _in_place(entry):
    return lambda decorate: decorate(_caller(entry.inplace_variant))


def _into_out(entry):
    def build(decorate):
        write = decorate(lambda out, input, args, kwargs: entry.op(input, *args, **kwargs, out=out))

        def call(*arguments):
            input, args, kwargs = copied(arguments)
            out = map_tensors(torch.zeros_like, entry.op(input, *args, **kwargs))
            out = tuple(out) if isinstance(out, tuple) else out
            return write(out, *arguments), out

        return call

    return build


def _with_weights(entry):
    """All but the input is closed over, and is changed in place from one call to the next."""

    def build(decorate):
        held = []
        function = decorate(lambda input: entry.op(input, *held[0], **held[1]))

        def call(input, *rest):
            held[:] = held or copied(rest)
            for weight, values in zip(tensors_in(held), tensors_in(rest)):
                weight.untyped_storage().copy_(values.untyped_storage())
            return function(input), copied(held)

        return call

    return build


def _gradients(result, arguments):
    leaves = [tensor for tensor in tensors_in(arguments) if tensor.requires_grad]
    outputs = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
    return _backward(outputs, leaves)


def _backward(outputs, leaves):
    if not outputs:
        return ()
    seeds = [output.detach() * 0.5 + 1 for output in outputs]
    return torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)


def _backward_after(entry):
    def build(decorate):
        function = decorate(_caller(entry.op))
        return lambda *arguments: (result := function(*arguments), _gradients(result, arguments))

    return build


def _backward_late(entry):
    """No backward follows the call that is recorded, so the next one runs as for inference."""

    def build(decorate):
        function, calls = decorate(_caller(entry.op)), itertools.count()

        def call(*arguments):
            result = function(*arguments)
            return result, _gradients(result, arguments) if next(calls) else ()

        return call

    return build


def _backward_inside(entry):
    def step(leaves, input, args, kwargs):
        result = entry.op(input, *args, **kwargs)
        results = result if isinstance(result, tuple | list) else [result]
        outputs = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
        return [output.detach() for output in outputs], _backward(outputs, leaves)

    def build(decorate):
        function = decorate(step)
        return lambda *given: function([x for x in tensors_in(given) if x.requires_grad], *given)

    return build


def _under_autocast(way, device, mode=torch.enable_grad):
    def build(decorate):
        function = way(decorate)

        def call(*arguments):
            with mode(), torch.autocast(torch.device(device).type):
                return function(*arguments)

        return call

    return build


def _ways(entry, dtype, device):
    """Each way that applies, and whether its arguments require gradients."""
    yield "plain", _plain(entry), False
    yield "weights", _with_weights(entry), False
    if entry.inplace_variant is not None:
        yield "in place", _in_place(entry), False
    if entry.supports_out:
        yield "out=", _into_out(entry), False
    if has_gradients(entry, dtype, device):
        yield "backward after", _backward_after(entry), True
        yield "backward late", _backward_late(entry), True
        yield "backward inside", _backward_inside(entry), True
    if dtype in (torch.float32, torch.bfloat16):
        yield "autocast", _under_autocast(_plain(entry), device), True
        # In this mode, a composite op reaches the recorder whole.
        yield (
            "autocast, inference",
            _under_autocast(_plain(entry), device, torch.inference_mode),
            False,
        )
        if has_gradients(entry, dtype, device):
            yield (
                "backward inside, autocast",
                _under_autocast(_backward_inside(entry), device),
                True,
            )


def has_gradients(entry, dtype, device):
    return (
        dtype.is_floating_point or dtype.is_complex
    ) and dtype in entry.supported_backward_dtypes(device)


# Values


def samples_of(generate, seed):
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    with warnings.catch_warnings(action="ignore"):
        samples = [getattr(each, "sample_input", each) for each in generate()]
    return [(sample.input, tuple(sample.args), dict(sample.kwargs)) for sample in samples]


def _outline(arguments):
    def of(leaf):
        if not isinstance(leaf, torch.Tensor):
            return repr(leaf)
        return leaf.dtype, leaf.shape, is_dense(leaf) and (leaf.stride(), leaf.storage_offset())

    return list(map(of, tree_leaves(arguments)))


def _other_values(first, second):
    """The sample from another seed if only its values differ; if not, smaller floats."""
    if _outline(first) == _outline(second) and not all(
        not is_dense(a) or a.is_meta or torch.equal(a, b)
        for a, b in zip(tensors_in(first), tensors_in(second))
    ):
        return second
    scaled = copied(first)
    for memory in _float_memory(scaled):
        memory.mul_(0.75)
    return scaled


def with_specials(arguments, chance, specials):
    """A copy in which one float in eight is one of `specials`."""
    arguments = copied(arguments)
    for memory in _float_memory(arguments):
        for position in chance.sample(range(len(memory)), min(-(-len(memory) // 8), 8)):
            memory[position] = chance.choice(specials)
    return arguments


def _float_memory(arguments):
    floats = [x for x in tensors_in(arguments) if x.is_floating_point() and is_dense(x)]
    return [x.new_empty(0).set_(x.untyped_storage()) for x in floats]


def _suits(way, arguments):
    tensors = tensors_in(arguments)
    if way == "weights":
        return tensors_in(arguments[1:]) and all(map(is_dense, tensors))
    return not way.startswith("backward") or any(tensor.requires_grad for tensor in tensors)


def cases(entry, device, chance, *, samples, dtypes=DTYPES, layouts=tuple(LAYOUTS), ways=""):
    """Up to `samples` cases for each dtype, way and layout, each time others."""
    seed = chance.randrange(1 << 30)
    for dtype in (dtype for dtype in dtypes if entry.supports_dtype(dtype, device)):
        flag = has_gradients(entry, dtype, device)
        generate = functools.partial(entry.sample_inputs_func, entry, device, dtype, flag)
        pairs = list(enumerate(zip(samples_of(generate, seed), samples_of(generate, seed + 1))))
        for way, build, keeps_flags in _ways(entry, dtype, device):
            if ways not in way:
                continue
            suitable = [each for each in pairs if _suits(way, each[1][0])]
            chance.shuffle(suitable)
            count = samples * (2 if way == "plain" else 1)
            for turn, layout in enumerate(layouts):
                for step in range(min(count, len(suitable))):
                    number, (first, second) = suitable[(turn * count + step) % len(suitable)]
                    both = first, _other_values(first, second)
                    both = both if keeps_flags else [map_tensors(torch.detach, x) for x in both]
                    both = [map_tensors(LAYOUTS[layout], x) for x in both]
                    yield Case(f"{dtype} {way} {layout} #{number}", way, dtype, build, *both)
    if entry.error_inputs_func is not None and ways in "error":
        errors = samples_of(functools.partial(entry.error_inputs_func, entry, device), seed)
        for number, arguments in enumerate(errors):
            yield Case(f"error #{number}", "error", None, _plain(entry), arguments, arguments)
