"""Random conversations with branches, walked depth first in passes of chunks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ds_dflash.target.past import Chunk
from ds_dflash.target.stage import Stage


@dataclass
class Walk:
    row_tokens: int
    branches: list[NDArray[np.int64]]
    """The tokens of each path from a conversation's start to a leaf. The last may be padding."""
    passes: list[list[Chunk]]
    places: NDArray[np.int64]
    """For each token of the passes, its index among the tokens of all branches end to end."""

    @property
    def tokens(self) -> NDArray[np.int64]:
        return np.concatenate(self.branches)[self.places].reshape(-1, self.row_tokens)

    @property
    def positions(self) -> NDArray[np.int64]:
        positions = np.concatenate([np.arange(len(branch)) for branch in self.branches])
        return positions[self.places].reshape(-1, self.row_tokens)

    def run(self, stage: Stage, hidden: int, incoming: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the features [taps, tokens, hidden] and the stream [tokens, hidden] of all passes."""
        features = []
        streams = []
        for index, chunks in enumerate(self.passes):
            features.append(torch.full((len(stage.taps), self.row_tokens, hidden), torch.nan, device=stage.device))
            stream = None if incoming is None else incoming.split(self.row_tokens)[index]
            streams.append(stage.run(self.tokens[index], self.positions[index], stream, features[-1], chunks=chunks))
        return torch.cat(features, 1), torch.cat(streams)

    @torch.no_grad()
    def alone(self, model: Any, taps: Sequence[int]) -> Tensor:
        """The features that a transformers model gives for each whole branch, in the order of the passes."""
        features = []
        for branch in self.branches:
            tokens = torch.from_numpy(branch)[None]
            # Dynamic RoPE keeps the frequencies of a long sequence until it meets a short one.
            model(tokens[:, :1], use_cache=False)
            states = model(tokens, output_hidden_states=True, use_cache=False).hidden_states
            features.append(torch.cat([states[tap + 1] for tap in taps]))
        return torch.cat(features, 1)[:, self.places]


def random_walk(seed: int, lengths: tuple[int, ...], row_tokens: int, leaves: int = 4) -> Walk:
    """A conversation of each length. Those longer than a row have ``leaves`` branches of that length."""
    rng = np.random.default_rng(seed)
    branches: list[NDArray[np.int64]] = []
    forks: list[int] = []
    for length in lengths:
        for leaf in range(leaves if length > row_tokens else 1):
            tokens = rng.integers(3, 250, length)
            fork = 0
            if leaf:
                # Some branches leave at the same point as the one before them.
                fork = forks[-1] if leaf > 1 and rng.random() < 0.3 else int(rng.integers(1, length))
                tokens[:fork] = branches[-1][:fork]
            branches.append(tokens)
            forks.append(fork)

    passes: list[list[Chunk]] = []
    places: list[int] = []
    for index, branch in enumerate(branches):
        # A later branch comes back to its fork, unless one between them has left before it.
        returns = set(np.minimum.accumulate([*forks[index + 1 :], 0]).tolist()) - {0}
        first_place = sum(map(len, branches[:index]))
        start = forks[index]
        while start < len(branch):
            room = -len(places) % row_tokens
            if not room:
                passes.append([])
                room = row_tokens
            wanted = int(rng.choice([1, 2, 5, row_tokens, row_tokens, row_tokens]))
            stop = min(start + wanted, start + room, len(branch), *(fork for fork in returns if fork > start))
            passes[-1].append(Chunk(start, stop - start, start in returns, len(branch)))
            places.extend(range(first_place + start, first_place + stop))
            start = stop
    padding = -len(places) % row_tokens
    if padding:
        passes[-1].append(Chunk(0, padding, False, padding))
        places.extend(sum(map(len, branches)) + np.arange(padding))
        branches.append(np.full(padding, 3))
    return Walk(row_tokens, branches, passes, np.array(places))
