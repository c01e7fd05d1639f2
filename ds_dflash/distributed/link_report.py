"""What the links' timings say: which links are slow, and the figures to show and to log."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ds_dflash.distributed.connecting import describe_link
from ds_dflash.distributed.topology import Pair
from ds_dflash.distributed.verdict import Member

_GB = 1e9
_FAR_SLOWER = 5
_FAST_ENOUGH = {"cuda": 10 * _GB, "cpu": 0.02 * _GB}
"""A link of this rate is never called slow. Busy cores alone can bring a good one down near it."""
_MAX_NAMED = 4
_WITHIN = "within a host"
_ACROSS = "across hosts"
_METRIC_NAMES = {_WITHIN: "within_host", _ACROSS: "across_hosts"}


@dataclass
class LinkReport:
    """All rates are in bytes a second."""

    members: Sequence[Member]
    device_type: str
    shares_gpu: bool = False
    rates: dict[Pair, float] = field(default_factory=dict)
    gradient_rate: float | None = None
    """That of a sum over the drafter ranks, if there are several."""

    def add(self, rates: Mapping[Pair, float]) -> None:
        """Take in timings. A link keeps its best, since a delay only ever lowers a rate."""
        for pair, rate in rates.items():
            self.rates[pair] = max(rate, self.rates.get(pair, 0.0))

    def slow(self, pairs: Sequence[Pair]) -> list[Pair]:
        """Those of the links that are far slower than the fastest of their kind, slowest first.

        The median would hide a bad host that has half of the links.
        """
        # The ranks then take turns on the GPU, and a transfer waits for those.
        if self.shares_gpu:
            return []
        limits = {
            kind: min(max(rates) / _FAR_SLOWER, _FAST_ENOUGH[self.device_type])
            for kind, rates in self._by_kind().items()
        }
        found = [pair for pair in pairs if self.rates[pair] < limits[self._kind(pair)]]
        return sorted(found, key=self.rates.__getitem__)

    def summary(self) -> str:
        parts = []
        for kind, rates in self._by_kind().items():
            span = dict.fromkeys([_figure(min(rates)), _figure(max(rates))])
            parts.append(f"{len(rates)} {kind} at {' to '.join(span)} GB/s")
        if self.gradient_rate is not None:
            parts.append(f"gradient exchange at {_figure(self.gradient_rate)} GB/s")
        if self.shares_gpu:
            parts.append("a shared GPU says nothing of real links")
        return "; ".join(parts)

    def details(self, pairs: Sequence[Pair]) -> list[str]:
        return [
            f"{describe_link(pair, self.members)} moves {_figure(self.rates[pair])} GB/s"
            for pair in pairs
        ]

    def warnings(self, slow: Sequence[Pair]) -> list[str]:
        named = slow[:_MAX_NAMED]
        lines = []
        for pair, detail in zip(named, self.details(named), strict=True):
            kind = self._kind(pair)
            fastest = _figure(max(self._by_kind()[kind]))
            lines.append(f"{detail}, where the fastest {kind} moves {fastest}.")
        if len(slow) > len(named):
            lines[-1] += f" {len(slow)} links are slow in all; rank 0's log has every link's rate."
        return lines

    def metrics(self) -> dict[str, float]:
        metrics = {}
        for kind, rates in self._by_kind().items():
            name = f"links/{_METRIC_NAMES[kind]}"
            metrics[f"{name}_min_gb_per_s"] = min(rates) / _GB
            metrics[f"{name}_median_gb_per_s"] = statistics.median(rates) / _GB
        if self.gradient_rate is not None:
            metrics["links/gradients_gb_per_s"] = self.gradient_rate / _GB
        return metrics

    def _kind(self, pair: Pair) -> str:
        sender, receiver = pair
        return _WITHIN if self.members[sender].node == self.members[receiver].node else _ACROSS

    def _by_kind(self) -> dict[str, list[float]]:
        by_kind: dict[str, list[float]] = {_WITHIN: [], _ACROSS: []}
        for pair, rate in self.rates.items():
            by_kind[self._kind(pair)].append(rate)
        return {kind: rates for kind, rates in by_kind.items() if rates}


def _figure(rate: float) -> str:
    """GB/s to two digits, with no exponent."""
    return f"{float(f'{rate / _GB:.2g}'):g}"
