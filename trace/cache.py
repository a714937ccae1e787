"""The graphs of one traced function, and the choice on each call: replay, capture or run eagerly.

Every choice goes by counts of calls and never by the clock, so that runs repeat exactly.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch.compiler import is_dynamo_compiling

from eagertrace.graph.autodiff.limits import OUTSIDE
from eagertrace.graph.ir.graph import Graph
from eagertrace.graph.passes.pipeline import Passes
from eagertrace.graph.variants import ByKind, Variants
from eagertrace.ops.private.torch_checkpoints import is_checkpointing, is_recomputing
from eagertrace.ops.private.torch_modes import FX, IS_FX_TRACING, is_transformed
from eagertrace.ops.symbolic import active_recorder
from eagertrace.tracing.budget import EARNING_CALLS, Budget
from eagertrace.tracing.entry import Entry
from eagertrace.tracing.explain import Reporter, Stats, message
from eagertrace.tracing.guards.binding import MISS
from eagertrace.tracing.record.checkpoints import NotingSaves
from eagertrace.tracing.record.ignored import ignored
from eagertrace.tracing.record.recorder import Recorder
from eagertrace.tracing.record.recording import finish
from eagertrace.tracing.replaced import ReplacedWeights
from eagertrace.tracing.watch.arguments import signature
from eagertrace.tracing.watch.lessons import Lessons
from eagertrace.tracing.watch.listener import Obstacle
from eagertrace.tracing.watch.named_sizes import Dynamic

MAX_KINDS = 256  # Kinds of call that are remembered; the one unused for longest goes first.
MAX_GRAPHS = 64
MAX_HOT = 3  # The graphs used last, which are tried before a call is looked up.
LEADING_CALLS = 4  # In a row, after which a graph is the first of those.
MAX_VARIANTS = 8  # Graphs recorded with the same sizes and numbers, which are tried in turn.
SETTLING_CALLS = 3  # Captures in a row that may be wasted before giving up on a kind of call.
MAX_WAIT = 50_000  # Calls between two attempts after giving up.
DEAR_ATTEMPT = 500  # Nodes. One that records more before its obstacle is repeated more rarely.
HOPELESS_CALLS = 32  # After so many eager calls in a row, most calls skip even the lookup.
MAX_SKIP = 1023  # It takes some 40,000 eager calls in a row to come to that.

_disabled: list[None] = []


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """Run every traced function eagerly, in all threads, until the block ends."""
    _disabled.append(None)
    try:
        yield
    finally:
        _disabled.pop()


class Attempts:
    """How the captures for some calls have gone."""

    def __init__(self) -> None:
        self.calls = 0  # That found no graph, since the last capture.
        self.price = EARNING_CALLS  # Doubles with each capture that it earns.
        self.wasted = 0  # Captures since one of them last led to a replay.
        self.wait = 0  # Calls to go before the next attempt.

    def give_up(self, nodes: int = 0) -> None:
        """`nodes` were recorded in vain."""
        self.wait = min(3 ** min(self.wasted, 10) * (1 + nodes // DEAR_ATTEMPT), MAX_WAIT)


class Bucket(Variants[Entry]):
    """The graphs for one kind of call: the same classes, dtypes and ranks of arguments.

    `numbers`, here and below, is a key for one call's sizes and plain values. See `signature`.
    """

    def __init__(self) -> None:
        super().__init__(MAX_GRAPHS)
        self.obstacles = Attempts()  # An obstacle seldom depends on sizes and numbers.
        self._attempts = ByKind[Attempts](MAX_KINDS)

    def attempts(self, numbers: Hashable) -> Attempts:
        return self._attempts.get(numbers, Attempts)

    def candidates(self, numbers: Hashable) -> list[Entry]:
        """First those recorded with these numbers, then the general ones. The latest lead."""
        own = [entry for entry in self.entries if entry.numbers == numbers]
        general = [each for each in self.entries if each.is_general and each.numbers != numbers]
        return [*general, *own][::-1]


class GraphCache:
    """Every call of a traced function comes to `call`, which tries entries until one replays.

    `call` tries the few hot ones. `_miss` looks up the others, and then captures or runs eagerly.
    `parts/caches.py` overrides `_eager` and the small methods that follow it.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        strict: bool,
        passes: Passes,
        dynamic: Dynamic | None,
        graph_class: type[Graph],
    ) -> None:
        self.graph_class = graph_class  # The public one lies above, since it runs through a cache.
        self.function, self.passes, self.dynamic = function, passes, dynamic
        self.stats, self.reporter = Stats(), Reporter(name, strict)
        self.latest: Entry | None = None
        self._hot: tuple[Entry, ...] = ()  # Tried first. There is nothing more to count for them.
        self._in_a_row = 0  # Calls that the latest graph has served, until it is tried first.
        self._buckets = ByKind[Bucket](MAX_KINDS)
        self._lessons = Lessons(dynamic)
        self._replaced = ReplacedWeights()
        self._budget = Budget(self.stats)
        self._has_told_of_changes = False
        self._skip = 0  # Calls to run eagerly without a look.
        self._last_attempts: Attempts | None = None
        self.rest = 0  # Calls to run as if it were not traced.

    def sibling(self, function: Callable[..., Any]) -> GraphCache:
        """A cache for another way into the same code. It shares counters, reporter and budget."""
        name, strict = self.reporter.name, self.reporter.strict
        other = type(self)(function, name, strict, self.passes, self.dynamic, self.graph_class)
        other.stats, other.reporter, other._budget = self.stats, self.reporter, self._budget
        return other

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_dynamo_compiling() or FX[IS_FX_TRACING] or (tried := self._first_to_try()) is None:
            return self.function(*args, **kwargs)
        if self._skip > 0:  # Threads may count it down past 0.
            self._skip -= 1
            return self._eager(args, kwargs)
        for entry in tried:
            result = entry.binding.replay(entry.run, args, kwargs)
            if result is not MISS:
                entry.hits += 1
                self.stats.replays += 1
                if self.latest is not entry or entry is not tried[0]:
                    self._use(entry)
                return result
        return self._miss(tried, args, kwargs)

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Make a call just to get its graph."""
        kind, numbers = signature(args, kwargs)
        self._capture(self._buckets.get((kind, False), Bucket), numbers, args, kwargs)

    @ignored
    def _first_to_try(self) -> tuple[Entry, ...] | None:
        """None if the call has to run as if it were not traced."""
        if self.rest > 0:
            self.rest -= 1
        elif not _disabled and not is_transformed():
            return self._hot
        elif active_recorder() is not None:
            return None  # Its ops become part of the outer function's graph.
        elif not _disabled and is_checkpointing():
            return ()
        elif not _disabled:
            self.reporter.give_up(_TRANSFORMED)
        self.stats.eager_calls += 1
        return None

    def _miss(self, tried: tuple[Entry, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._buckets and os.environ.get("EAGERTRACE_DISABLE", "0") not in ("", "0"):
            self.stats.eager_calls += 1
            return self.function(*args, **kwargs)
        kind, numbers = signature(args, kwargs)
        is_checkpointed = not tried and is_checkpointing()
        is_recomputation = is_checkpointed and is_recomputing()
        bucket = self._buckets.get((kind, is_checkpointed), Bucket)
        for entry in bucket.candidates(numbers):
            if entry not in tried and (entry.may_recompute or not is_recomputation):
                entry.failure = entry.binding.failed_condition = None
                result = entry.binding.replay(entry.run, args, kwargs)
                if result is not MISS:
                    self._hit(bucket, entry)
                    return result
        if is_recomputation:
            return self._recompute(args, kwargs)
        if tried and not self.reporter.strict and (branch := tried[0].new_branch()):
            self.reporter.tell(message(self.reporter.name, branch, "ran eagerly once"))
            self.stats.eager_calls += 1
            return self.function(*args, **kwargs)
        self._budget.note_miss()
        if self._may_capture(bucket, numbers, args, kwargs):
            return self._capture(bucket, numbers, args, kwargs)
        self._pause(self._calls_to_skip())
        return self._eager(args, kwargs)

    def _calls_to_skip(self) -> int:
        return min(max(self._budget.streak - HOPELESS_CALLS, 0) ** 2 // 16, MAX_SKIP)

    def _hit(self, bucket: Bucket, entry: Entry) -> None:
        self.stats.replays += 1
        entry.hits += 1
        if entry.hits == 1:
            for attempts in (bucket.obstacles, bucket.attempts(entry.numbers)):
                attempts.wasted = attempts.wait = 0
            self._replaced.collect()
        if not entry.has_earned and entry.hits >= self._budget.price_of_compiling:
            entry.has_earned = True
            entry.replay.set_compiled(True)
        self._use(entry)

    def _use(self, entry: Entry) -> None:
        """An epoch's short last batch must not put a general graph before the one for its size."""
        self._in_a_row = self._in_a_row + 1 if self.latest is entry else 1
        self.latest = entry
        if entry.has_earned and not entry.is_checkpointed:
            # A graph with checks may have run to its end before it turns a call down.
            others = [x for x in self._hot if x.hits > x.failures * EARNING_CALLS]
            first = others[:1] if self._in_a_row < LEADING_CALLS else []
            self._hot = tuple(dict.fromkeys([*first, entry, *others]))[:MAX_HOT]

    def _eager(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.stats.eager_calls += 1
        return self.function(*args, **kwargs)

    def _recompute(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A checkpoint mostly cuts this call short, so it is neither recorded nor counted."""
        return self.function(*args, **kwargs)

    def _pause(self, calls: int) -> None:
        self.rest = calls

    def _record(self, recorder: Recorder) -> Any:
        return recorder.run()

    def _give_up(self, obstacle: Obstacle) -> None:
        self.reporter.give_up(obstacle)

    def _may_capture(
        self, bucket: Bucket, numbers: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bool:
        attempts = bucket.attempts(numbers)
        # The calls that were skipped between two of one kind are taken to have been of that kind.
        skipped = self._calls_to_skip() if attempts is self._last_attempts else 0
        attempts.calls += 1 + skipped
        self._last_attempts = attempts
        if not self.reporter.strict:
            for each in (bucket.obstacles, attempts):
                if each.wait:
                    each.wait -= 1
                    return False
        if refusal := next(filter(None, (x.replay.refusal for x in bucket.entries)), None):
            self._give_up(Obstacle(f"it runs inside a checkpoint, and {refusal.reason}", OUTSIDE))
            return False
        own = [entry for entry in bucket.entries if entry.numbers == numbers]
        if attempts.wasted >= SETTLING_CALLS and own and not own[-1].hits:
            obstacle = own[-1].why_none_serves(self._differences(own, args, kwargs))
            # Trying a graph can cost most of a call, so those that mostly fail are dropped.
            self._drop([entry for entry in own if entry.hits <= entry.failures])
            attempts.give_up()
            self._give_up(obstacle)
            return False
        if not self.reporter.strict and self._gives_up_on_loops(bucket, args, kwargs):
            return False
        if self._budget.has_credit:
            return True
        if self.reporter.strict and (
            self._budget.streak < HOPELESS_CALLS or not self.stats.captures
        ):
            return True
        if attempts.calls >= attempts.price:
            attempts.price = min(2 * attempts.price, MAX_WAIT)
            return True
        if self.stats.captures and not self._has_told_of_changes:
            self._has_told_of_changes = not self.reporter.strict
            self._give_up(self._too_many_kinds(bucket, args, kwargs))
        return False

    def _gives_up_on_loops(
        self, bucket: Bucket, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bool:
        """A recording for each length costs more than replaying the body, as a part, loses."""
        values_vary = self._lessons.values_vary
        failing = [x for x in bucket.entries if x.mostly_misses(values_vary=values_vary)]
        loops = [entry for entry in failing if entry.is_unrolled]
        if loops:
            self._give_up(loops[-1].why_none_serves(self._differences(loops[-1:], args, kwargs)))
            self._drop(loops)
            self._budget.use_up()
            self._has_told_of_changes = True
        return bool(loops)

    def _too_many_kinds(
        self, bucket: Bucket, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Obstacle:
        differences = self._differences(bucket.entries[-1:], args, kwargs)
        if bucket.entries and bucket.entries[-1].binding.failed_condition is not None:
            return bucket.entries[-1].why_none_serves(differences)
        latest = "; ".join(differences[:3]) or "another model"
        advice = f"Most recently: {latest}. A kind of call that keeps coming is still traced."
        line = bucket.entries[-1].failed_line if bucket.entries else None
        return Obstacle("its calls differ too often for more graphs to pay", advice, line)

    def _differences(
        self, entries: list[Entry], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[str]:
        """How this call differs from the nearest graph's."""
        entries = entries[-MAX_VARIANTS:] or ([self.latest] if self.latest else [])
        found = [
            entry.binding.differences(args, kwargs) or entry.why_it_failed()
            for entry in entries[::-1]
        ]
        return min(found, key=len, default=[])

    def _capture(
        self, bucket: Bucket, numbers: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        differences = self._differences(bucket.entries, args, kwargs)
        lessons = self._lessons
        known = lessons.count
        if any(entry.may_have_met_other_values for entry in bucket.candidates(numbers)):
            lessons.expect_other_values()
        graph = self.graph_class(self.reporter.name)
        recorder = Recorder(graph, (self.function, args, kwargs), lessons, guards=True)
        with contextlib.closing(recorder):
            with NotingSaves(recorder) if is_checkpointing() else contextlib.nullcontext():
                result = self._record(recorder)
            lessons_used = lessons.count  # Finishing may learn more, too late for this graph.
            untracked = recorder.variables.tracked.original(result)
            recording = finish(recorder, result, standalone=False)
            result = untracked
            obstacle = recorder.watch.obstacle
            nodes = len(recorder.tape.nodes)
            self._budget.charge_capture(nodes, has_learnt=lessons.count > known)
        if recording is None:
            assert obstacle is not None
            self._meet(bucket.obstacles, obstacle, nodes)
            return result
        attempts = bucket.attempts(numbers)
        attempts.calls = 0
        if lessons.count == known:
            attempts.wasted += 1
        entry = Entry(recording, self.reporter, self.passes, numbers, lessons_used)
        self._keep(bucket, entry, differences)
        if entry.replay.captured.lineage.unedited is None:
            return result
        edited = self._replay_edited(entry, args, kwargs)
        return result if edited is MISS else edited

    def _meet(self, attempts: Attempts, obstacle: Obstacle, nodes: int) -> None:
        self.stats.eager_calls += 1
        attempts.wasted += 1
        if obstacle.may_settle and attempts.wasted < SETTLING_CALLS:
            self.reporter.tell(message(self.reporter.name, obstacle, "ran eagerly once"))
        else:
            attempts.give_up(nodes)
            self._give_up(obstacle)

    def _replay_edited(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The call that was recorded ran without the user's passes. If it is safe, repeat it."""
        graph, result = entry.replay.captured, MISS
        if not entry.binding.has_effects and not any(node.has_outside_effects for node in graph):
            result = entry.binding.replay(entry.run, args, kwargs)
        if result is MISS:
            self.reporter.warn(_UNEDITED, "ran once without your passes")
        return result

    def _keep(self, bucket: Bucket, entry: Entry, differences: list[str]) -> None:
        # The first graph is likely to be replayed, and so is one that has just been made general.
        has_learnt = self.latest is not None and entry.lessons_used > self.latest.lessons_used
        is_made_general = entry.is_general and (bool(self.dynamic) or has_learnt)
        is_promising = self.latest is None or is_made_general
        is_doubtful = entry.reads_floats or (entry.is_unrolled and bool(entry.checks))
        entry.replay.set_compiled(is_promising and not is_doubtful)
        if self.latest is not None and not self.latest.hits:
            self.latest.replay.set_compiled(False)  # That call was not typical after all.
        own = [each for each in bucket.entries if each.numbers == entry.numbers]
        unused = [each for each in bucket.entries if not each.hits]
        outdated = [each for each in unused if each.lessons_used < entry.lessons_used]
        for each in outdated:  # They have had no chance.
            bucket.attempts(each.numbers).wasted = 0
        orphans = self._replaced.orphans(self.entries)
        self._drop([*_in_the_way(own, MAX_VARIANTS), *outdated, *orphans])
        self._drop(_in_the_way(self.entries, MAX_GRAPHS))
        bucket.add(entry)
        if self.stats.captures:
            self.reporter.traced_again(len(self.entries), differences)
        self.stats.captures += 1
        self.latest = entry
        entry.binding.when_obsolete(functools.partial(self._forget, entry))

    def _drop(self, entries: list[Entry]) -> None:
        if entries:
            for bucket in self._buckets.values():
                bucket.drop(entries)
        self._hot = tuple(each for each in self._hot if each not in entries)

    @ignored
    def _forget(self, entry: Entry, _: object) -> None:
        """The model that this graph served has died, and its weights should go with it."""
        self._drop([entry])
        self._replaced.has_garbage = True
        if self.latest is entry:
            self.latest = None

    @property
    def entries(self) -> list[Entry]:
        """From the kind of call that was used longest ago to the latest."""
        return [entry for bucket in self._buckets.values() for entry in bucket.entries]


def _in_the_way(entries: list[Entry], limit: int) -> list[Entry]:
    """The first few, without which there is room for one more."""
    return entries[: 1 - limit]


_UNEDITED = Obstacle(
    "the call that is recorded runs eagerly, and this one has effects that must not happen twice",
    "Its replays have them applied.",
)
_TRANSFORMED = Obstacle(
    "it is called under a function transform, a mode, a tracer or saved-tensor hooks",
    "Those need to see each op. Calls outside them are still replayed.",
)
