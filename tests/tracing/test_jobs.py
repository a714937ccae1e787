"""The jobs of benchmarks/jobs.py follow eager's loss, and settle into one native program."""

import pytest
from compiled import native_programs
from jobs import JOBS, train

import eagertrace as et


@pytest.mark.parametrize(
    ("name", "steps", "captures", "tolerance"),
    [("digits", 60, 2, 1e-3), ("soft_actor_critic", 10, 1, 1e-3), ("burgers", 10, 1, 1e-10)],
)
def test_job_follows_eager(name, steps, captures, tolerance):
    expected, _, _ = train(JOBS[name], lambda step: step, steps)
    losses, _, step = train(JOBS[name], et.trace(strict=True), steps)
    assert losses == pytest.approx(expected, rel=tolerance)
    assert (step.stats.captures, step.stats.replays) == (captures, steps - captures - 1)
    assert native_programs(step) == 1
