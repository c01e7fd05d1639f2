"""The proof, a job's last phase: decoding held-out prompts with each export, and without.

It measures at the served sampling, and chooses the settings of the serving command.
"""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from ds_dflash import migrations
from ds_dflash.decoding.cache_sizing import NoRoomForCache
from ds_dflash.decoding.sampling import GREEDY
from ds_dflash.device import device_name, divide_cores
from ds_dflash.disk import write_whole
from ds_dflash.distributed.launch import Launch
from ds_dflash.distributed.rank_state import RankState
from ds_dflash.drafter.model import Drafter
from ds_dflash.errors import UserError
from ds_dflash.evaluation.comparison import Comparison, Progress, accepted_length
from ds_dflash.evaluation.held_out import proof_requests
from ds_dflash.evaluation.measure import NOT_COMPARED, compare_texts
from ds_dflash.evaluation.report import Report
from ds_dflash.evaluation.tuning import Tuner
from ds_dflash.exports.advice import BATCH_SIZES, draft_lengths, timing_notes
from ds_dflash.exports.files import load_drafter
from ds_dflash.generation.backend import ResponseParser
from ds_dflash.generation.engine_settings import context_tokens, engine_options
from ds_dflash.images.table import has_images
from ds_dflash.planning.memory import gpu_capacity, why_no_proof
from ds_dflash.run.proof_bounds import TIMED_TOKENS, shallower, within_budget
from ds_dflash.run.resolve import Run
from ds_dflash.terminal import Terminal, plural

# The keys of the ``generate`` section on which a report depends, besides the sampling.
_DECODING_KEYS = {"max_new_tokens", "context_tokens", "cuda_graphs"}
_MAX_NEW_TOKENS = 2048
"""The proof stops no loop, and one that went on for longer would decide its time and figures."""


class Proof:
    """Measures exports, and keeps their ``reports``, by step, in ``proof.json``.

    Reports that an earlier launch stored there are reused if it measured with the same settings.
    """

    def __init__(self, run: Run, run_id: str, device: torch.device) -> None:
        config = run.config
        self._config = config
        self._target = run.target
        self._held_out = run.dataset.held_out
        self._images = run.dataset.images
        self._device = device
        self._sampling = run.resolved.sampling
        default_sizes = BATCH_SIZES if device.type == "cuda" else (1,)
        self._batch_sizes = sorted(set(config.proof.batch_sizes or default_sizes))
        self._settings: dict[str, Any] = config.generate.model_dump(include=_DECODING_KEYS) | {
            "temperature": self._sampling.temperature,
            "top_p": self._sampling.top_p,
            "top_k": self._sampling.top_k,
            "batch_sizes": self._batch_sizes,
            "run": run_id,
            "target": run.checkpoint_settings["target_fingerprint"],
            "held_out": "reserved" if self._held_out.divided else "all",
            "split_seed": config.data.split_seed,
            "max_prompts": config.proof_prompts,
            "device": device_name(device),
            "precision": config.target_precision,
            "backend": config.compile.backend,
        }
        self._notes: list[str] = []
        """On the prompts that are left out."""
        self.reports: dict[int, Report] = {}
        # A file that is damaged or missing is made again.
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            stored = migrations.upgrade_proof(json.loads(config.folder.proof.read_bytes()))
            if stored["measured"] == self._settings:
                steps = stored["steps"]
                self.reports = {int(step): Report(**report) for step, report in steps.items()}

    def measure(self, exports: Mapping[int, Path], state: RankState, terminal: Terminal) -> None:
        """Add a report for each of the ``exports``, which are folders by step.

        If they cannot be measured, a ``UserError`` says why.
        """

        def show_progress(label: str, done: int, total: int | None) -> None:
            state.working("measuring the drafter", "failure.startup_timeout_s")
            terminal.progress(label, done, total)

        if len(state.world.members) > 1:
            # The other ranks are idle from here on, so this one may use all the cores.
            divide_cores(1)
        try:
            # The warm-up has forbidden compiling, but the decoding engine needs it.
            with torch.compiler.set_stance("default"):
                comparison = self._comparison(state.world.launch, show_progress)
                for step, path in exports.items():
                    prompts = plural(len(comparison.prompts), "held-out prompt")
                    terminal.say(f"Decoding {prompts} with {path}, and without.")
                    drafter = load_drafter(str(path), self._device, comparison.target.dtype)
                    comparison, report = self._report_in_memory(comparison, drafter)
                    notes = self._notes + report.notes + timing_notes(report.serving)
                    self._store(step, replace(report, notes=notes, settings=self._settings))
        except torch.OutOfMemoryError:
            raise UserError(
                "The GPU ran out of memory; it must hold the whole target and the drafter."
            ) from None
        finally:
            terminal.close()

    def _report_in_memory(
        self, comparison: Comparison, drafter: Drafter
    ) -> tuple[Comparison, Report]:
        """Leave out the deepest prompts until the rest fit. Return those, with their report."""
        fitting = comparison
        while True:
            try:
                report = self._report(fitting, drafter)
                break
            except (torch.OutOfMemoryError, NoRoomForCache):
                smaller = shallower(fitting)
                if smaller is None:
                    raise
                fitting = smaller
        if fitting is not comparison:
            lost = plural(len(comparison.prompts) - len(fitting.prompts), "held-out prompt")
            self._notes.append(
                f"The memory held only contexts of up to {fitting.longest_sequence:,} tokens, "
                f"which left out {lost}. `ds-dflash eval --endpoint` measures a server."
            )
        return fitting, report

    def _report(self, comparison: Comparison, drafter: Drafter) -> Report:
        """Report on the drafter's whole block for one sequence, and on the serving command."""
        tuner = Tuner(comparison, drafter)
        lengths = draft_lengths(drafter.shape.draft_tokens)
        batch_sizes = list(self._batch_sizes)
        notes = []
        serving = None
        while serving is None:
            try:
                serving = tuner.serving(lengths, batch_sizes)
            except (torch.OutOfMemoryError, NoRoomForCache):
                if len(batch_sizes) == 1:
                    raise
                notes.append(f"The memory is too small to measure {batch_sizes.pop()} at a time.")
        report = replace(tuner.report(None, 1), serving=serving)
        if not comparison.is_sampled:
            return replace(report, notes=report.notes + notes)
        greedy = replace(comparison, sampling=GREEDY)
        drafted = greedy.decode(drafter, None)
        lossless, text_notes = compare_texts(greedy, drafted)
        notes += [note for note in report.notes if note != NOT_COMPARED] + text_notes
        length = accepted_length(drafted)
        return replace(report, greedy_accepted_length=length, lossless=lossless, notes=notes)

    def _store(self, step: int, report: Report) -> None:
        self.reports[step] = report
        steps = {number: asdict(each) for number, each in self.reports.items()}
        stored = {"measured": self._settings, "steps": steps}
        write_whole(self._config.folder.proof, json.dumps(stored, indent=1))

    def _comparison(self, launch: Launch, progress: Progress) -> Comparison:
        config = self._config
        target = self._target
        obstacle = why_no_proof(config, target, gpu_capacity())
        if obstacle:
            raise UserError(
                f"It is left out, as {obstacle}. `ds-dflash eval --endpoint` measures a server."
            )
        context = context_tokens(config, target, local=True)
        # A response needs room for two tokens.
        prompts = self._held_out.proof_prompts(
            context - 2, config.proof_prompts, config.data.split_seed
        )
        if not prompts:
            raise UserError(
                "No prompt is held out that it has not been trained on. "
                "`ds-dflash eval` takes others."
            )
        sampled = len(prompts)
        prompts = within_budget(prompts, config.proof_prompts)
        if len(prompts) < sampled:
            self._notes.append(
                f"The held-out prompts are long, so {len(prompts):,} of a sample of {sampled:,} "
                "were decoded. A higher proof.max_prompts takes more."
            )
        requests = proof_requests(self._held_out, target.tokenizer, config.data, prompts)
        conversations = {tuple(request.ids): request.conversation for request in requests}
        vision = None
        if self._images and any(map(has_images, prompts)):
            vision = target.load_vision(self._images, config.target_precision, self._device)
        return Comparison(
            target.load(self._device, config.target_precision),
            prompts,
            min(config.generate.max_new_tokens, _MAX_NEW_TOKENS),
            ResponseParser(target.tokenizer, config.data).stop_ids(target.eos_token_ids),
            self._sampling,
            config.seed,
            engine_options=engine_options(config, self._device, launch),
            context_tokens=context,
            conversations=[conversations[tuple(prompt)] for prompt in prompts],
            timed_tokens=TIMED_TOKENS[self._device.type],
            progress=progress,
            vision=vision,
        )
