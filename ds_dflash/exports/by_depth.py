"""Accepted lengths by depth, in words and as a plot."""

import io
from collections.abc import Sequence
from itertools import combinations
from typing import Any, TypedDict

PLOT = "accepted_length_by_depth.svg"
"""The plot's file in an export, and in MLflow."""
_CLEAR_FALL = 0.9
"""A deeper range's accepted length has clearly fallen only below this share of a shallower's."""


class DepthFigures(TypedDict):
    """What was measured of the rounds whose anchors lie in one range of depth."""

    first_depth: int
    last_depth: int
    deepest: int
    """The greatest depth at which one of the rounds began."""
    requests: int
    rounds: int
    accepted_length: float
    accepted_length_interval: list[float]


def describe_range(figures: DepthFigures) -> str:
    return f"{figures['first_depth']:,} to {figures['last_depth']:,}"


def describe_reach(by_depth: Sequence[DepthFigures]) -> str:
    """Say how deep the drafter was measured."""
    return (
        f"The drafter was measured up to {by_depth[-1]['deepest']:,} tokens deep, counting the "
        "prompt and the response so far. Deeper than that it is unmeasured, and may accept fewer "
        "tokens: `ds-dflash eval --depth N` measures it there."
    )


def fall_notes(by_depth: Sequence[DepthFigures]) -> list[str]:
    """Point out the largest fall with depth that the intervals do not explain, if there is one."""
    falls = [
        (deep["accepted_length"] / shallow["accepted_length"], shallow, deep)
        for shallow, deep in combinations(by_depth, 2)
        if deep["accepted_length_interval"][1] < shallow["accepted_length_interval"][0]
    ]
    if not falls:
        return []
    share, shallow, deep = min(falls, key=lambda fall: fall[0])
    if share >= _CLEAR_FALL:
        return []
    return [
        f"The accepted length falls with depth, by {1 - share:.0%}: from "
        f"{shallow['accepted_length']:.2f} at {describe_range(shallow)} tokens to "
        f"{deep['accepted_length']:.2f} at {describe_range(deep)}. Train on conversations that "
        "deep, or with a drafter.sliding_window that the training data fills."
    ]


def depth_plot(by_depth: Sequence[DepthFigures]) -> bytes | None:
    """Draw the accepted lengths and their intervals as an SVG file. One range gets no plot.

    The same figures give the same bytes, so exporting again changes nothing.
    """
    if len(by_depth) < 2:
        return None
    from matplotlib import rc_context

    file = io.BytesIO()
    with rc_context({"svg.hashsalt": PLOT}):
        _figure(by_depth).savefig(file, format="svg", metadata={"Date": None})
    return file.getvalue()


def _figure(by_depth: Sequence[DepthFigures]) -> Any:
    from matplotlib.figure import Figure

    labels = [f"{each['first_depth']:,}-\n{each['last_depth']:,}" for each in by_depth]
    lengths = [each["accepted_length"] for each in by_depth]
    lows, highs = zip(*(each["accepted_length_interval"] for each in by_depth), strict=True)
    figure = Figure(figsize=(max(6, 0.9 * len(labels)), 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(labels, lengths, marker="o")
    axes.vlines(labels, lows, highs, alpha=0.5)
    for place, length in enumerate(lengths):
        axes.annotate(f"{length:.2f}", (place, length), (5, 5), textcoords="offset points")
    axes.set(
        title="Accepted length by depth, with 95% intervals",
        xlabel="Tokens before the draft",
        ylabel="Tokens per round",
        xlim=(-0.5, len(labels) - 0.5),
        # A range with one conversation has so wide an interval that it would flatten the line.
        ylim=(0, 1.4 * max(lengths)),
    )
    return figure
