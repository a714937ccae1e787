"""The smallest tracer that uses the watcher, so that its tests need nothing of the tensor side."""

from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from eagertrace.tracing.guards.assembly import bind
from eagertrace.tracing.guards.binding import MISS
from eagertrace.tracing.watch.lessons import Lessons
from eagertrace.tracing.watch.watch import Watch


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops, self.results, self.used, self.told = [], {}, {}, []
        self.ignored, self.intercepts, self.paused = {Tape.__torch_dispatch__.__code__}, {}, 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for each in tree_leaves((args, kwargs)):
            if isinstance(each, torch.Tensor) and not self.made(each):
                if op is torch.ops.aten.lift_fresh.default:
                    op, args = torch.clone, (each.clone(),)
                else:
                    self.used[id(each)] = each
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and id(each) not in self.used:
                self.results[id(each)] = each
        self.ops.append((op, args, kwargs or {}, result))
        return result

    def made(self, tensor):
        return id(tensor) in self.results

    def step_aside(self):
        return True

    def lose_track(self):
        pass

    def torch_call(self, function, args, kwargs):
        self.told.append(function.__name__)

    def tensor_attribute(self, tensor, name, *, store, value=None):
        self.told.append(name + "=" * store)

    def runner(self, examples, outputs):
        def run(*inputs):
            values = {id(example): value for example, value in zip(examples, inputs)}
            for op, args, kwargs, result in self.ops:
                args, kwargs = tree_map_only(
                    torch.Tensor, lambda each: values.get(id(each), each), (args, kwargs)
                )
                for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs))):
                    if isinstance(old, torch.Tensor):
                        values[id(old)] = new
                    elif isinstance(old, (int, float)) and old != new:
                        return None
            return [values[id(each)] for each in outputs]

        return run


class Traced:
    def __init__(self, function):
        self.function, self.lessons, self.graphs = function, Lessons(), []
        self.stats = SimpleNamespace(replays=0, captures=0)
        self.obstacle, self.differences, self.explained = None, [], []

    def __call__(self, *args, **kwargs):
        for binding, run in reversed(self.graphs):
            result = binding.replay(run, args, kwargs)
            if result is not MISS:
                self.stats.replays += 1
                return result
        if self.graphs:
            self.differences = self.graphs[-1][0].differences(args, kwargs)
            self.explained += self.differences
        self.tape = tape = Tape()
        watch = Watch(self.function, args, kwargs, tape, self.lessons)
        with tape:
            result = watch.run()
        for variable in watch.notes.variables.scope.variables:  # This tape has only constants.
            watch.notes.variables.scope.pin(variable)
        self.binding = bind(watch, result, list(tape.used.values()))
        self.obstacle = watch.obstacle
        assert "fault" not in getattr(self.obstacle, "advice", ""), self.obstacle
        if self.binding is not None:
            inputs, self.fixed, outputs, _ = self.binding.take_examples()
            self.names = list(inputs)
            self.graphs.append((self.binding, tape.runner(inputs.values(), outputs)))
            self.stats.captures += 1
        return result
