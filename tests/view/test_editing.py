"""Fetch and feed by module, users' rules and passes, and the printed graph."""

import copy
import pickle

import pytest
import torch
from drawn import image, net
from torch import nn
from torch.testing import assert_close

import eagertrace as et
from eagertrace import ops
from eagertrace.graph.ir.types import TensorType
from eagertrace.ops.registry import REGISTRY, map_leaves


def outputs_by_hook(model, *args):
    found = {}

    def note(path):
        return lambda module, args, result: found.setdefault(path, []).append(result.clone())

    hooks = [m.register_forward_hook(note(path)) for path, m in model.named_modules() if path]
    model(*args)
    for hook in hooks:
        hook.remove()
    return found


def fed_by_hook(model, path, call, tensor, *args):
    calls = iter(range(9))
    with model.get_submodule(path).register_forward_hook(
        lambda *_: tensor.clone() if next(calls) == call else None
    ):
        return model(*args)


def test_every_module_is_fetched_and_fed_as_a_hook_would():
    model, x = net(), image()
    graph = et.capture(model, image())
    for path, results in outputs_by_hook(model, x).items():
        for call, expected in enumerate(results):
            name = f"{path}#{call}" if call else path
            assert_close(graph.run(name, {"image": x}), expected)
            fed = torch.randn_like(expected)
            kept = fed.clone()
            found = graph.run([*graph.outputs, name], {"image": x, name: fed})
            assert_close(found, [fed_by_hook(model, path, call, fed, x), kept])
            assert_close(fed, kept)


def test_globs_give_dicts():
    model, x = net(), image()
    graph, expected = et.capture(model, x), outputs_by_hook(model, x)
    blocks = {f"blocks.{n}": expected[f"blocks.{n}"][0] for n in range(3)}
    assert_close(graph.run(["blocks.*", "blocks"], {"image": x}), [blocks, blocks["blocks.2"]])
    assert_close(graph.optimize("blocks.*")(x), blocks)
    assert list(graph.run("**.conv", {"image": x})) == [f"{path}.conv" for path in blocks]
    assert list(graph.run("blocks.[12]", {"image": x})) == ["blocks.1", "blocks.2"]
    assert list(graph.run("conv2d*", {"image": x}))[:2] == ["conv2d", "conv2d_1"]


def test_an_extractor_is_native_and_computes_nothing_past_its_fetch():
    model, x = net(), image()
    graph = et.capture(model, x)
    front, back = graph.optimize("blocks.0"), graph.optimize(feed="blocks.0")
    assert (front.count("conv2d"), back.count("conv2d")) == (2, 2)
    assert_close(back(front(x)), model(x))
    assert_close(back.run("head", {"blocks.0": front(x)}), model(x))
    with torch.profiler.profile() as profile:
        front(x)
    assert "aten::conv2d" not in {event.name for event in profile.events()}


def test_a_repeated_run_of_an_optimised_graph_becomes_native():
    model, x = net(), image()
    graph, expected = et.capture(model, x).optimize(), outputs_by_hook(model, x)["blocks.1"][0]
    for _ in range(3):
        assert_close(graph.run("blocks.1", {"image": x}), expected)
    with torch.profiler.profile() as profile:
        assert_close(graph.run("blocks.1", {"image": x}), expected)
    assert "aten::conv2d" not in {event.name for event in profile.events()}
    assert_close(graph.run(graph.outputs, {"image": x}), [model(x)])


class Awkward(nn.Module):
    class Masked(nn.Module):
        def forward(self, x):
            y = x + 1
            row = y[1]
            y[0] = 0
            return y, row

    def __init__(self):
        super().__init__()
        self.masked, self.relu = self.Masked(), nn.Tanh()

    def forward(self, x):
        y, row = self.masked(x.relu())
        return self.relu(y + row)


def test_results_written_through_views_and_names_that_clash():
    model, x = Awkward(), torch.randn(2, 3)
    graph = et.capture(model, x)
    found = graph.run(["masked", "masked:1", "relu", "relu:0"], {"x": x})
    assert_close(found, [*model.masked(x.relu()), model(x), x.relu()])
    fed = torch.randn(2, 3)
    assert_close(graph.run("relu", {"x": x, "masked": fed}), (fed + fed[1]).tanh())


def test_wrong_names_and_feeds_say_what_was_expected():
    graph = et.capture(net(), image())
    with pytest.raises(KeyError, match=r"Did you mean 'blocks\.1\.norm'"):
        graph.run("1.norm")
    with pytest.raises(KeyError, match="no value or module named 'layers"):
        graph.run("layers.*")
    with pytest.raises(KeyError, match="was called 2 times"):
        graph.run("blocks.0.act#2")
    with pytest.raises(KeyError, match="returned 1 tensors"):
        graph.run("stem:1")
    with pytest.raises(ValueError, match=r"'blocks\.1' must be f32\[2, 4, 6, 6\], but f64\[2\]"):
        graph.run("head", {"blocks.1": torch.ones(2).double()})
    with pytest.raises(ValueError, match="one and the same value"):
        graph.run("head", {"stem": image(), "stem.1": image()})
    with pytest.raises(TypeError, match="values or names, not Tensor"):
        graph.run(image())
    with pytest.raises(TypeError, match="A feed is a dict"):
        graph.run("head", image())


def test_a_block_of_gpt2_is_fed_into_another_prompt():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=3, n_embd=16, n_head=2, vocab_size=50, n_positions=8)
    model, (first, second) = GPT2LMHeadModel(config).eval(), torch.randint(50, (2, 1, 5))
    with torch.no_grad():
        graph = et.capture(model, input_ids=first, use_cache=False)
        mlp = graph.optimize("transformer.h.1.mlp")(input_ids=first, use_cache=False)
        patched = graph.run("lm_head", {"input_ids": second, "transformer.h.1.mlp": mlp})
        assert_close(patched, fed_by_hook(model, "transformer.h.1.mlp", 0, mlp, second).logits)
    assert "h.0–2 ×3 GPT2Block" in repr(graph)


@et.rule(ops.relu)
def relu_to_silu(graph, node):
    return ops.silu(node.args["input"])


@pytest.mark.parametrize("with_gradients", [False, True])
def test_a_rule_holds_from_the_first_call_on_every_plan(with_gradients):
    model = net().requires_grad_(with_gradients)
    twin = copy.deepcopy(model)
    for block in twin.blocks:
        block.act = nn.SiLU()
    traced = et.trace(model, strict=True, passes=[*et.PASSES, relu_to_silu])
    for size in (2, 2, 2, 3, 3, 3):
        x = torch.randn(size, 3, 6, 6)
        results = traced(x), twin(x)
        assert_close(*results)
        if with_gradients:
            weights = model.stem[0].weight, twin.stem[0].weight
            assert_close(*(torch.autograd.grad(r.sum(), w) for r, w in zip(results, weights)))
    assert (traced.captured.count("relu_"), traced.graph.count("silu")) == (6, 6)
    assert_close(traced.graph.run("blocks.0", {"image": x}), twin.blocks[0](twin.stem(x)))
    assert_close(pickle.loads(pickle.dumps(traced))(x), twin(x))


def test_a_first_call_with_effects_says_that_it_is_unedited():
    traced = et.trace(lambda x: x.relu_(), passes=et.PASSES.adding(relu_to_silu))
    with pytest.warns(et.TraceWarning, match="ran once without your passes"):
        assert traced(-torch.ones(1)) == 0
    assert_close(traced(-torch.ones(1)), nn.SiLU()(-torch.ones(1)))


def test_passes_can_be_left_out():
    folding = "fold_batch_norm", "batch_norm_to_scale_and_shift"
    traced = et.trace(model := net(), strict=True, passes=et.PASSES.without(*folding))
    for _ in range(3):
        assert_close(traced(x := image()), model(x))
    assert traced.graph.count("batch_norm") == 3
    with pytest.raises(ValueError, match="Did you mean fold_batch_norm"):
        et.PASSES.without("fold_batchnorm")
    with pytest.raises(TypeError, match="passes is a list"):
        et.trace(model, passes=relu_to_silu)
    with pytest.raises(TypeError, match="A pass is a rule"):
        et.trace(model, passes=["fuse"])


def rewritten(function, op, rewrite, *args):
    return et.capture(function, *args).optimize(passes=et.PASSES.adding(et.rule(op)(rewrite)))


def test_a_replacement_gets_the_layout_and_the_memory_of_what_it_replaces():
    x = torch.randn(3, 3)
    turned = rewritten(lambda x: x.exp().view(-1), ops.exp, lambda g, n: ops.t(n.inputs[0]), x)
    assert_close(turned(x), x.T.reshape(-1))
    same = rewritten(lambda x: x.exp().add_(1), ops.exp, lambda g, n: n.inputs[0], x)
    assert_close(same(kept := x.clone()), x + 1)
    assert_close(kept, x)
    product = rewritten(lambda x: x.exp() + 1, "exp", lambda g, n: n.inputs[0] @ n.inputs[0], x)
    assert_close(product(x), x @ x + 1)
    swapped = rewritten(
        lambda x: x.sort(), "sort", lambda g, n: ops.sort(n.inputs[0], descending=True), x
    )
    assert_close(tuple(swapped(x)), tuple(x.sort(descending=True)))


def test_modules_answer_after_a_rule_has_dropped_one():
    model, x = net(), image()
    graph = rewritten(model, ops.gelu, lambda graph, node: node.args["input"], x)
    assert_close(graph.run(["stem.0", "stem.1"], {"image": x}), [model.stem[0](x)] * 2)


@pytest.mark.parametrize(
    ("rewrite", "message"),
    [
        (lambda graph, node: node.inputs[0][0], r"gave f32\[3\] for exp, which is f32\[2, 3\]"),
        (lambda graph, node: torch.ones(2, 3), "must return a value of its graph"),
        (lambda graph, node: node.output * 2, "uses the result of exp, which it replaces"),
    ],
)
def test_a_wrong_rule_is_told_why(rewrite, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rewritten(torch.exp, ops.exp, rewrite, torch.ones(2, 3))


def printed(graph):
    exec(str(graph), scope := graph.namespace())
    return scope[str(graph).partition("(")[0].removeprefix("def ")]


def test_the_printed_graph_runs():
    model, x = net(), image()
    graph = et.capture(model, x)
    for each in (graph, graph.optimize()):
        assert_close(printed(each)(x), model(x))


def test_the_printed_graph_keeps_modes_generators_and_functions():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + 0)
        backward = staticmethod(lambda ctx, gradient: gradient * 2)

    generator = torch.Generator()

    def ops(x):  # Its name is taken.
        with torch.no_grad():
            scale = x.abs() + torch.empty(3).random_(2, 9, generator=generator)
        return (Doubled.apply(x) * scale).clamp(max=torch.inf) + (x * 1j).imag

    x, results = torch.randn(3, requires_grad=True), []
    for function in (ops, printed(et.capture(ops, x))):
        generator.manual_seed(0)
        results.append((y := function(x), torch.autograd.grad(y.sum(), x)))
    assert_close(*results)


def test_every_ops_samples_print_as_python_that_runs():
    for op in [op for op in REGISTRY.values() if op.samples and not op.whole]:
        for args, kwargs in op.samples():
            graph = et.Graph()
            bound = op.bind(*copy.deepcopy(args), **copy.deepcopy(kwargs))
            torch.manual_seed(0)
            result = op(*args, **kwargs)
            results = [] if result is None else result if op.unpacks else [result]
            values = map_leaves(
                lambda x, g=graph: g.constant(x) if torch.is_tensor(x) else x, bound
            )
            node = graph.add(op, values, [TensorType()] * len(results))
            node.unpacks = op.unpacks
            torch.manual_seed(0)
            found = printed(graph)()
            if results and "empty" not in op.name:
                found = list(found) if len(results) > 1 else [found]
                assert_close(found, list(results), equal_nan=True, msg=str(graph))


def test_a_rule_for_a_misspelt_op_is_refused():
    with pytest.raises(ValueError, match=r"There is no op 'gleu'\. Did you mean 'gelu'"):
        et.rule("gleu")
