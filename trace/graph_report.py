"""What `explain()` tells of each graph: which calls it serves, and what the passes did to it."""

import operator
from collections.abc import Sequence

from eagertrace.graph.ir.printer import amount, printable, quoted, type_text
from eagertrace.ops.variables.expressions import Applied, Variable, same
from eagertrace.ops.variables.predicates import fits, has_type
from eagertrace.ops.variables.scope import Condition
from eagertrace.ops.variables.text import by_origins
from eagertrace.tracing.entry import Entry
from eagertrace.tracing.explain import some


def about_graphs(entries: Sequence[Entry], latest: Entry | None) -> list[str]:
    lines, logs = [], []
    for entry in sorted(reversed(entries), key=lambda each: each is not latest):
        before, after = len(entry.replay.captured.nodes), len(entry.replay.graph.nodes)
        which = "The latest graph" if entry is latest else "Another graph"
        lines.append(f"{which} has {before} nodes as recorded and {after} optimised.")
        details = _calls_served(entry) if len(entries) > 1 or _shown_variables(entry) else []
        log = entry.replay.explain()
        details += ["the passes did as above"] if log and log in logs else log
        logs.append(log)
        lines += [f"  {printable(line)}" for line in details]
    return lines


def _calls_served(entry: Entry) -> list[str]:
    inputs = [value for value in entry.replay.captured.inputs if not value.is_number]
    takes = ", ".join(some([f"{value.name}: {type_text(value)}" for value in inputs]))
    lines = [f"takes ({takes}), and was replayed {amount(entry.hits, 'time')}"]
    variables = [f"{each.name} = {each.origin}" for each in _shown_variables(entry)]
    lines += [f"varies: {', '.join(some(variables))}"] if variables else []
    conditions = [each for each in entry.scope.conditions.values() if _is_telling(each)]
    conditions.sort(key=lambda each: each.pinned is None)
    return lines + some([_condition_text(each) for each in conditions])


def _shown_variables(entry: Entry) -> list[Variable]:
    return [each for each in entry.scope.variables if entry.scope.is_free(each)]


def _is_telling(condition: Condition) -> bool:
    """Any size that varies is at least 2, and any number keeps its type."""
    test = condition.test
    if type(test) is not Applied or test.variables <= test.scope.settled:
        return False
    is_of_size = test.function is operator.ge and same(test.args[1], 2)
    return test.function not in (has_type, fits) and not (
        is_of_size and type(test.args[0]) is Variable
    )


def _condition_text(condition: Condition) -> str:
    where = f"  {quoted(condition.line)}" if condition.line else ""
    if condition.pinned is None:
        return f"needs {condition.test}{where}"
    return f"pins {by_origins(condition.pinned)} to {condition.pinned.hint!r:.40}{where}"
