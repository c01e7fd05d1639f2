"""Choosing tokens, and deciding which draft tokens stand, so that the output is the target's own."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_dflash.generation.sampling import Sampling


class Chooser:
    """Greedy or sampled. It draws from a generator of its own, so a seed fixes the result."""

    def __init__(self, sampling: Sampling, seed: int, device: torch.device) -> None:
        self._sampling = sampling
        self._generator = torch.Generator(device).manual_seed(seed)

    def choose(self, logits: Tensor) -> Tensor:
        """One token for each row of ``logits``."""
        if self._sampling.temperature == 0:
            return logits.argmax(-1)
        return self._draw(distribution(logits, self._sampling))

    def judge(self, draft: Tensor, scores: Tensor, logits: Tensor) -> tuple[int, Tensor]:
        """How many of the ``draft`` tokens stand, and the target's token after those, [1].

        ``choose`` took the draft from ``scores``. ``logits`` are the target's, with one more row for the draft's end.
        """
        if self._sampling.temperature == 0:
            best = logits.argmax(-1)
            accepted = _leading(draft == best[:-1])
            return accepted, best[accepted, None]
        p, q = distribution(logits, self._sampling), distribution(scores, self._sampling)
        uniforms = torch.rand(len(draft), generator=self._generator, device=draft.device)
        accepted = _leading(stands(p[:-1].gather(1, draft[:, None])[:, 0], q.gather(1, draft[:, None])[:, 0], uniforms))
        # Past the draft's end nothing was proposed, so what is left of p there is p itself.
        return accepted, self._draw(leftover(p[accepted], F.pad(q, (0, 0, 0, 1))[accepted])[None])

    def _draw(self, weights: Tensor) -> Tensor:
        return torch.multinomial(weights, 1, generator=self._generator)[:, 0]


def distribution(logits: Tensor, sampling: Sampling) -> Tensor:
    """The probabilities, [rows, vocabulary], that are left after temperature, top-k and top-p."""
    # Subtracting first, and bounding the divisor, keeps a tiny temperature from giving infinities.
    scaled = (logits.float() - logits.amax(-1, keepdim=True)) / max(sampling.temperature, 1e-30)
    if sampling.top_k is None and sampling.top_p == 1:
        return scaled.softmax(-1)
    ranked, order = scaled.topk(min(sampling.top_k or scaled.shape[-1], scaled.shape[-1]))
    kept = ranked.softmax(-1)
    if sampling.top_p < 1:
        kept[:, 1:] *= kept.double().cumsum(-1)[:, :-1] < sampling.top_p
    return torch.zeros_like(scaled).scatter_(1, order, kept / kept.sum(-1, keepdim=True))


def stands(p: Tensor, q: Tensor, uniforms: Tensor) -> Tensor:
    """A token that the drafter drew with chance q, and that the target gives p, stands with chance min(1, p / q)."""
    return uniforms * q < p


def leftover(p: Tensor, q: Tensor) -> Tensor:
    """The weights from which a rejected token is replaced: what accepted drafts fall short of p."""
    shortfall = (p - q).clamp_min(0)
    # Where p and q differ only by rounding, a rejection can leave nothing.
    return torch.where(shortfall.any(), shortfall, p)


def _leading(flags: Tensor) -> int:
    return int(flags.cumprod(0).sum())
