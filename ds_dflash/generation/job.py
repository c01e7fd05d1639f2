"""Running one rank's share of a generation job.

A *job* in this file is the work of answering one file of prompts, however many launches that takes.
Each rank records its results in the job's journal, and the last to finish writes the output file.
An answer is *lost* if the prompts ask for it and the output will not have it.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from ds_dflash.config.schema import RunConfig
from ds_dflash.data.files.permissions import ReadAccess
from ds_dflash.data.files.sources import resolve
from ds_dflash.data.tokens.source_report import too_many
from ds_dflash.decoding.served import ServedSampling
from ds_dflash.distributed.launch import Launch
from ds_dflash.errors import UserError, explained
from ds_dflash.generation.backend import ServerFailure
from ds_dflash.generation.conversations import ConversationLoop, Result
from ds_dflash.generation.endpoint import EndpointBackend
from ds_dflash.generation.first_drafter import AutoGenerator
from ds_dflash.generation.generator import Generator
from ds_dflash.generation.job_settings import (
    PROMPTS,
    JobFiles,
    as_job_settings,
    read_run_settings,
    run_files,
)
from ds_dflash.generation.journal import Journal, Summary, journal_folder
from ds_dflash.generation.limits import with_job_limits, with_run_limits
from ds_dflash.generation.matching import PromptComparison
from ds_dflash.generation.prompt_file import PromptFile
from ds_dflash.generation.sampling import announce_sampling, job_sampling, run_sampling
from ds_dflash.target.model import Target
from ds_dflash.terminal import Terminal, plural, show

_WORK_IS_KEPT = "Finished conversations are kept, and the same command resumes."
# The counts of a ``Summary`` that the closing message lists unless they are zero.
_COUNT_LABELS = {
    "looped": "Responses that fell into a loop, kept up to where the repeats begin",
    "cut": "Responses cut at generate.max_new_tokens or at the context's end",
    "filled_cache": "Responses cut because the memory holds no longer sequence",
    "cut_tokens": "Tokens in cut responses",
    "without_ids": "Responses without exact token ids, whose text will be tokenised again",
    "tool_results": "Tool results dropped with the calls that they answered",
    "ended_early": "Conversations ended before their last turn",
    "skipped": "Records skipped",
}
CheckpointSettings = Mapping[str, Any] | None
"""The settings of the run's newest checkpoint, or None if it has no checkpoints."""


def generate(config: RunConfig, target: Target, prompts: str, out: Path) -> None:
    """Answer this rank's share of ``prompts``. The last rank to finish writes ``out``."""
    if out.suffix != ".jsonl":
        raise UserError(f"--out must name a .jsonl file, not '{out}'.")
    files = JobFiles(prompts, out)
    config = with_job_limits(config, target, files)
    generator = _standalone_generator(config, target, job_sampling(config, target, files))
    _run_standalone(GenerationJob(generator, files))


def generate_for_run(config: RunConfig, target: Target, checkpoint: CheckpointSettings) -> None:
    """Answer this rank's share of a run's prompts, as a launch would do before it trains."""
    config = with_run_limits(config, target, checkpoint)
    generator = _standalone_generator(config, target, run_sampling(config, target, checkpoint))
    for job in open_jobs(generator, checkpoint):
        _run_standalone(job)


def open_jobs(generator: Generator, checkpoint: CheckpointSettings) -> list["GenerationJob"]:
    """Start or resume a run's job for ``data.prompts``, and for any ``data.eval`` beside it."""
    return [GenerationJob(generator, files) for files in run_files(generator.config, checkpoint)]


def check_responses(config: RunConfig, target: Target, checkpoint: CheckpointSettings) -> None:
    """Raise if a launch would refuse the responses in output_dir, whether complete or not.

    Nothing is written.
    """
    for files in run_files(config, checkpoint):
        if files.out.exists() or journal_folder(files).exists():
            sampling = run_sampling(config, target, checkpoint).sampling
            as_begun = with_run_limits(config, target, checkpoint)
            generator = Generator(as_begun, target, sampling, Launch(), Terminal(leads=False))
            stored = _StoredJob(generator, files)
            if stored.journal.is_missing():
                stored.check_without_journal()
            else:
                stored.journal.check()


class _StoredJob:
    """A job's prompts, and what is stored of its responses. Making one writes nothing."""

    def __init__(self, generator: Generator, files: JobFiles) -> None:
        self._generator = generator
        config = generator.config
        self.prompts = PromptFile(
            files.prompts, config.data, files.prompts_key, has_output=files.out.exists()
        )
        # Once a run has trained on its responses, it is too late to object that many are missing.
        if not files.trained_on:
            self.prompts.require_answerable(generator.requests)
        self._run_settings = read_run_settings(config, files) if files.in_run else {}
        served = bool(config.generate.endpoint or self._run_settings.get("generate.endpoint"))
        self.comparison = PromptComparison(
            self.prompts, generator.requests, config.data.system, served
        )
        # Existing journals are compared with this text, so its wording must not change.
        prompts_id = f"{self.prompts.total} rows with hash {self.prompts.digest}"
        settings = generator.settings | {PROMPTS: prompts_id}
        if self.prompts.has_images:
            settings |= generator.image_settings()
        parts = resolve(files.prompts)
        access = ReadAccess.of(parts, config.data, files.out.parent, self.prompts.image_files)
        self.journal = Journal(files, settings, self.prompts.total, access, self.comparison)

    def check_without_journal(self) -> None:
        """Refuse responses that have lost their journal, unless they seem to be this job's."""
        self.journal.check_output_alone(as_job_settings(self._run_settings, self._generator.config))
        if not self._run_settings:
            self._generator.terminal.warn(
                f"{self.journal.out} answers these prompts, but no file there says with which "
                "target and sampling. It is taken for this config's; if it is not, move it away."
            )


class GenerationJob:
    """One rank's work on a file of prompts: call ``answer``, and then ``finish``.

    Making one reads the prompts, and finds which of them this rank has yet to answer.
    """

    def __init__(self, generator: Generator, files: JobFiles) -> None:
        self._generator = generator
        self.files = files
        self.out = files.out
        self.tokens = 0
        """How many tokens ``answer`` has generated."""
        self.seconds = 0.0
        """How long that took, from when the target was ready."""

        stored = _StoredJob(generator, files)
        self._prompts = stored.prompts
        self.journal = stored.journal
        generator.terminal.say(f"Read {self._prompts.report.read_report.describe(files.prompts)}.")
        for note in self._prompts.warnings():
            generator.terminal.warn(note)
        with self._writing("Make room, or choose another folder."):
            if self.journal.is_missing():
                stored.check_without_journal()
                done = None
            else:
                done = self.journal.start()
        for note in self.journal.restrict_permissions():
            generator.terminal.warn(note)

        self.complete = done is None
        self._done = done or set()
        """The indices of the records that are known to be answered."""
        self._pending: set[int] = set()
        """The indices of the records that the last call of ``answer`` had to answer."""
        if done is None:
            generator.terminal.say(f"{self.out} is already complete.")
            if stored.comparison.unanswered:
                prompts = plural(stored.comparison.unanswered, "prompt")
                generator.terminal.warn(
                    f"it has no response to {prompts} that could now be answered."
                )
            return
        total = self._prompts.total
        if done:
            generator.terminal.say(f"Resuming: {len(done):,} of {total:,} prompts are done.")

    def answer(
        self, on_step: Callable[[], None] = lambda: None, records: Sequence[int] | None = None
    ) -> str | None:
        """Put this rank's responses in the journal, and return a sentence on their speed.

        ``on_step`` is called again and again while the work advances. ``records`` are the indices
        of those that the ranks divide among them, by default all.
        """
        if records is None:
            records = range(self._prompts.total)
        launch = self._generator.launch
        own = () if self.complete else records[launch.rank :: launch.ranks]
        self._pending = set(own) - self._done
        speed = None
        try:
            if self._pending:
                speed = self._answer_pending(on_step)
        except ServerFailure as error:
            if not self.out.exists():
                raise
            # An earlier attempt wrote the output without the responses that the server failed to
            # give. It is still usable, and a script may well be run again without its server.
            is_rank_0 = self._generator.launch.rank == 0
            terminal = self._generator.terminal if is_rank_0 else Terminal(stderr=True)
            terminal.warn(f"{self.out} keeps the gaps that the endpoint left. {error}")
        self._prompts.require_unchanged()
        if self._generator.template_has_changed():
            raise UserError(
                "data.chat_template changed while the prompts were answered. "
                f"Put it back. {_WORK_IS_KEPT}"
            )
        return speed

    def finish(self, all_have_answered: bool = False) -> str | None:
        """Write the output, and return a description of it for the user.

        Returns None if another rank is still at work, or if the output is written already.
        ``all_have_answered`` says that every rank has returned from ``answer``.
        """
        if self.complete:
            return None
        expected = range(self._prompts.total) if all_have_answered else self._pending
        with self._writing():
            summary = self.journal.finish(expected, self._check_lost)
        return self._describe_output(summary) if summary else None

    def _answer_pending(self, on_step: Callable[[], None]) -> str:
        terminal = self._generator.terminal
        if not self.seconds:
            terminal.say(self._generator.describe_limits())
        started = time.perf_counter()

        def report_step() -> None:
            on_step()
            if terminal.progress_is_due:
                self._show_progress()

        has_images = self._prompts.has_images
        try:
            backend, batch_size = self._generator.backend(len(self._pending), has_images)
            ready = time.perf_counter()
            records = (each for each in self._prompts.records() if each[0] in self._pending)
            generator = self._generator
            loop = ConversationLoop(generator.requests, generator.parser, backend, generator.cutter)
            # Twice the batch, so that a prompt is waiting whenever a batch slot comes free.
            results = loop.run(records, 2 * batch_size, report_step)
            if isinstance(backend, EndpointBackend):
                results = self._defer_server_failures(results, backend)
            self._store(results)
            self._show_progress()
        except torch.OutOfMemoryError:
            raise UserError(
                "The GPU ran out of memory; another process may have taken some. Finished "
                "conversations are kept: run the same command again, with a lower "
                "generate.batch_size if it recurs."
            ) from None
        finally:
            terminal.close()
        self.seconds += time.perf_counter() - ready
        return self._describe_speed(startup_seconds=ready - started)

    def _store(self, results: Iterator[Result]) -> None:
        so_far = Summary()
        for result in results:
            with self._writing():
                self.journal.add(result)
            self._done.add(result.index)
            self.tokens += result.counts.get("tokens", 0) + result.counts.get("repeated_tokens", 0)
            so_far.add(result)
            self._check_lost(so_far)

    def _check_lost(self, summary: Summary) -> None:
        """Stop if most answers are lost. Only real responses show how many later turns fit."""
        if not self.files.trained_on:
            self._prompts.check_lost(summary.counts["lost"], summary.problems, _WORK_IS_KEPT)

    def _defer_server_failures(
        self, results: Iterator[Result], backend: EndpointBackend
    ) -> Iterator[Result]:
        """Hold back the results that the server failed, and yield them after all the others.

        They are yielded only if the fault seems to lie in their records: they are few, and the
        server still answers a trial request afterwards. Otherwise this raises ``ServerFailure``.
        """
        share = self._generator.config.data.max_bad_share
        records_per_rank = self._prompts.total / self._generator.launch.ranks
        # ``too_many`` tolerates a few failures, which in a short job may be most of the records.
        max_failures = max(1, records_per_rank * max(share, 0.5))
        failed = []
        for result in results:
            if not result.server_failed:
                yield result
                continue
            failed.append(result)
            if too_many(len(failed), records_per_rank, share) or len(failed) > max_failures:
                raise ServerFailure(
                    f"generate.endpoint failed {plural(len(failed), 'record')}, more than "
                    f"data.max_bad_share ({share:g}) allows. The first is {failed[0].problem}\n"
                    f"Mend the server, or raise that share to go without them. {_WORK_IS_KEPT}"
                )
        if failed:
            backend.probe(self._generator.trial_request())  # Raises if the server refuses it.
        yield from failed

    def _writing(
        self, remedy: str = f"Make room, or put that right. {_WORK_IS_KEPT}"
    ) -> AbstractContextManager[None]:
        """A context that turns a failed write into an error for the user."""
        problem = f"{self.files.out_key}: cannot write beside {self.out}"
        return explained(problem, OSError, remedy=remedy)

    def _show_progress(self) -> None:
        self._generator.terminal.progress("prompt", self.journal.count_done(), self._prompts.total)

    def _describe_speed(self, startup_seconds: float) -> str:
        launch = self._generator.launch
        who = f"Rank {launch.rank}" if launch.ranks > 1 else "It"
        work = f"{self.seconds:,.1f} s for {len(self._pending):,} prompts"
        rate = f": {self.tokens / self.seconds:,.0f} tokens/s" if self.tokens else ""
        speed = f"{who} took {startup_seconds:,.1f} s to start, and {work}{rate}."
        drafts = self._generator.describe_drafts()
        return f"{speed} {drafts}" if drafts else speed

    def _describe_output(self, summary: Summary) -> str:
        """What was written, and everything in it that the user might not expect."""
        counts = summary.counts
        tokens = "" if counts["without_ids"] else f", {counts['tokens']:,} tokens"
        lines = [
            f"Wrote {self.out}: {plural(counts['conversations'], 'conversation')}, "
            f"{plural(counts['responses'], 'response')}{tokens}."
        ]
        for name, label in _COUNT_LABELS.items():
            if counts[name]:
                lines.append(f"{label}: {counts[name]:,}")
        lines += [f"  {problem}" for problem in summary.problems]
        if counts["ended_early"] + counts["skipped"] > len(summary.problems):
            lines.append(f"  All are listed in {self.journal.problems_file}")
        if counts["server_failed"]:
            lines.append(
                f"The endpoint failed {counts['server_failed']:,} of these. "
                "The same command asks for them again."
            )
        if summary.earlier_output:
            lines.append(f"The earlier output is now {summary.earlier_output}")
        return "\n".join(lines)


def _standalone_generator(config: RunConfig, target: Target, served: ServedSampling) -> Generator:
    launch = Launch.from_environment()
    terminal = Terminal(launch.rank == 0, stderr=True)
    generator = AutoGenerator(config, target, served.sampling, launch, terminal)
    announce_sampling(served, terminal)
    return generator


def _run_standalone(job: GenerationJob) -> None:
    """Do a job as the ``generate`` command does, with no process group between the ranks."""
    if job.complete:
        return
    speed = job.answer()
    summary = job.finish()
    if summary:
        show(summary)
    elif not job.out.exists():
        launch = Launch.from_environment()
        condition = "" if launch.single_host else ", if that is on a shared file system"
        # Every rank says it, since a host that shares no folder with rank 0 may not share its
        # terminal either.
        Terminal(stderr=True).say(
            f"Rank {launch.rank} has done its share. "
            f"The last rank to finish writes {job.out}{condition}."
        )
    if speed:
        print(speed, flush=True)
