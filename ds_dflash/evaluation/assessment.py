"""``ds-dflash eval`` from names to a report. Whatever can be checked without the target's weights is checked first."""

import sys
from collections.abc import Callable
from contextlib import closing, redirect_stdout
from dataclasses import asdict, replace
from itertools import count
from math import isclose
from typing import Any

import torch

from ds_dflash.config.data import DataConfig
from ds_dflash.config.evaluation import EvalOptions
from ds_dflash.config.models import TargetConfig
from ds_dflash.drafter.export.served_files import check_stored_ends, load_drafter, read_shape
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.errors import UserError
from ds_dflash.evaluation.decode import check_fit
from ds_dflash.evaluation.measure import Report, evaluate
from ds_dflash.evaluation.prompts import read_prompts
from ds_dflash.evaluation.report_upload import EvalTracker
from ds_dflash.generation.sampling import Sampling
from ds_dflash.kernels.precision import DTYPES
from ds_dflash.pipeline.device import pick_device
from ds_dflash.reporting.terminal import Terminal
from ds_dflash.target.causal_lm import load_whole, stop_token_ids
from ds_dflash.target.facts import read_config
from ds_dflash.target.tokenizer import load_tokenizer

# The loaders' messages name keys of a run config, which this command does not take.
_FLAGS = {
    "target.trust_remote_code=true": "--trust-remote-code",
    "target.model": "--target",
    "data.columns": "--columns",
    "data.chat_template": "--chat-template",
    "data.template_args": "--template-args",
}


def assess(options: EvalOptions, show: Callable[[Report, dict[str, Any]], None] = lambda *_: None) -> Report:
    """Decode every prompt twice. ``show`` gets the report and its settings before MLflow does, which may fail."""
    device, sampling = pick_device(options.device), Sampling(options.temperature, options.top_p, options.top_k)
    precision = options.precision or ("bf16" if device.type == "cuda" else "fp32")
    settings = options.model_dump(include={"target", "drafter", "max_new_tokens", "template_args", "seed"})
    settings |= {"source": options.prompts, **asdict(sampling), "device": str(device), "precision": precision}
    # Libraries print too, and standard output must hold only the report.
    with redirect_stdout(sys.stderr):
        tracker = None if options.mlflow is None else EvalTracker(options.mlflow, options.experiment)
        try:
            report = _measure(options, sampling, device, DTYPES[precision])
        except UserError as error:
            message = str(error)
            for key, flag in _FLAGS.items():
                message = message.replace(key, flag)
            raise UserError(message) from None
        except torch.OutOfMemoryError:
            smaller = "--precision bf16, " if precision == "fp32" else ""
            raise UserError(
                f"{device} ran out of memory. It must hold the whole target, the drafter and one conversation;"
                f" try {smaller}shorter prompts, a lower --max-new-tokens or another --device."
            ) from None
    show(report, settings)
    if tracker is not None:
        with redirect_stdout(sys.stderr):
            print(f"Logged as MLflow run {tracker.log(report, settings)}")
    return report


def _measure(options: EvalOptions, sampling: Sampling, device: torch.device, dtype: torch.dtype) -> Report:
    target = TargetConfig(model=options.target, trust_remote_code=options.trust_remote_code)
    data = DataConfig(train=options.prompts, **options.model_dump(include=set(DataConfig.model_fields)))
    config = read_config(target)
    check_fit(read_shape(options.drafter), config)
    tokenizer, text, new_tokens = load_tokenizer(target), config.get_text_config(), options.max_new_tokens
    if (longest := text.max_position_embeddings - new_tokens) < 1:
        raise UserError(f"--max-new-tokens must be below the target's context of {text.max_position_embeddings:,}.")
    prompts, notes = read_prompts(options.prompts, data, tokenizer, text.vocab_size, longest, options.limit)
    drafter, model = load_drafter(options.drafter, device, dtype), load_whole(target, device, dtype)
    check_stored_ends(options.drafter, model.get_input_embeddings().weight, model.get_output_embeddings().weight)
    stop, done = stop_token_ids(model, tokenizer), count(1)
    with closing(Terminal(stderr=True)) as terminal:

        def advance() -> None:
            terminal.progress("prompt", next(done), len(prompts))

        report = evaluate(model, drafter, prompts, new_tokens, stop, sampling, options.seed, advance)
    return replace(report, notes=[*report.notes, *notes, *_scale_notes(drafter.shape, model)])


def _scale_notes(shape: DrafterShape, model: Any) -> list[str]:
    scale = float(getattr(model.get_input_embeddings(), "scalar_embed_scale", 1.0))
    if isclose(shape.embedding_scale, scale, rel_tol=0.01):
        return []
    return [
        f"The drafter's input_embedding_scale of {shape.embedding_scale:.4g} was used, but the target scales its own"
        f" embeddings by {scale:.4g}, as SGLang and transformers will. If the drafter was trained with that, put it in"
        " the dflash_config of its config.json."
    ]
