"""Random arithmetic and comparisons: wherever a scope's conditions hold, so does all it says."""

import operator
import os
import random

from eagertrace.ops.variables.expressions import Expr, evaluated, hint, maximum, minimum, surely
from eagertrace.ops.variables.scope import Scope

EXAMPLES = int(os.environ.get("EXAMPLES", "0")) or 60
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
ARITHMETIC += [minimum, maximum]
COMPARISONS = [operator.lt, operator.le, operator.eq, operator.eq, operator.ne, operator.ge]
CONSTANTS = [0, 1, 2, 3, 4, 6, -1, -2]


def record(chance):
    """A scope, and steps that each give a function, its operands' positions and its result."""
    scope = Scope()
    numbers = [scope.variable(chance.randrange(-1, 7), "", is_late=n == 2) for n in range(3)]
    numbers += CONSTANTS
    steps = []
    for _ in range(chance.randrange(3, 12)):
        function = chance.choice(chance.choice([ARITHMETIC, ARITHMETIC, COMPARISONS]))
        varying = [at for at, number in enumerate(numbers) if isinstance(number, Expr)]
        positions = chance.choice(varying), chance.randrange(len(numbers))
        a, b = (numbers[at] for at in positions)
        if function not in (operator.floordiv, operator.mod) or hint(b) != 0:
            if function in (operator.floordiv, operator.mod):
                steps.append((operator.ne, (positions[1], 3), b != 0))
                numbers.append(1)
            steps.append((function, positions, function(a, b)))
            numbers.append(steps[-1][2] + 0)
    scope.close(stage=1)
    scope.close()
    return scope, steps


def holds(scope, values, stage):
    tests = (test for test in scope.conditions if test.stage <= stage)
    return all(evaluated(test, values) for test in tests)


def check(seed):
    chance = random.Random(seed)
    scope, steps = record(chance)
    early = [x for x in (*scope.variables, *(s[2] for s in steps)) if getattr(x, "stage", 1) == 0]
    facts = [
        (compare, x, limit)
        for x in early
        for compare in (operator.ge, operator.le, operator.ne)
        for limit in range(-2, 8)
        if surely(lambda: compare(x, limit))  # noqa: B023
    ]
    for _ in range(60):
        values = {v: chance.choice([v.hint, chance.randrange(-5, 12)]) for v in scope.variables}
        if not holds(scope, values, 0):
            continue
        # Native code relies on these before a late number has been read and checked.
        assert all(compare(evaluated(x, values), limit) for compare, x, limit in facts), seed
        if holds(scope, values, 1):
            numbers = [*values.values(), *CONSTANTS]
            for function, positions, result in steps:
                numbers.append(function(*(numbers[at] for at in positions)))
                assert evaluated(scope.resolve(result), values) == numbers[-1], seed


def test_what_is_simplified_or_proved_is_true():
    for seed in range(EXAMPLES):
        check(seed)


def test_what_is_known_of_a_late_number_is_checked_at_once_for_an_early_one_that_equals_it():
    scope = Scope()
    early, late = scope.variable(12, "n"), scope.variable(12, "k", is_late=True)
    assert late >= 10 and late == early and early > 9
    assert not holds(scope, {early: 9}, 0)
