"""Outlining: the body of each loop becomes a function, which can be a part like any other.

    for _ in range(count):          for _ in range(count):
        logits = net(text)              signal, value, text = body(net, text)
        text = extend(text, logits)

A loop runs its own statements while its switch is off, or while one of the arguments is not set.
"""

from __future__ import annotations

import ast
import copy
import sys
import traceback
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from eagertrace.tracing.parts import syntax
from eagertrace.tracing.parts.syntax import CLOSURES, assigns, reads
from eagertrace.tracing.sources import own_code

Loop = ast.For | ast.While

_STATEMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Assert, ast.Raise, ast.Pass)
_STATEMENTS += (ast.If, ast.For, ast.While, ast.With, ast.Break, ast.Continue, ast.Return)  # type: ignore[assignment]
_READS_FRAME = {"locals", "vars", "dir", "eval", "exec", "breakpoint"}
_LOOP_IN = "the body of a loop in "
_OURS = "_loop_"  # How the names start that are added. A function that has any is left as it is.
_ITERATION = """
_loop_body = {switch}
try:
    ({inputs})
except _loop_unset:
    _loop_body = None
if _loop_body is None:
    pass
else:
    try:
        _loop_signal, _loop_value, {state} = _loop_body({inputs})
    except:
        [{state}] = _loop_salvage({names!r}, [{state}])
        raise
    if _loop_signal == "return":
        return _loop_value
    if _loop_signal == "break":
        break
"""


class LoopBody(NamedTuple):
    function: FunctionType
    switch: CellType  # It holds the function, or None.


def outline(code: CodeType, like: FunctionType) -> tuple[FunctionType, list[LoopBody]] | None:
    """A function that does the same as this code, with all its switches off, and its bodies."""
    definition = syntax.definition_of(code)
    if definition is None or not _can_move(definition):
        return None
    outliner = _Outliner(definition, {*code.co_varnames, *code.co_cellvars})
    outliner.outline_all()
    cells = dict(zip(code.co_freevars, like.__closure__ or ()))
    cells |= {"_loop_unset": CellType(NameError), "_loop_salvage": CellType(_salvage)}
    cells |= {name: CellType(None) for name in outliner.bodies}

    def function(node: ast.FunctionDef, qualified_name: str) -> FunctionType:
        made = _code_of(node, [*cells], code).replace(
            co_name=code.co_name, co_qualname=qualified_name
        )
        closure = tuple(cells[name] for name in made.co_freevars)
        return FunctionType(made, like.__globals__, None, None, closure)

    title = f"{_LOOP_IN}{code.co_qualname}"
    bodies = [
        LoopBody(function(node, title), cells[name]) for name, node in outliner.bodies.items()
    ]
    return (function(definition, code.co_qualname), bodies) if bodies else None


def _can_move(definition: ast.FunctionDef) -> bool:
    """It is compiled outside its class, and only its own statements may set its variables."""
    nodes = list(ast.walk(definition))
    names = [x.id if isinstance(x, ast.Name) else getattr(x, "attr", "") for x in nodes]
    names += [x.arg or "" for x in nodes if isinstance(x, ast.arg | ast.keyword)]
    is_mangled = any(x.startswith("__") and not x.endswith("__") for x in names)
    clashes = any(name.startswith(_OURS) for name in reads(definition) | assigns(definition))
    inner = [x for closure in _closures(definition.body) for x in ast.walk(closure)]
    is_shared = any(isinstance(node, ast.Nonlocal) for node in inner)
    return not (is_mangled or clashes or is_shared or reads(definition) & _READS_FRAME)


def _closures(statements: list[ast.stmt]) -> list[ast.AST]:
    return [x for each in statements for x in ast.walk(each) if isinstance(x, CLOSURES)]


def _own_statements(node: ast.AST) -> Iterator[ast.AST]:
    """The innermost first."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, (*CLOSURES, ast.expr)):
            yield from _own_statements(child)
            yield child


class _Outliner:
    def __init__(self, definition: ast.FunctionDef, variables: set[str]) -> None:
        self._definition, self._variables = definition, variables
        self._statements = list(_own_statements(definition))
        self.bodies: dict[str, ast.FunctionDef] = {}  # By the name of the switch.

    def outline_all(self) -> None:
        loops = [x for x in self._statements if isinstance(x, Loop) and self._can_outline(x)]
        for loop, inputs, state in [(loop, *self._interface(loop)) for loop in loops]:
            self._outline(loop, inputs, state)

    def _can_outline(self, loop: Loop) -> bool:
        statements = [x for each in loop.body for x in ast.walk(each) if isinstance(x, ast.stmt)]
        return (
            all(isinstance(statement, _STATEMENTS) for statement in statements)
            and "super" not in reads(*loop.body)
            and not reads(*_closures(loop.body)) & self._variables
            and not reads(*_closures(self._definition.body)) & assigns(*loop.body)
        )

    def _interface(self, loop: Loop) -> tuple[list[str], list[str]]:
        """What its body takes, and which of those it gives back for later use."""
        needed = syntax.live_in(loop.body, set()) & self._variables
        used = needed | reads(*self._definition.body, without=loop.body)
        state = assigns(*loop.body) & self._variables & used
        # A method's body takes its model first, as the method does.
        first = [each.arg for each in self._definition.args.args[:1]]
        return sorted(needed | state, key=lambda name: (name not in first, name)), sorted(state)

    def _outline(self, loop: Loop, inputs: list[str], state: list[str]) -> None:
        switch, start = f"{_OURS}{len(self.bodies)}", loop.body[0]
        parameters, results = ("".join(f"{name}, " for name in each) for each in (inputs, state))
        (body,) = _parsed(f"def body({parameters}): continue", start)
        declared = [x for x in self._statements if isinstance(x, ast.Global | ast.Nonlocal)]
        body.body[:0] = [*declared, *copy.deepcopy(loop.body)]
        self.bodies[switch] = _Exits(state).visit(body)
        text = _ITERATION.format(switch=switch, inputs=parameters, state=results, names=state)
        iteration = _parsed(text, loop)
        iteration[-1].body = loop.body
        loop.body = iteration


class _Exits(ast.NodeTransformer):
    """Each way out of the body returns how it was left, the function's result, and the state."""

    def __init__(self, state: list[str]) -> None:
        self._state, self._depth = state, 0

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr):
            return node
        if isinstance(node, Loop):
            self._depth += 1
            node.body = list(map(self.visit, node.body))
            self._depth -= 1
            node.orelse = list(map(self.visit, node.orelse))
            return node
        is_jump = isinstance(node, ast.Break | ast.Continue) and not self._depth
        if not (is_jump or isinstance(node, ast.Return)):
            return self.generic_visit(node)
        signal = type(node).__name__.lower()
        (leaving,) = _parsed(f"return {signal!r}, None, {', '.join(self._state)}", node)
        if value := getattr(node, "value", None):
            leaving.value.elts[1] = value
        return leaving


def _parsed(text: str, at: ast.AST) -> list[Any]:
    """Statements that are all at the place of another."""
    module = ast.parse(text)
    for node in ast.walk(module):
        if hasattr(node, "lineno"):
            ast.copy_location(node, at)
    return module.body


def _code_of(definition: ast.FunctionDef, cells: list[str], like: CodeType) -> CodeType:
    (enclosing,) = _parsed("def enclosing(): pass", definition)
    enclosing.args.args = [ast.copy_location(ast.arg(name), definition) for name in cells]
    enclosing.body = [inner := copy.copy(definition)]
    inner.name = f"{_OURS}function"  # Its own name may be that of a global.
    module = syntax.compiled([enclosing], like)
    return next(code for code in syntax.nested_code(module) if code.co_name == inner.name)


def _salvage(names: list[str], before: list[Any]) -> list[Any]:
    """A body has raised. A handler has to find the variables as the body left them."""
    frames = [frame for frame, _ in traceback.walk_tb(sys.exc_info()[2])][1:]
    bodies = [frame for frame in frames if frame.f_code.co_qualname.startswith(_LOOP_IN)]
    real = [frame for frame in bodies if own_code(frame.f_code) is frame.f_code]
    left = real[0].f_locals if real else {}
    return [left.get(name, value) for name, value in zip(names, before)]
