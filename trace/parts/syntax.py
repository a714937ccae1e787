"""The syntax tree of a running function, and which variables its statements read and assign."""

from __future__ import annotations
import __future__

import ast
import inspect
import linecache
import warnings
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# Their code may run at any later time, and sees the function's variables as they then are.
CLOSURES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp)


def definition_of(code: CodeType) -> ast.FunctionDef | None:
    """None unless there is a source, and it compiles to this very code."""
    try:
        tree = _quietly("".join(linecache.getlines(code.co_filename)), code, ast.PyCF_ONLY_AST)
        # A notebook compiles each statement by itself.
        alone = [each for each in tree.body if code.co_firstlineno <= each.end_lineno][:1]
        modules = (compiled(statements, code) for statements in (alone, tree.body))
        if not any(code in nested_code(module) for module in modules):
            return None
    except (SyntaxError, ValueError):  # The file has been edited since.
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first_line = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            if first_line == code.co_firstlineno:
                return node
    return None


def compiled(statements: list[ast.stmt], like: CodeType) -> CodeType:
    return _quietly(ast.Module(statements, []), like, 0)


def _quietly(source: str | ast.Module, like: CodeType, flags: int) -> Any:
    flags |= like.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore"):  # They were issued when it was first compiled.
        return compile(source, like.co_filename, "exec", flags, dont_inherit=True)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    for inner in filter(inspect.iscode, code.co_consts):
        yield inner
        yield from nested_code(inner)


def reads(*nodes: ast.AST, without: Iterable[ast.AST] = ()) -> set[str]:
    """The variables that have to be set. `without` are nodes to pass over."""
    return set().union(*(_names(node, False, {*without}) for node in nodes))


def assigns(*nodes: ast.AST) -> set[str]:
    return set().union(*(_names(node, True, set()) for node in nodes))


def _names(node: ast.AST, is_stored: bool, without: set[ast.AST]) -> set[str]:
    if node in without:
        return set()
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) == is_stored else set()
    found = set[str]().union(*(_names(x, is_stored, without) for x in ast.iter_child_nodes(node)))
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        found.add(node.target.id)
    elif isinstance(node, _COMPREHENSIONS):  # Its targets are its own, but for the first iterable.
        found -= {name for each in node.generators for name in _targets(each.target)}
        found |= _names(node.generators[0].iter, is_stored, without)
    return found


def _targets(target: ast.AST | None) -> set[str]:
    if isinstance(target, ast.Tuple | ast.List | ast.Starred):
        return set().union(*map(_targets, ast.iter_child_nodes(target)))
    return {target.id} if isinstance(target, ast.Name) else set()


def live_in(statements: list[ast.stmt], bound: set[str]) -> set[str]:
    """What they may read before assigning it. `bound` gains what they are sure to assign."""
    found: set[str] = set()
    for statement in statements:
        blocks = [getattr(statement, name, []) for name in ("body", "orelse")]
        found |= reads(statement, without=[*blocks[0], *blocks[1]]) - bound
        inside, otherwise = bound | _targets(getattr(statement, "target", None)), bound.copy()
        if isinstance(statement, ast.With):
            inside.update(*(_targets(item.optional_vars) for item in statement.items))
        found |= live_in(blocks[0], inside) | live_in(blocks[1], otherwise)
        if isinstance(statement, ast.If):
            bound |= inside & otherwise
        elif isinstance(statement, ast.Assign):
            bound.update(*map(_targets, statement.targets))
    return found
