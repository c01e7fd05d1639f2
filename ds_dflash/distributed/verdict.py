"""From what each rank last said to whether the job must end, and whose fault that is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ds_dflash.distributed.rendezvous import Member

_BEAT_IN_FLIGHT_S, _CAUSE_PATIENCE_S = 0.5, 5


@dataclass(frozen=True)
class Status:
    """A rank's heartbeat."""

    role: str = "role not yet known"
    activity: str = "starting"
    limit: str | None = None
    """The config key that bounds the activity; None while the rank waits for others."""
    age: float = 0.0
    """Seconds in this activity, by the rank's own clock."""
    beat: int = 0
    stop: bool = False
    figures: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    """How the job ends. The first one proposed holds for all ranks."""

    state: Literal["finished", "stopped", "failed"]
    message: str = ""
    culprit: int | None = None
    lost: bool = False
    """The culprit is dead or out of reach, so it cannot clean up after itself."""
    mistake: bool = False
    """The failure is a ``UserError``."""
    figures: dict[str, Any] = field(default_factory=dict)
    """What a finished job has found, for ``fit``'s result."""


def describe(rank: int, members: Sequence[Member], status: Status) -> str:
    return f"Rank {rank} ({status.role}) on {members[rank].host}"


def judge(
    members: Sequence[Member],
    statuses: Sequence[Status],
    dead: Sequence[int],
    silences: Sequence[float],
    limits: Mapping[str, float],
) -> Outcome | None:
    """``silences`` are the seconds since each rank's heartbeat last changed."""

    def blame(rank: int, fault: str, lost: bool) -> Outcome:
        status = statuses[rank]
        message = f"{describe(rank, members, status)} {fault.format(activity=status.activity)}"
        return Outcome("failed", message, rank, lost)

    def oldest(ranks: Sequence[int]) -> int:
        return max(ranks, key=lambda rank: statuses[rank].age + silences[rank])

    if dead:
        return blame(dead[0], "died while {activity}.", lost=True)
    limit = limits["failure.silence_timeout_s"]
    if silent := [rank for rank, silence in enumerate(silences) if silence > limit]:
        fault = (
            f"has not been heard for {limit:g} s (failure.silence_timeout_s); it was {{activity}}."
        )
        return blame(silent[0], f"{fault} It is paused, dead or cut off.", lost=True)
    working = [rank for rank, status in enumerate(statuses) if status.limit]
    if late := [
        rank for rank in working if statuses[rank].age > limits[statuses[rank].limit or ""]
    ]:
        key = statuses[oldest(late)].limit or ""
        return blame(
            oldest(late), f"is stuck: {{activity}} took over {limits[key]:g} s ({key}).", lost=False
        )
    limit = limits["failure.timeout_s"]
    if not working and min(status.age for status in statuses) > limit:
        fault = f"is stuck {{activity}}, and no rank has moved for {limit:g} s (failure.timeout_s)."
        return blame(oldest(range(len(statuses))), fault, lost=False)
    return None


def judge_broken_link(
    members: Sequence[Member],
    statuses: Sequence[Status],
    silences: Sequence[float],
    report: str,
    age: float,
) -> Outcome | None:
    """A rank made that ``report`` ``age`` seconds ago. If all ranks live, the link itself is at fault."""
    silent = [rank for rank, silence in enumerate(silences) if silence > age - _BEAT_IN_FLIGHT_S]
    if not silent:
        return Outcome("failed", report)
    if age < _CAUSE_PATIENCE_S:
        return None
    status = statuses[silent[0]]
    message = f"{describe(silent[0], members, status)} died or was cut off while {status.activity}.\n{report}"
    return Outcome("failed", message, silent[0], lost=True)
