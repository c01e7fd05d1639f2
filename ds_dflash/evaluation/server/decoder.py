"""Our own decoder, as the reference for a server."""

import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from ds_dflash.config.evaluation import EvalOptions
from ds_dflash.decoding.one_pass import logits_with_images
from ds_dflash.device import DTYPES, check_has_precision, pick_device
from ds_dflash.drafter.model import Drafter
from ds_dflash.errors import UserError
from ds_dflash.evaluation.drafters import GivenDrafter
from ds_dflash.evaluation.intervals import Samples
from ds_dflash.evaluation.server.engines import Request
from ds_dflash.evaluation.workload import Workload
from ds_dflash.exports.advice import DraftSampling
from ds_dflash.images.table import has_images

_CARD_LENGTH = re.compile(r'"num_speculative_tokens": (\d+)')
_ROUNDING = 2 * torch.finfo(torch.bfloat16).eps
"""Two engines in bf16 may put logits in another order if they differ by this share of the top."""


class CannotDecode(UserError):
    """The target cannot be decoded on this machine, which does not keep a server from it."""


class Drafts(NamedTuple):
    """How a drafter is used."""

    verified: int
    proposed: int
    sampling: DraftSampling


class OwnDecoder:
    """Decodes requests with one drafter. It loads on first use, and decodes nothing twice."""

    def __init__(self, options: EvalOptions, workload: Workload, drafter: GivenDrafter) -> None:
        self._workload = workload
        self._drafter = drafter
        self._device = pick_device(options.device)
        self._precision = options.precision or ("bf16" if self._device.type == "cuda" else "fp32")
        check_has_precision(f"{options.name('precision')} ", self._precision, self._device)
        self._models: tuple[Any, Drafter] | None = None
        self._counts: dict[Hashable, tuple[int, int]] = {}
        self.most_tokens = drafter.shape.draft_tokens
        """The draft length that the drafter was trained for."""
        self.intended_tokens = min(options.draft_tokens or [self._advised_tokens()])
        """The draft length that a server is expected to have."""
        self.draft_sampling = options.draft_sampling
        """How a server is expected to choose its drafts, if the user has said so."""

    def samples(self, groups: Sequence[Sequence[Request]], drafts: Drafts) -> Samples:
        """Return each group's tokens after its responses' first, and its rounds."""

        def key(request: Request) -> Hashable:
            return tuple(request.prompt.ids), request.sampling, drafts

        missing = {key(each): each for group in groups for each in group}
        requests = [request for name, request in missing.items() if name not in self._counts]
        if requests:
            model, drafter = self._loaded()
            comparison = self._workload.comparison(model, [each.prompt for each in requests])
            comparison.samplings = [request.sampling for request in requests]
            comparison.seed += len(self._counts)
            # Nothing is timed, so compiling would cost more than it saves.
            comparison.engine_options = {"backend": "none"}
            responses = comparison.decode(
                drafter,
                drafts.verified,
                draft_sampling=drafts.sampling,
                proposed_tokens=drafts.proposed,
            )
            for request, response in zip(requests, responses, strict=True):
                self._counts[key(request)] = len(response.tokens) - 1, len(response.rounds)
        sums = [np.sum([self._counts[key(each)] for each in group], 0) for group in groups]
        return np.array(sums, float)

    @torch.no_grad()
    def unlikely_tokens(self, prompt: list[int], response: list[int]) -> int:
        """Count the tokens of a greedy response that our target would clearly not have chosen."""
        model, _ = self._loaded()
        tokens = prompt + response[:-1]
        if has_images(tokens):
            vision = self._workload.vision(model)
            logits = logits_with_images(model, vision, tokens, len(response)).float()
        else:
            ids = torch.tensor([tokens], device=model.device)
            logits = model(ids, use_cache=False, logits_to_keep=len(response)).logits[0].float()
        chosen = logits.gather(1, torch.tensor(response, device=model.device)[:, None])[:, 0]
        gaps = logits.amax(1) - chosen
        return int((gaps > _ROUNDING * logits.abs().amax(1)).sum())

    def _advised_tokens(self) -> int:
        """The draft length in the command on the drafter's card, or else the trained one."""
        card = Path(self._drafter.name, "README.md")
        found = _CARD_LENGTH.search(card.read_text(errors="replace")) if card.is_file() else None
        return min(int(found[1]), self.most_tokens) if found else self.most_tokens

    def _loaded(self) -> tuple[Any, Drafter]:
        if self._models is None:
            target = self._workload.target
            try:
                target.require_decodable()
                self._require_memory()
                model = target.load(self._device, self._precision)
            except UserError as error:
                raise CannotDecode(str(error).splitlines()[0]) from None
            self._models = model, self._drafter.load(model)
        return self._models

    def _require_memory(self) -> None:
        """The system would kill a process that overflows its memory, and all figures with it."""
        if self._device.type == "cuda":
            free = torch.cuda.mem_get_info(self._device)[0]
        else:
            free = psutil.virtual_memory().available
        needed = self._workload.target.facts.parameters * DTYPES[self._precision].itemsize
        if needed > free:
            raise UserError(
                f"The target takes {needed / 2**30:.1f} GiB, and {self._device} has "
                f"{free / 2**30:.1f} GiB free."
            )
