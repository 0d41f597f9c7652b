"""A series as a plot: each job's verdict, and how well its outputs agree, in the order of the jobs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nodewise.workers.jobs import Job

CEILING_DB = 160.0  # Beyond float32's last bit. A greater agreement is drawn here, and so is one below its negative.


@dataclass(frozen=True)
class Point:
    job: Job
    x: float  # In per cent of the plot, as is y.
    y: float | None


@dataclass(frozen=True)
class Trend:
    points: list[Point]
    ticks: list[tuple[str, float]]
    baseline_y: float | None


def trend(jobs: Sequence[Job], baseline: Job | None) -> Trend:
    """`jobs` come oldest first."""

    def level(job: Job | None) -> float | None:
        return None if job is None or job.loss_db is None else max(min(job.loss_db, CEILING_DB), -CEILING_DB)

    levels = [found for found in map(level, (*jobs, baseline)) if found is not None] or [0.0]
    step = next(step for step in (1, 2, 5, 10, 20, 40, 80) if max(levels) - min(levels) <= 4 * step)
    low = step * math.floor(min(levels) / step)
    high = max(step * math.ceil(max(levels) / step), low + step)

    def height(decibels: float) -> float:
        return round(100 * (high - decibels) / (high - low), 2)

    def y(job: Job | None) -> float | None:
        return None if (found := level(job)) is None else height(found)

    points = [Point(job, round(100 * (place + 0.5) / len(jobs), 2), y(job)) for place, job in enumerate(jobs)]
    ticks = [(f"{'≥ ' * (tick == CEILING_DB)}{tick} dB", height(tick)) for tick in range(low, high + 1, step)]
    return Trend(points, ticks, y(baseline))
