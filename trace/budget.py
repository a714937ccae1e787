"""How many captures and compiles a traced function can afford, by what its replays have earned."""

from eagertrace.tracing.explain import Stats

CREDIT = 8  # Captures that may be unpaid before further ones have to be earned.
PAYING_REPLAYS = 32  # Replays that pay for a capture.
RASH_CAPTURES = 4  # So many in a row with no replay use up all the credit, if the graphs are large.
LARGE_GRAPH = 100  # Nodes.
EARNING_CALLS = 16  # Calls of one kind that earn it a capture or a compile without credit.
COMPILE_AFTER = 2  # Replays that earn a later graph its compile time, while there is credit.


class Budget:
    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        self._paid_at = 0  # The count of replays at which all captures will have paid off.
        self._replays_before_streak = 0
        self.streak = 0  # Calls in a row that found no graph.

    @property
    def has_credit(self) -> bool:
        return self._paid_at - self._stats.replays <= (CREDIT - 1) * PAYING_REPLAYS

    @property
    def price_of_compiling(self) -> int:
        """In replays of the graph."""
        return COMPILE_AFTER if self.has_credit else EARNING_CALLS

    def note_miss(self) -> None:
        if self._replays_before_streak != self._stats.replays:
            self.streak, self._replays_before_streak = 0, self._stats.replays
        self.streak += 1

    def use_up(self) -> None:
        self._paid_at = self._stats.replays + CREDIT * PAYING_REPLAYS

    def charge_capture(self, nodes: int, *, has_learnt: bool) -> None:
        """One that has found something to vary is no sign that captures are in vain."""
        full = CREDIT * PAYING_REPLAYS
        unpaid = max(self._paid_at - self._stats.replays, 0) + PAYING_REPLAYS
        is_rash = (
            nodes > LARGE_GRAPH
            and self.streak >= RASH_CAPTURES
            and self._stats.captures
            and not has_learnt
        )
        self._paid_at = self._stats.replays + (full if is_rash else min(unpaid, full))
