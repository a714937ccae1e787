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

from eagertrace.graph.ir.nodes import Node
from eagertrace.graph.ir.printer import location, printable
from eagertrace.graph.passes.pipeline import Passes, built_in, edit
from eagertrace.graph.runtime.plans import Options
from eagertrace.graph.runtime.replay import Replay
from eagertrace.ops.checks import CheckFailed, check_shape
from eagertrace.ops.private.torch_modes import FX, IS_FX_TRACING, is_transformed
from eagertrace.ops.symbolic import active_recorder
from eagertrace.tracing.budget import EARNING_CALLS, Budget
from eagertrace.tracing.explain import Stats, Story, message
from eagertrace.tracing.graph import Graph
from eagertrace.tracing.guards.binding import MISS
from eagertrace.tracing.guards.plan import Lessons
from eagertrace.tracing.record.joint import differentiate
from eagertrace.tracing.record.recorder import Recorder, ignored
from eagertrace.tracing.record.recording import Recording, finish
from eagertrace.tracing.watch.arguments import signature
from eagertrace.tracing.watch.listener import Obstacle

MAX_BUCKETS = 256  # Kinds of call that are remembered; the one unused for longest goes first.
MAX_GRAPHS = 64
MAX_VARIANTS = 8  # Graphs for one kind of call, which are tried in turn.
SETTLING_CALLS = 3  # Captures in a row that may be wasted before giving up on a kind of call.
MAX_WAIT = 50_000  # Calls between two attempts after giving up.
HOPELESS_CALLS = 32  # After so many eager calls in a row, most calls skip even the lookup.
MAX_SKIP = 15

_disabled: list[None] = []


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """Run every traced function eagerly, in all threads, until the block ends."""
    _disabled.append(None)
    try:
        yield
    finally:
        _disabled.pop()


class Entry:
    """One graph, with the guards that say which calls it serves."""

    def __init__(self, recording: Recording, story: Story, passes: Passes) -> None:
        self.binding = recording.binding
        self.hits = self.failures = 0
        self.has_earned = False  # Its compile time.
        self.failure: tuple[type, str] | None = None  # Of the latest replay that failed.
        self.story = story
        self.plan = Replay(
            edit(recording.graph, passes),
            Options(built_in(passes), self._failed, recording.unversioned),
            faulted=self._faulted,
            differentiable=recording.differentiable,
            differentiate=differentiate,
            adapt=recording.casts.lifted if recording.casts else None,
        )
        self.run = recording.around(self.plan.run)

    def _failed(self, error: Exception) -> None:
        self.failures += 1
        self.failure = type(error), str(error)

    def why_it_failed(self) -> list[str]:
        """The error of the latest replay. Native code cannot tell which of its checks failed."""
        if self.failure is None:
            return []
        error, text = self.failure
        sources = (node.source for node in self.plan.captured if node.op.guards and node.source)
        places = list(dict.fromkeys(printable(location(source)) for source in sources))
        if not issubclass(error, CheckFailed) or not places:
            return [text]
        return [f"{text} (read at {' or '.join(places[:3])}{' or later' * (len(places) > 3)})"]

    def _faulted(self, error: Exception) -> None:
        obstacle = Obstacle(f"compiling it failed with {error!r}", "This is a bug in eagertrace.")
        self.story.give_up(obstacle, "is replayed as recorded")


class Bucket:
    """What is known of the calls with one signature."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.calls = 0  # That found no graph, since the last capture.
        self.price = EARNING_CALLS  # Doubles with each capture that it earns.
        self.wasted = 0  # Captures since one of them last led to a replay.
        self.wait = 0  # Calls to go before the next attempt.


class GraphCache:
    def __init__(
        self, function: Callable[..., Any], name: str, strict: bool, passes: Passes
    ) -> None:
        self.function, self.passes = function, passes
        self.stats, self.story = Stats(), Story(name, strict)
        self.latest: Entry | None = None
        self._hot: Entry | None = None  # The latest, if there is nothing more to count for it.
        self._buckets: dict[Hashable, Bucket] = {}
        self._lessons = Lessons()
        self._budget = Budget(self.stats)
        self._skip = 0  # Calls to run eagerly without a look.

    def sibling(self, function: Callable[..., Any]) -> GraphCache:
        """A cache for another way into the same code, with the same counters, story and budget."""
        other = GraphCache(function, self.story.name, self.story.strict, self.passes)
        other.stats, other.story, other._budget = self.stats, self.story, self._budget
        return other

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_dynamo_compiling() or FX[IS_FX_TRACING] or self._must_run_plainly():
            return self.function(*args, **kwargs)
        entry = self._hot
        if entry is not None:
            result = entry.binding.replay(entry.run, args, kwargs)
            if result is not MISS:
                entry.hits += 1
                self.stats.replays += 1
                return result
        return self._miss(entry, args, kwargs)

    @ignored
    def _must_run_plainly(self) -> bool:
        if self._skip:
            self._skip -= 1
        elif not _disabled and not is_transformed():
            return False
        elif active_recorder() is not None:
            return True  # Its ops become part of the outer function's graph.
        elif not _disabled:
            self.story.give_up(_TRANSFORMED)
        self.stats.eager_calls += 1
        return True

    def _miss(self, tried: Entry | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._buckets and os.environ.get("EAGERTRACE_DISABLE", "0") not in ("", "0"):
            return self._eager(args, kwargs)
        bucket = self._bucket(signature(args, kwargs))
        for entry in bucket.entries[::-1]:
            if entry is not tried:
                entry.failure = None
                result = entry.binding.replay(entry.run, args, kwargs)
                if result is not MISS:
                    self._hit(bucket, entry)
                    return result
        bucket.calls += 1
        self._budget.note_miss()
        if self._may_capture(bucket, args, kwargs):
            return self._capture(bucket, args, kwargs)
        self._skip = min(self._budget.streak // HOPELESS_CALLS, MAX_SKIP)
        return self._eager(args, kwargs)

    def _bucket(self, key: Hashable) -> Bucket:
        known = self._buckets.pop(key, None)
        bucket = self._buckets[key] = known or Bucket()
        if len(self._buckets) > MAX_BUCKETS:
            self._buckets.pop(next(iter(self._buckets)), None)
        return bucket

    def _hit(self, bucket: Bucket, entry: Entry) -> None:
        self.stats.replays += 1
        entry.hits += 1
        if entry.hits == 1:
            bucket.wasted = bucket.wait = 0
        if not entry.has_earned and entry.hits >= self._budget.price_of_compiling:
            entry.has_earned = True
            entry.plan.set_compiled(True)
        self.latest = entry
        self._hot = entry if entry.has_earned else None

    def _eager(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.stats.eager_calls += 1
        return self.function(*args, **kwargs)

    def _may_capture(self, bucket: Bucket, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if bucket.wait and not self.story.strict:
            bucket.wait -= 1
            return False
        if bucket.wasted >= SETTLING_CALLS and bucket.entries and not bucket.entries[-1].hits:
            obstacle = _keeps_changing(self._differences(bucket, args, kwargs), bucket.entries[-1])
            # Trying a graph can cost most of a call, so those that mostly fail are dropped.
            bucket.entries = [entry for entry in bucket.entries if entry.hits > entry.failures]
            self._hot = None
            self._give_up(bucket, obstacle)
            return False
        if self._budget.has_credit:
            return True
        if self.story.strict and (self._budget.streak < HOPELESS_CALLS or not self.stats.captures):
            return True
        if bucket.calls >= bucket.price:
            bucket.price = min(2 * bucket.price, MAX_WAIT)
            return True
        if self.stats.captures and not self.story.has_warned(_CHANGING_CALLS):
            latest = "; ".join(self._differences(bucket, args, kwargs)[:3]) or "another model"
            advice = (
                f"Most recently: {latest}. A kind of call that keeps coming is still traced. "
                "Pass numbers that change as tensors, and pad to a few shapes."
            )
            self.story.give_up(Obstacle(_CHANGING_CALLS, advice))
        return False

    def _give_up(self, bucket: Bucket, obstacle: Obstacle) -> None:
        bucket.wait = min(3 ** min(bucket.wasted, 10), MAX_WAIT)
        self.story.give_up(obstacle)

    def _differences(
        self, bucket: Bucket, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[str]:
        """How this call differs from the nearest graph's."""
        entries = bucket.entries or ([self.latest] if self.latest else [])
        found = [
            entry.binding.differences(args, kwargs) or entry.why_it_failed()
            for entry in entries[::-1]
        ]
        return min(found, key=len, default=[])

    def _capture(self, bucket: Bucket, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        differences, call = self._differences(bucket, args, kwargs), (self.function, args, kwargs)
        recorder = Recorder(Graph(self.story.name), call, self._lessons, guards=True)
        with contextlib.closing(recorder):
            result = recorder.run()
            recording = finish(recorder, result, standalone=False)
            obstacle = recorder.watch.obstacle
            self._budget.charge_capture(len(recorder.tape.nodes))
        bucket.calls, bucket.wasted = 0, bucket.wasted + 1
        if recording is None:
            self.stats.eager_calls += 1
            assert obstacle is not None
            if obstacle.may_settle and bucket.wasted < SETTLING_CALLS:
                self.story.tell(message(self.story.name, obstacle, "ran eagerly once"))
            else:
                self._give_up(bucket, obstacle)
            return result
        self._keep(bucket, entry := Entry(recording, self.story, self.passes), differences)
        if entry.plan.captured.lineage.unedited is None:
            return result
        edited = self._replay_edited(entry, args, kwargs)
        return result if edited is MISS else edited

    def _replay_edited(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The call that was recorded ran without the user's passes. If it is safe, repeat it."""
        graph, result = entry.plan.captured, MISS
        if not entry.binding.has_effects and not any(node.has_outside_effects for node in graph):
            result = entry.binding.replay(entry.run, args, kwargs)
        if result is MISS:
            self.story.warn(_UNEDITED, "ran once without your passes")
        return result

    def _keep(self, bucket: Bucket, entry: Entry, differences: list[str]) -> None:
        # A float that Python has read is seldom the same again, so such a graph must prove itself.
        reads_floats = any(type(each.args.get("expected")) is float for each in _checks(entry))
        entry.plan.set_compiled(self.latest is None and not reads_floats)
        if self.latest is not None and not self.latest.hits:
            self.latest.plan.set_compiled(False)  # The first call was not typical after all.
        bucket.entries = [*bucket.entries[1 - MAX_VARIANTS :], entry]
        buckets = list(self._buckets.values())
        excess = sum(len(each.entries) for each in buckets) - MAX_GRAPHS
        for oldest in buckets:
            while excess > 0 and oldest.entries:
                oldest.entries, excess = oldest.entries[1:], excess - 1
        if self.latest is not None:
            self.story.traced_again(self.graph_count(), differences)
        self.stats.captures += 1
        self.latest, self._hot = entry, None
        entry.binding.when_obsolete(functools.partial(self._forget, bucket, entry))

    @ignored
    def _forget(self, bucket: Bucket, entry: Entry, _: object) -> None:
        """The model that this graph served has died, and its weights should go with it."""
        bucket.entries = [each for each in bucket.entries if each is not entry]
        if self.latest is entry:
            self.latest = self._hot = None

    def graph_count(self) -> int:
        return sum(len(bucket.entries) for bucket in list(self._buckets.values()))


_CHANGING_CALLS = "its calls differ too often for more graphs to pay"
_UNEDITED = Obstacle(
    "the call that is recorded runs eagerly, and this one has effects that must not happen twice",
    "Its replays have them applied.",
)
_TRANSFORMED = Obstacle(
    "it is called under a function transform, a mode, a tracer or saved-tensor hooks",
    "Those need to see each op. Calls outside them are still replayed.",
)


def _keeps_changing(differences: list[str], entry: Entry) -> Obstacle:
    latest = "; ".join(differences[:3])
    if entry.failure is None:
        advice = f"Most recently: {latest}. Keep a number that changes in a tensor."
        return Obstacle("what it reads keeps changing", advice, _first_line(entry))
    checks = _checks(entry)
    if not issubclass(entry.failure[0], CheckFailed) or not checks:
        return Obstacle(
            f"its replay raises {entry.failure[0].__name__}",
            f"{latest}. This is a bug in eagertrace.",
            _first_line(entry),
        )
    named = (each for each in checks if f"was {[*each.args.values()][1]!r:.60} when" in latest)
    check = next(named, checks[-1])
    if check.op is check_shape:
        reason = "it makes a tensor whose shape depends on values, and differs on each call"
        advice = "Keep the shape fixed, with torch.where or by multiplying with the mask."
    elif check.inputs[0].name.endswith("['step']"):
        reason = "its optimizer reads its step count into Python"
        advice = "Use SGD, Adam, AdamW or RMSprop, or call step() after the traced function."
    else:
        reason = "Python reads a value from a tensor that differs on each call"
        advice = "Keep it a tensor, or only return it as it is: `return loss.item()` is replayed."
    return Obstacle(reason, f"Most recently, {latest}. {advice}", check.source)


def _checks(entry: Entry) -> list[Node]:
    return [node for node in entry.plan.captured if node.op.guards]


def _first_line(entry: Entry) -> tuple[str, int] | None:
    return next((node.source for node in entry.plan.captured), None)
