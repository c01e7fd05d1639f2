"""The job's last phase: the lead decodes held-out prompts with the exported drafters, and without."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from ds_dflash.decoding.sampling import Sampling
from ds_dflash.device import device_name, divide_cores
from ds_dflash.disk import write_whole
from ds_dflash.distributed.rank import Rank
from ds_dflash.errors import UserError
from ds_dflash.evaluation.measure import Comparison, Report
from ds_dflash.exports.served_files import load_drafter
from ds_dflash.generation.replies import Replies
from ds_dflash.generation.responder import context_tokens, engine_options
from ds_dflash.kernels.precision import DTYPES
from ds_dflash.planning.foresight import obstacle_to_decoding
from ds_dflash.target.causal_lm import load_whole
from ds_dflash.target.outline import read_config
from ds_dflash.target.stop_tokens import stop_token_ids
from ds_dflash.target.tokenizer import load_tokenizer
from ds_dflash.terminal import plural
from ds_dflash.training.checkpoints.proof_record import PROOF
from ds_dflash.training.setup import Setup


class Proof:
    """Reports by step. Those that an earlier launch made of the same ``run`` in the same way are kept."""

    def __init__(self, setup: Setup, rank: Rank, run: str) -> None:
        self._setup, self._rank, config = setup, rank, setup.config
        self._path, self.reports = config.output_dir / PROOF, dict[int, Report]()
        decoding = {
            "temperature",
            "top_p",
            "top_k",
            "max_new_tokens",
            "context_tokens",
            "cuda_graphs",
        }
        self._way: dict[str, Any] = config.generate.model_dump(include=decoding) | {
            "run": run,
            "target": setup.settings["target_fingerprint"],
            "held_out": "reserved" if setup.held_out.divided else "all",
            "split_seed": config.data.split_seed,
            "max_prompts": config.proof_prompts,
            "device": device_name(rank.device),
            "precision": config.target_precision,
            "backend": config.compile.backend,
        }
        # A record that is damaged or missing is made again.
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            if (record := json.loads(self._path.read_bytes()))["measured"] == self._way:
                self.reports = {
                    int(step): Report(**report) for step, report in record["steps"].items()
                }

    def measure(self, exports: Mapping[int, Path]) -> None:
        """A ``UserError`` says why they cannot be measured."""
        rank = self._rank
        rank.working("measuring the drafter", "failure.startup_timeout_s")
        rank.release()
        if len(rank.world.members) > 1:
            # The other ranks are idle from here on.
            divide_cores(1)
        try:
            with torch.compiler.set_stance("default"):
                for step, report in self._reports(exports):
                    self.reports[step] = report
                    steps = {number: asdict(each) for number, each in self.reports.items()}
                    write_whole(
                        self._path, json.dumps({"measured": self._way, "steps": steps}, indent=1)
                    )
        except torch.OutOfMemoryError:
            raise UserError(
                "The GPU ran out of memory; it must hold the whole target and the drafter."
            ) from None

    def _reports(self, exports: Mapping[int, Path]) -> Iterator[tuple[int, Report]]:
        rank = self._rank
        comparison = self._comparison()
        for step, folder in exports.items():
            rank.terminal.say(
                f"Decoding {plural(len(comparison.prompts), 'held-out prompt')} with {folder}, and without."
            )
            drafter = load_drafter(str(folder), rank.device, comparison.target.dtype)
            drafted = comparison.decode(
                drafter,
                None,
                lambda: rank.working("measuring the drafter", "failure.startup_timeout_s"),
            )
            report = comparison.report(drafter, drafted, batch_size=1)
            yield step, replace(report, settings=self._way)

    def _comparison(self) -> Comparison:
        config, device = self._setup.config, self._rank.device
        described, tokenizer = read_config(config.target), load_tokenizer(config.target)
        capacity = (
            torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
        )
        if obstacle := obstacle_to_decoding(self._setup, capacity):
            raise UserError(
                f"It is left out, as {obstacle}. Read your serving engine's own acceptance metrics."
            )
        context, settings = (
            context_tokens(config.updated("generate", endpoint=None), described),
            config.generate,
        )
        prompts = self._setup.held_out.proof_prompts(
            context - 2, config.proof_prompts, config.data.split_seed
        )
        if not prompts:
            raise UserError(
                "No prompt is held out that it has not been trained on. `ds-dflash eval` takes others."
            )
        precision = config.target_precision
        model = load_whole(config.target, device, DTYPES[precision], fp8=precision == "fp8")
        stop_ids = Replies(tokenizer, config.data).stop_ids(stop_token_ids(model, tokenizer))
        return Comparison(
            *(model, prompts, settings.max_new_tokens, stop_ids),
            *(Sampling(settings.temperature, settings.top_p, settings.top_k), config.seed),
            engine_options=engine_options(config, device, self._rank.world.launch),
            context_tokens=context,
        )
