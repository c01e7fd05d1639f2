"""From the ranks' last heartbeats to whether the job must end, and which rank is at fault."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

_HEARTBEAT_LATENCY_S = 0.5
_WAIT_FOR_CAUSE_S = 5
"""After a link breaks, a silent rank has this long to be heard before it is blamed."""


@dataclass(frozen=True)
class Member:
    """One rank's process."""

    node: int
    """The launcher's number for its host."""
    host: str
    pid: int
    master: str
    """The IP address at which it reaches rank 0."""


@dataclass(frozen=True)
class Status:
    """A rank's heartbeat."""

    role: str = "role not yet known"
    activity: str = "starting"
    timeout_key: str | None = None
    """The config key that limits the activity. None while the rank waits for others."""
    age: float = 0.0
    """Seconds in this activity, by the rank's own clock."""
    beat: int = 0
    """The heartbeat's number, by which a new one is told from the last."""
    stop: int = 0
    """The signal by which the rank has been asked to stop, or 0."""
    usage: dict[str, float] = field(default_factory=dict)
    """The rank's idle time and peak memory."""


@dataclass(frozen=True)
class Outcome:
    """How the job ends. The first one that is proposed holds for all ranks."""

    state: Literal["finished", "stopped", "failed"]
    message: str = ""
    culprit: int | None = None
    """The rank at fault."""
    lost: bool = False
    """The culprit is dead or out of reach, so it cannot clean up after itself."""
    mistake: bool = False
    """The failure is a ``UserError``."""
    terminated: bool = False
    """The stop was by SIGTERM, to any rank."""
    results: dict[str, Any] = field(default_factory=dict)
    """What a finished job has measured, as fields of ``fit``'s result."""


class Stopped(Exception):
    """Ends a job that was asked to stop, from within a phase. The text is for the user."""


def describe(rank: int, members: Sequence[Member], status: Status) -> str:
    return f"Rank {rank} ({status.role}) on {members[rank].host}"


def judge(
    members: Sequence[Member],
    statuses: Sequence[Status],
    dead: Sequence[int],
    silences: Sequence[float],
    timeouts: Mapping[str, float],
) -> Outcome | None:
    """The failure, if a rank is dead, silent or stuck.

    ``silences`` are the seconds since each rank's last heartbeat. ``timeouts`` are by config key.
    """

    def blame(rank: int, fault: str, lost: bool) -> Outcome:
        status = statuses[rank]
        message = f"{describe(rank, members, status)} {fault.format(activity=status.activity)}"
        return Outcome("failed", message, rank, lost)

    def longest_in_activity(ranks: Sequence[int]) -> int:
        return max(ranks, key=lambda rank: statuses[rank].age + silences[rank])

    if dead:
        return blame(dead[0], "died while {activity}.", lost=True)

    timeout = timeouts["failure.silence_timeout_s"]
    silent = [rank for rank, silence in enumerate(silences) if silence > timeout]
    if silent:
        fault = (
            f"has not been heard for {timeout:g} s (failure.silence_timeout_s); "
            "it was {activity}. It is paused, dead or cut off."
        )
        return blame(silent[0], fault, lost=True)

    keys = {rank: status.timeout_key for rank, status in enumerate(statuses) if status.timeout_key}
    late = [rank for rank, key in keys.items() if statuses[rank].age > timeouts[key]]
    if late:
        rank = longest_in_activity(late)
        fault = f"is stuck: {{activity}} took over {timeouts[keys[rank]]:g} s ({keys[rank]})."
        return blame(rank, fault, lost=False)

    timeout = timeouts["failure.timeout_s"]
    all_are_waiting = not keys
    if all_are_waiting and min(status.age for status in statuses) > timeout:
        fault = (
            f"is stuck {{activity}}, and no rank has moved for {timeout:g} s (failure.timeout_s)."
        )
        return blame(longest_in_activity(range(len(statuses))), fault, lost=False)
    return None


def judge_broken_link(
    members: Sequence[Member],
    statuses: Sequence[Status],
    silences: Sequence[float],
    report: str,
    age: float,
) -> Outcome | None:
    """The failure behind a rank's ``report``, ``age`` seconds ago, that a link has broken.

    If all ranks have been heard since, the link itself is at fault. None means it is too early.
    """
    silent = [rank for rank, silence in enumerate(silences) if silence > age - _HEARTBEAT_LATENCY_S]
    if not silent:
        return Outcome("failed", report)
    if age < _WAIT_FOR_CAUSE_S:
        return None
    status = statuses[silent[0]]
    culprit = describe(silent[0], members, status)
    message = f"{culprit} died or was cut off while {status.activity}.\n{report}"
    return Outcome("failed", message, silent[0], lost=True)
