"""``ds-dflash eval`` from names to a report. Whatever can be checked without the target's weights is checked first."""

from dataclasses import dataclass, replace
from math import isclose
from typing import Any

import torch

from ds_dflash.config.data import DataConfig
from ds_dflash.config.models import TargetConfig
from ds_dflash.drafter.export.served_files import check_stored_ends, load_drafter, read_shape
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.errors import UserError
from ds_dflash.evaluation.decode import check_fit
from ds_dflash.evaluation.measure import Report, evaluate
from ds_dflash.evaluation.prompts import read_prompts
from ds_dflash.evaluation.report_table import progress
from ds_dflash.generation.sampling import Sampling
from ds_dflash.pipeline.device import local_device
from ds_dflash.target.causal_lm import load_whole, stop_token_ids
from ds_dflash.target.facts import read_config
from ds_dflash.target.tokenizer import load_tokenizer

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class EvalJob:
    """What to measure, and where."""

    target: TargetConfig
    drafter: str
    prompts: str
    data: DataConfig
    limit: int | None
    max_new_tokens: int
    sampling: Sampling
    seed: int
    device: torch.device
    precision: str

    def run(self) -> Report:
        """Load both models and decode every prompt twice."""
        try:
            return self._measure()
        except torch.OutOfMemoryError:
            smaller = "--precision bf16, " if self.precision == "fp32" else ""
            raise UserError(
                f"{self.device} ran out of memory. It must hold the whole target, the drafter and one conversation;"
                f" try {smaller}shorter prompts, a lower --max-new-tokens or another --device."
            ) from None

    def _measure(self) -> Report:
        config = read_config(self.target)
        check_fit(read_shape(self.drafter), config)
        tokenizer, text = load_tokenizer(self.target), config.get_text_config()
        longest = text.max_position_embeddings - self.max_new_tokens
        if longest < 1:
            raise UserError(f"--max-new-tokens must be below the target's context of {text.max_position_embeddings:,}.")
        prompts, notes = read_prompts(self.prompts, self.data, tokenizer, text.vocab_size, longest, self.limit)
        drafter = load_drafter(self.drafter, self.device, DTYPES[self.precision])
        model = load_whole(self.target, self.device, DTYPES[self.precision])
        check_stored_ends(self.drafter, model.get_input_embeddings().weight, model.get_output_embeddings().weight)
        notes += _scale_notes(drafter.shape, model)
        stop = stop_token_ids(model, tokenizer)
        with progress(len(prompts)) as advance:
            report = evaluate(model, drafter, prompts, self.max_new_tokens, stop, self.sampling, self.seed, advance)
        return replace(report, notes=[*report.notes, *notes])


def pick_device(name: str | None) -> torch.device:
    """The named device, or else the one that training would use."""
    if not name:
        return local_device()
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UserError(f"--device: '{name}' is not a device; give cpu, cuda or cuda:N.") from None
    if device.type != "cpu" and (device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count()):
        raise UserError(f"--device: '{name}' is neither cpu nor one of the {torch.cuda.device_count()} CUDA devices.")
    return device


def _scale_notes(shape: DrafterShape, model: Any) -> list[str]:
    scale = float(getattr(model.get_input_embeddings(), "scalar_embed_scale", 1.0))
    if isclose(shape.embedding_scale, scale, rel_tol=0.01):
        return []
    return [
        f"The drafter's input_embedding_scale of {shape.embedding_scale:.4g} was used, but the target scales its own"
        f" embeddings by {scale:.4g}, as SGLang and transformers will. If the drafter was trained with that, put it in"
        " the dflash_config of its config.json."
    ]
