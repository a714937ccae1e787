"""The steps of torch's stock optimizers, recorded as one op for each group of parameters.

Their own code reads the step count with `.item()` and the rate from a dict, so a graph of its ops
would hold for one step only. Here the numbers of a group are inputs of the graph.
"""

from __future__ import annotations

import functools
import inspect
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from eagertrace import ops
from eagertrace.ops.registry import Args, Op, leaves
from eagertrace.ops.variables.expressions import Expr
from eagertrace.tracing.record.history import History
from eagertrace.tracing.record.tape import Tape, Unrecordable
from eagertrace.tracing.sources import user_line
from eagertrace.tracing.watch.watch import Watch

Update = tuple[Op, Args]
_BETAS = {"beta1": 0, "beta2": 1}
# A zero here leaves a part of the update out, and so it is no mere number.
_SWITCHES = ("momentum", "weight_decay")


@functools.cache
def step_codes() -> dict[CodeType, tuple[type, Op]]:
    stock: dict[Any, Op] = {
        torch.optim.SGD: ops.sgd_update,
        torch.optim.Adam: ops.adam_update,
        torch.optim.RMSprop: ops.rmsprop_update,
    }
    return {inspect.unwrap(cls.step).__code__: (cls, op) for cls, op in stock.items()}


def group_codes() -> list[CodeType]:
    """What those steps call first for each group, once their closure has run."""
    return [_group_setup(cls).__code__ for cls, _ in step_codes().values()]


def _group_setup(cls: Any) -> Any:
    # Once torch.compile has been used, each class has a wrapper of its own around this method.
    return inspect.unwrap(cls._init_group)


def describe(watch: Watch, optimizer: Any, code: CodeType) -> list[Update] | None:
    """The updates that the step is about to make; None to record it op by op."""
    cls, op = step_codes()[code]
    if watch.watched(_is_unusual, optimizer, cls):
        return None
    updates = []
    for group, params, grads, states in watch.watched(_read_groups, optimizer):
        args: Args = {"params": params, "grads": grads}
        for name in list(op.defaults)[2:]:
            if name in op.keyword_only:
                args[name] = _option(watch, group, name)
            elif op.signature.parameters[name].annotation == "Sequence[Tensor]":
                args[name] = _state(watch, group, states, name)
            else:
                args[name] = _number(watch, group, name)
        updates.append((op, args))
    return updates


def _is_unusual(optimizer: Any, cls: Any) -> bool:
    if _group_setup(type(optimizer)) is not _group_setup(cls) or hasattr(optimizer, "grad_scale"):
        return True
    return any(
        group.get("differentiable") or group.get("capturable") for group in optimizer.param_groups
    )


def _read_groups(optimizer: Any) -> list[Any]:
    groups = []
    for group in optimizer.param_groups:
        params = [param for param in group["params"] if param.grad is not None]
        if params:
            states = [optimizer.state.get(param) for param in params]
            groups.append((group, params, [param.grad for param in params], states))
    return groups


def _read_state(states: list[Any], name: str) -> list[Any]:
    return [None if state is None else state.get(name) for state in states]


def _state(watch: Watch, group: dict[str, Any], states: list[Any], name: str) -> list[Tensor]:
    switch = {
        "momentum_buffer": "momentum",
        "max_exp_avg_sq": "amsgrad",
        "grad_avg": "centered",
    }.get(name)
    if switch is not None and not group[switch]:
        return []
    tensors = watch.watched(_read_state, states, name)
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise Unrecordable(
            "its optimizer creates state", "Call it once before tracing.", None, True
        )
    return tensors


def _read_option(group: dict[str, Any], key: str) -> Any:
    return group.get(key)


def _read_number(group: dict[str, Any], key: str, index: int | None) -> Any:
    return group[key] if index is None else group[key][index]


def _number(watch: Watch, group: dict[str, Any], name: str) -> Any:
    place = ("betas", _BETAS[name]) if name in _BETAS else (name, None)
    if name in _SWITCHES and not isinstance(group[name], Tensor) and group[name] == 0:
        return _option(watch, group, name)
    number = watch.watched_number(_read_number, group, *place)
    if isinstance(number, Expr) and type(number.hint) is not float:
        return number.scope.calculate(float, number)
    return number


def _option(watch: Watch, group: dict[str, Any], key: str) -> Any:
    found = watch.watched(_read_option, group, key)
    watch.notes.variables.tracked.pin(found)
    return found


def record(tape: Tape, history: History, updates: list[Update]) -> None:
    tape.source = user_line()
    for op, args in updates:
        for leaf in leaves(args):
            if isinstance(leaf, Tensor):
                history.before_use(leaf)
        node = tape.add(op, tape.values(args), [])
        node.grad_enabled = False


def name_state(tape: Tape) -> None:
    """Name optimizer state as slots of its parameter: `fc.weight/exp_avg`."""
    updates = {op for _, op in step_codes().values()}
    nodes = [node for node in tape.nodes if node.op in updates]
    names = _parameter_names(tape) if nodes else {}
    for node in nodes:
        params = node.args["params"]
        for param in params:
            # A step mostly meets its parameters in the optimizer's lists before it does in a model.
            if "param_groups" in param.name and id(param.data) in names:
                tape.graph.claim(param, names[id(param.data)])
        for name, values in list(node.args.items())[2:]:
            for param, value in zip(params, values if isinstance(values, list) else ()):
                if value.node is None and "/" not in value.name:
                    tape.graph.rename(value, f"{param.name}/{name}")


def _parameter_names(tape: Tape) -> dict[int, str]:
    """As in the `state_dict` of the outermost module that ran them."""
    models = {id(modules[0]): modules[0] for modules in tape.modules if modules}
    return {
        id(param): name for model in models.values() for name, param in model.named_parameters()
    }
