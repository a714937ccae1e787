"""What eagertrace relies on each private name of torch to do. A new release may change any."""

import ctypes
import inspect
import sys

import numpy as np
import pytest
import torch
from torch import nn

from eagertrace.ops.private import torch_private as private

aten = torch.ops.aten


class Log(private.DispatchMode):
    """Notes each overload, and has `run` make the call."""

    def __init__(self, run=lambda mode, overload, args, kwargs: overload(*args, **kwargs)):
        super().__init__()
        self.seen, self.run = [], run

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        self.seen.append(overload)
        return self.run(self, overload, args, kwargs or {})


def exists(name):
    spaces = [torch._C, torch._C._nn, torch._C._functorch, torch._C._dynamo.eval_frame]
    return any(hasattr(space, name) for space in spaces)


# Schemas


def test_schema_tells_writes_and_kernel_runs_the_overload():
    assert private.schema_of(aten.add_.Tensor).arguments[0].alias_info.is_write
    kernel = private.kernel_of(aten.add.Tensor)
    assert kernel(torch.ones(1), torch.ones(1), alpha=2).item() == 3
    assert private.is_op_kernel(kernel) and not private.is_op_kernel(torch.add)


@pytest.mark.parametrize(
    ("overload", "name", "default"),
    [
        (aten.add.Tensor, "alpha", 1),
        (aten.add.Tensor, "other", inspect.Parameter.empty),
        (aten.randperm.default, "dtype", torch.int64),
        (aten.contiguous.default, "memory_format", torch.contiguous_format),
    ],
)
def test_defaults_are_python_values(overload, name, default):
    (argument,) = (each for each in private.schema_of(overload).arguments if each.name == name)
    assert private.default_of(argument) == default


def test_operators_are_told_from_higher_order_ops():
    assert private.is_operator(aten.add.Tensor)
    assert not private.is_operator(torch.ops.higher_order.cond)
    assert private.is_op_class(type(aten.add))
    assert private.is_op_class(type(aten.add.Tensor))


# Memory


def test_the_read_pointer_is_that_of_the_first_element():
    x = torch.ones(3)
    assert private.read_pointer(x[1:]) == x.data_ptr() + 4


def test_versions_are_shared_with_views_and_can_be_set():
    x = torch.ones(3)
    private.bump_versions([x[1:]])
    assert private.version_of(x) == 1
    private.set_versions([x], [7])
    assert private.version_of(x.detach()) == 7


def test_empty_tensor_has_the_layout_and_skips_dispatch():
    with Log() as log:
        x = private.empty_on_cpu((2, 3), (1, 2), torch.float64)
    assert (x.shape, x.stride(), x.dtype, log.seen) == ((2, 3), (1, 2), torch.float64, [])


def test_storage_id_is_shared_by_views_alone():
    x = torch.ones(3)
    assert private.storage_id(x) == private.storage_id(x[1:].view(torch.int32))
    assert private.storage_id(x) != private.storage_id(private.lazy_clone(x))


def test_plain_memory_is_told_from_borrowed_and_shared():
    plain = torch.ones(4)
    assert private.has_plain_memory(plain.untyped_storage())
    assert private.has_plain_memory(private.lazy_clone(plain).untyped_storage())
    for other in (torch.from_numpy(np.ones(4)), torch.ones(4).share_memory_()):
        assert not private.has_plain_memory(other.untyped_storage())


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.double(),
        lambda x: x[:1],
        lambda x: x.T,
        lambda x: x.to("meta"),
        lambda x: x.requires_grad_(),
        lambda x: nn.Parameter(x, requires_grad=False),
        torch._neg_view,
    ],
)
def test_metadata_shows_each_change(change):
    example, alike, changed = torch.ones(2, 2), torch.zeros(2, 2), change(torch.ones(2, 2))
    check = private.metadata_check([example])
    assert check(alike) and not check(changed)
    assert private.tensor_metadata(example) == private.tensor_metadata(alike)
    assert private.tensor_metadata(example) != private.tensor_metadata(changed)


@pytest.mark.skipif(sys.platform != "linux", reason="Other builds have another OpenMP.")
def test_native_library_has_the_openmp_of_torch():
    library = private.native_library()
    assert library.GOMP_parallel
    threads = torch.get_num_threads()
    assert library.omp_get_max_threads() == threads


def test_zero_tensors_are_told():
    assert private.is_zero_tensor(torch._efficientzerotensor(2))
    assert not private.is_zero_tensor(torch.zeros(2))


# Modes


def test_autocast_is_seen_and_can_be_held_off():
    x = torch.ones(2, 2)
    assert not private.autocast_is_on()
    with torch.autocast("cpu"):
        assert private.autocast_is_on()
        with private.without_autocast():
            assert (x @ x).dtype is torch.float32
        assert (x @ x).dtype is torch.bfloat16


def test_grad_mode_can_be_set():
    with torch.enable_grad():
        private.set_grad_enabled(False)
        assert not torch.is_grad_enabled()


def test_below_autograd_there_is_no_history_but_writes_count():
    x = torch.ones(2, requires_grad=True)
    with private.below_autograd():
        assert not (x * 2).requires_grad
        x.add_(1)
    assert private.version_of(x) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, lambda: torch.autocast("cpu")])
def test_check_of_modes_sees_a_block(mode):
    check = private.modes_check()
    with mode():
        assert not check()
    assert check()


def test_check_of_modes_sees_the_default_dtype():
    check = private.modes_check()
    torch.set_default_dtype(torch.float64)
    try:
        assert not check()
    finally:
        torch.set_default_dtype(torch.float32)


def test_torch_function_modes_are_seen_and_can_be_held_off():
    assert private.torch_function_modes() == []
    with torch.device("meta") as _:
        assert private.torch_function_mode_count() == len(private.torch_function_modes()) == 1
        assert private.torch_function_is_enabled() and not private.is_transformed()
        with private.without_torch_function():
            assert not private.torch_function_is_enabled() and torch.ones(1).is_cpu


@pytest.mark.parametrize(
    "block",
    [
        Log,
        torch.overrides.BaseTorchFunctionMode,
        torch.autograd.forward_ad.dual_level,
        torch.autograd.graph.save_on_cpu,
        lambda: torch.autograd.set_detect_anomaly(True),
    ],
)
def test_blocks_that_follow_ops_are_seen(block):
    assert not private.is_transformed()
    with block():
        assert private.is_transformed()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_transforms_and_the_jit_tracer_are_seen():
    seen = []

    def look(x):
        seen.append(private.is_transformed())
        return x + 1

    torch.vmap(look)(torch.ones(2))
    torch.jit.trace(look, torch.ones(2), check_trace=False)
    assert seen == [True, True]


# What the watcher knows


def test_base_classes():
    assert issubclass(torch.Tensor, private.TensorBase) and "add" in vars(private.TensorBase)
    assert issubclass(torch.autograd.function.BackwardCFunction, private.FunctionBase)
    assert private.is_engine(type(torch.autograd.Variable._execution_engine))
    assert private.is_autograd_node(type(torch.ones(1, requires_grad=True).exp().grad_fn))
    assert not private.is_autograd_node(torch.autograd.function.BackwardCFunction)


def test_module_keeps_its_parts_in_the_registries():
    model = nn.Sequential(nn.BatchNorm1d(2))
    modules, parameters, buffers = private.MODULE_REGISTRIES
    assert vars(model)[modules]["0"] is model[0]
    assert "weight" in vars(model[0])[parameters] and "running_mean" in vars(model[0])[buffers]


def test_every_call_of_a_module_passes_through_one_frame():
    callers = []

    class Probe(nn.Module):
        def forward(self):
            callers.append((sys._getframe(1).f_code, sys._getframe(1).f_locals["self"]))

    (probe := Probe())()
    assert callers == [(private.MODULE_CALL, probe)]


def _holds(words):
    """In order, since each word may lead to the next."""
    return all(ctypes.c_uint64.from_address(address).value == word for address, word in words)


@pytest.mark.parametrize("has_had_gradient", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.requires_grad_(),
        lambda x: x.add_(torch.ones((), requires_grad=True)),
        lambda x: x.transpose_(3, 4),
        lambda x: x.squeeze_(0),
        lambda x: x.resize_(1, 2, 2, 2, 1),
        lambda x: x.as_strided_(x.shape, (0, 8, 4, 2, 1)),
        lambda x: setattr(x, "data", x.data.int()),
        lambda x: setattr(x, "__class__", nn.Parameter),
        lambda x: torch._C._set_neg(x, True),
        lambda x: torch.utils.swap_tensors(x, x.to("meta")),
    ],
)
def test_metadata_words_change_with_the_metadata(change, has_had_gradient):
    x = torch.ones(1, 2, 2, 2, 2).requires_grad_(has_had_gradient).requires_grad_(False)
    words, before = private.metadata_words(x), private.tensor_metadata(x)
    x.mul_(2).data = x.data.clone()
    if has_had_gradient:
        x.grad = torch.ones_like(x)
    assert _holds(words)
    change(x)
    assert private.tensor_metadata(x) != before
    assert not _holds(words)


def test_unusual_tensors_have_no_metadata_words():
    for x in (torch.ones(2)[1:], torch.ones([1] * 6), torch.eye(2).to_sparse()):
        assert private.metadata_words(x) == []


def test_version_words_change_with_the_version():
    x = torch.ones(3)
    words, view = private.version_words(x), x.detach()
    x.data.add_(1)
    assert _holds(words)
    view.add_(1)
    assert not _holds(words)
    assert private.version_words(x)[-1][1] % 2**32 == private.version_of(x) == 1


def test_a_mode_is_pushed_and_removed_at_most_once():
    with Log() as outer:
        private.push_mode(inner := Log())
        torch.ones(1)
        private.remove_mode(inner)
        private.remove_mode(inner)
        torch.ones(1)
    assert (len(inner.seen), len(outer.seen)) == (1, 2)


def test_the_eager_stance_switches_torch_compile_off():
    compiled = torch.compile(lambda x: x + 1, backend=lambda *_: pytest.fail("it compiles"))
    before = private.compiler_stance()
    private.set_compiler_stance(private.eager_stance())
    try:
        assert compiled(torch.ones(1)) == 2
    finally:
        private.set_compiler_stance(before)


def test_names_of_gradients_and_of_leaf_state():
    x = torch.ones(1, requires_grad=True)
    (y := x.exp()).backward()
    assert all(getattr(x, name) is x.grad for name in private.GRAD_NAMES)
    assert all(getattr(y, name) is y.grad_fn for name in private.GRAD_FN_NAMES)
    assert all(name in vars(private.TensorBase) for name in private.LEAF_STATE)


def test_listed_names_exist():
    gone = {"names"}  # With named tensors, which older releases have.
    assert [
        name for name in private.TENSOR_STATE_NAMES - gone if not hasattr(torch.Tensor, name)
    ] == []
    assert [
        name
        for name in private.BYPASSING
        if not hasattr(torch.Tensor, name) and not hasattr(torch, name)
    ] == []
    assert [name for name in private.COVERED_FUNCTIONS if not exists(name)] == []


@pytest.mark.parametrize(("setter", "getter"), private.GETTERS.items())
def test_getter_reads_what_its_setter_wrote(setter, getter):
    write, read = getattr(torch._C, setter), getattr(torch._C, getter)
    before = read()
    for value in (not before, before):
        write(value)
        assert read() == value


def test_enumerations_and_blocks_are_harmless_but_a_generator_is_not():
    assert private.is_harmless(torch.nn.attention.SDPBackend)
    assert private.is_harmless(torch._C._InferenceMode)
    assert not private.is_harmless(torch.Generator)


def test_housekeeping_covers_the_python_that_a_profiler_scope_starts():
    entered = set()
    here = sys._getframe()
    before = sys.getprofile()
    sys.setprofile(lambda frame, event, _: frame.f_back is here and entered.add(frame.f_code))
    with torch.profiler.record_function("scope"):
        pass
    sys.setprofile(before)
    assert entered and entered <= set(private.housekeeping_code())


def test_tensor_functions_are_the_objects_that_users_call():
    found = set(map(id, private.tensor_functions()))
    functions = [torch.mm, torch.spmm, torch.tensor, nn.functional.linear, torch.linalg.inv]
    functions += [torch.fft.fft, torch.special.erf, torch.Tensor._make_subclass]
    assert set(map(id, functions)) <= found


# What the recorder needs


def test_composite_ops_arrive_whole_in_inference_mode_and_can_be_entered():
    def run(mode, overload, args, kwargs):
        if private.is_composite(overload):
            return private.run_composite(mode, overload, args, kwargs)
        return overload(*args, **kwargs)

    with torch.inference_mode():
        x = torch.ones(2, 2)
        with Log(run) as log:
            torch.matmul(x, x)
    assert log.seen == [aten.matmul.default, aten.mm.default]


def test_foreach_writes_can_be_counted_below_a_mode():
    def run(mode, overload, args, kwargs):
        with private.counting_versions():
            return overload(*args, **kwargs)

    x = torch.ones(2)
    with Log(run):
        torch._foreach_add_([x], 1)
    assert private.version_of(x) == 1


def test_view_made_without_gradients_follows_its_base():
    x = torch.ones(2, requires_grad=True)
    with torch.no_grad():
        view = x[1:]
    assert view.requires_grad and private.follows_its_base(view)
    assert not private.follows_its_base(x)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


@pytest.mark.parametrize("function", [torch.exp, Square.apply])
def test_freed_history_is_seen(function):
    y = function(torch.ones(1, requires_grad=True))
    y.backward(retain_graph=True)
    assert not private.is_freed(y.grad_fn)
    y.backward()
    assert private.is_freed(y.grad_fn)


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_hooks_show_while_they_are_registered(register):
    weight = nn.Parameter(torch.ones(1))
    with getattr(weight, register)(print):
        assert private.have_hooks([weight])
    assert not private.have_hooks([weight])


def test_a_node_tells_that_what_it_saved_was_overwritten():
    y = torch.ones(1, requires_grad=True).exp()
    assert not private.is_overwritten(y.grad_fn)
    y.detach().add_(1)
    assert private.is_overwritten(y.grad_fn)


def test_a_view_can_stop_counting_as_one():
    view = torch.ones(2)[1:]
    assert private.is_view(view) and not private.is_view(private.unviewed(view))


def test_a_backward_knows_what_is_wanted_and_what_has_changed():
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a.detach())
            return a + b

        @staticmethod
        def backward(ctx, gradient):
            assert private.wanted_inputs(ctx) == [False, True]
            (slot,) = private.saved_slots(ctx)
            with pytest.raises(RuntimeError, match="inplace"):
                slot.unpack()
            return None, slot.data

    a, b = (torch.ones(1, requires_grad=True) for _ in range(2))
    y = Probe.apply(a, b)
    a.detach().add_(1)
    y.backward(inputs=[b], retain_graph=True)
    assert torch.autograd.grad(y, b)[0] == b.grad == 2


def test_every_call_of_a_library_op_passes_through_one_frame():
    seen = []

    @torch.library.custom_op("eagertrace_test::probe", mutates_args=())
    def probe(x: torch.Tensor, *, scale: int) -> torch.Tensor:
        frames = (each.frame for each in inspect.stack(0))
        seen.extend(dict(f.f_locals) for f in frames if f.f_code is private.LIBRARY_OP_CALL)
        return x * scale

    probe(x := torch.ones(1), scale=2)
    (names,) = seen
    assert names["op"] is torch.ops.eagertrace_test.probe.default
    assert names["args"][0] is x and names["keyword_only_args"] == {"scale": 2}


def test_some_functions_fill_tensors_without_an_op():
    data, sizes = getattr(torch, private.PACK)(torch.ones(2, 2), torch.tensor([2, 1]), False)
    engine = torch.quasirandom.SobolEngine(1)
    with Log() as log:
        _, lengths = torch._pad_packed_sequence(data, sizes, False, 0.0, 2)
        engine.draw(2)
    assert (sizes.tolist(), lengths.tolist()) == ([2, 1], [2, 1])
    assert not any("packed" in str(each) or "sobol" in str(each) for each in log.seen)
    assert all(any(name.startswith(start) for name in dir(torch)) for start in private.RAW_WRITERS)


def test_each_backward_pass_has_a_number_of_its_own():
    x, numbers = torch.ones((), requires_grad=True), []
    y = x * 2
    for tensor in (x, y):
        tensor.register_hook(lambda _: numbers.append(private.backward_number()))
    y.backward(retain_graph=True)
    y.backward()
    assert numbers[0] == numbers[1] != numbers[2] == numbers[3]


# Tensors without data


def test_torchscripts_own_functions_are_not_dispatched():
    assert private.is_dispatched(aten.add.Tensor) and not private.is_dispatched(aten.add.t)


def test_fake_tensors_carry_symbols_and_real_ones_can_be_had_meanwhile():
    import sympy
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    shapes = ShapeEnv(allow_dynamic_output_shape_ops=False)
    symbol = sympy.Symbol("n", integer=True, positive=True)
    with private.fake_mode(shapes), private.python_dispatcher():
        x = torch.empty(private.symbolic_size(shapes, symbol, 5), 2)
        assert private.is_fake(x) and (x @ x.T).shape[1].node.expr == symbol
        with private.without_modes(), private.without_python_dispatcher():
            assert torch.ones(2).sum().item() == 2
        with pytest.raises(RuntimeError) as caught:
            x.nonzero()
    assert private.needs_data(caught.value)


@pytest.mark.parametrize("name", ["exporting", "compiling"])
def test_compiler_flags_are_what_libraries_ask_for(name):
    asked = getattr(torch.compiler, f"is_{name}")
    read, write = private.compiler_flag(name)
    for value in True, False:
        write(value)
        assert asked() is read() is value
