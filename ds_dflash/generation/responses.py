"""One rank's share of the responses to a file of prompts."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from ds_dflash.config.schema import RunConfig
from ds_dflash.data.files.permissions import ReadAccess
from ds_dflash.data.files.sources import resolve
from ds_dflash.data.tokens.source_report import too_many
from ds_dflash.distributed.launch import Launch
from ds_dflash.errors import UserError, explained
from ds_dflash.generation.backend import ServerFailure
from ds_dflash.generation.endpoint import EndpointBackend
from ds_dflash.generation.journal import FLAGS, Journal, Naming, Summary, journal_folder
from ds_dflash.generation.journal_log import Entry
from ds_dflash.generation.journal_summary import describe
from ds_dflash.generation.matching import Matcher
from ds_dflash.generation.prompt_file import PROMPTS, PromptFile
from ds_dflash.generation.responder import Responder
from ds_dflash.generation.run_record import as_in_journal, recorded_settings
from ds_dflash.terminal import Terminal, plural, show

_KEPT = "Finished conversations are kept, and the same command resumes."
Checkpointed = Mapping[str, Any] | None
"""The settings of the run's newest checkpoint. None if it has no checkpoints."""


def generate(config: RunConfig, prompts: str, out: Path) -> None:
    """Answer this rank's share of `prompts`. The last rank to finish writes `out`."""
    if out.suffix != ".jsonl":
        raise UserError(f"--out must name a .jsonl file, not '{out}'.")
    _work_alone(Assignment(_responder(config), prompts, out))


def generate_for_run(config: RunConfig, checkpointed: Checkpointed) -> None:
    """The same for the files that a launch would begin by writing."""
    responder = _responder(config)
    for assignment in assignments(responder, checkpointed):
        _work_alone(assignment)


def assignments(responder: Responder, checkpointed: Checkpointed) -> list["Assignment"]:
    """For ``data.prompts``, and for any ``data.eval`` beside it."""
    return [
        Assignment(responder, *each, checkpointed)
        for each in _files(responder.config, checkpointed)
    ]


def check_responses(config: RunConfig, checkpointed: Checkpointed) -> None:
    """Refuse the responses in output_dir, whole or not, if a launch would. Nothing is written."""
    for prompts, out, naming in _files(config, checkpointed):
        if out.exists() or journal_folder(out, naming).exists():
            responder = Responder(config, Launch(), Terminal(leads=False))
            files = _Files(responder, prompts, out, naming, checkpointed)
            if not files.accept_without_journal():
                files.journal.check()


def _files(config: RunConfig, checkpointed: Checkpointed) -> list[tuple[str, Path, Naming]]:
    trained_on = checkpointed is not None
    return [
        (*file, Naming(key, "output_dir", trained_on)) for key, file in config.prompt_files.items()
    ]


class _Files:
    """A file of prompts, and what is stored of its responses. Making one writes nothing."""

    def __init__(
        self,
        responder: Responder,
        prompts: str,
        out: Path,
        naming: Naming,
        checkpointed: Checkpointed,
    ) -> None:
        self._responder = responder
        config = responder.config
        self.source = PromptFile(prompts, config.data, naming.prompts, answered=out.exists())
        # A run that has trained on its responses has accepted what they lack.
        if not naming.trained_on:
            self.source.require_answerable(responder.turns)
        self._recorded = recorded_settings(config, checkpointed) if naming.is_run else {}
        served = bool(config.generate.endpoint or self._recorded.get("generate.endpoint"))
        self.matcher = Matcher(self.source, responder.turns, served)
        settings = responder.settings | {
            PROMPTS: f"{self.source.total} rows with hash {self.source.digest}"
        }
        audience = ReadAccess.of(resolve(prompts), config.data, out.parent)
        self.journal = Journal(out, settings, self.source.total, naming, audience, self.matcher)

    def accept_without_journal(self) -> bool:
        """False if the journal is there to decide."""
        if not self.journal.was_left_behind:
            return False
        self.journal.check_without_it(as_in_journal(self._recorded, self._responder.config))
        if not self._recorded:
            self._responder.terminal.say(
                f"warning: {self.journal.out} answers these prompts, but no file there says with which target and "
                "sampling. It is taken for this config's; if it is not, move it away."
            )
        return True


class Assignment:
    """Making one reads the prompts, and finds out which of this rank's are still to be answered."""

    def __init__(
        self,
        responder: Responder,
        prompts: str,
        out: Path,
        naming: Naming = FLAGS,
        checkpointed: Checkpointed = None,
    ) -> None:
        self._responder, self.out, self._naming = responder, out, naming
        launch, say = responder.launch, responder.terminal.say
        files = _Files(responder, prompts, out, naming, checkpointed)
        self._source = source = files.source
        self._journal = files.journal
        say(f"Read {source.report.account.describe(prompts)}.")
        for note in source.warnings():
            say(f"warning: {note}")
        with self._writing("Make room, or choose another folder."):
            done = None if files.accept_without_journal() else self._journal.start()
        for note in self._journal.restrict():
            say(f"warning: {note}")
        self.complete = done is None
        self.share = (
            set() if done is None else set(range(launch.rank, source.total, launch.ranks)) - done
        )
        self.tokens, self.seconds = 0, 0.0
        """What ``answer`` has written, and the time that it took once the target was ready."""
        if done is None:
            say(f"{out} is already complete.")
            if unanswered := files.matcher.unanswered:
                say(
                    f"warning: it has no response to {plural(unanswered, 'prompt')} that could now be answered."
                )
        elif done:
            say(f"Resuming: {len(done):,} of {source.total:,} prompts are done.")

    def answer(self, moving: Callable[[], None] = lambda: None) -> str | None:
        """Put the share in the journal, and say how fast that was. ``moving`` is called while all goes well."""
        try:
            pace = self._answer(moving) if self.share else None
        except ServerFailure as error:
            if not self.out.exists():
                raise
            # An earlier run has accepted the output with these gaps, and a script may run again without its server.
            pace, responder = None, self._responder
            terminal = Terminal(stderr=True) if responder.launch.rank else responder.terminal
            terminal.say(f"warning: {self.out} keeps the gaps that the endpoint left. {error}")
        self._source.require_unchanged()
        if self._responder.template_has_changed:
            raise UserError(
                f"data.chat_template changed while the prompts were answered. Put it back. {_KEPT}"
            )
        return pace

    def finish(self, all_have_answered: bool = False) -> str | None:
        """Write the output and describe it, unless some rank is still at work or has already done so."""
        if self.complete:
            return None
        with self._writing():
            summary = self._journal.finish(
                range(self._source.total) if all_have_answered else self.share, self._accept
            )
        return describe(summary, self._journal) if summary else None

    def _accept(self, summary: Summary) -> None:
        """Only the responses' own lengths tell how many later turns fit."""
        if not self._naming.trained_on:
            self._source.check_lost(summary.counts["lost"], summary.examples, _KEPT)

    def _answer(self, moving: Callable[[], None]) -> str:
        responder, journal, started = self._responder, self._journal, time.perf_counter()
        launch, terminal = responder.launch, responder.terminal
        rows = ((index, row) for index, row in self._source.rows() if index in self.share)

        def tick() -> None:
            moving()
            if terminal.progress_is_due:
                terminal.progress("prompt", journal.count_done(), journal.total)

        try:
            backend, batch_size = responder.backend(len(self.share))
            ready = time.perf_counter()
            # Twice the batch, so that a prompt is waiting whenever there is room for one.
            entries = responder.turns.answer(rows, backend, 2 * batch_size, tick)
            if isinstance(backend, EndpointBackend):
                entries = _while_the_server_works(
                    entries, backend, responder, journal.total / launch.ranks
                )
            so_far = Summary()
            for entry in entries:
                with self._writing():
                    journal.add(entry)
                self.tokens += entry.counts.get("tokens", 0)
                so_far.add(entry)
                self._accept(so_far)
            terminal.progress("prompt", journal.count_done(), journal.total)
        except torch.OutOfMemoryError:
            raise UserError(
                "The GPU ran out of memory; another process may have taken some. Finished conversations are kept: run "
                "the same command again, with a lower generate.batch_size if it recurs."
            ) from None
        finally:
            terminal.close()
        self.seconds, who = (
            time.perf_counter() - ready,
            f"Rank {launch.rank}" if launch.ranks > 1 else "It",
        )
        rate = f": {self.tokens / self.seconds:,.0f} tokens/s" if self.tokens else ""
        work = f"{self.seconds:,.1f} s for {len(self.share):,} prompts"
        return f"{who} took {ready - started:,.1f} s to start, and {work}{rate}."

    def _writing(
        self, remedy: str = f"Make room, or put that right. {_KEPT}"
    ) -> AbstractContextManager[None]:
        return explained(
            f"{self._naming.place}: cannot write beside {self.out}", OSError, remedy=remedy
        )


def _responder(config: RunConfig) -> Responder:
    launch = Launch.from_environment()
    return Responder(config, launch, Terminal(launch.rank == 0, stderr=True))


def _work_alone(assignment: Assignment) -> None:
    """Without a word to any other ranks."""
    if assignment.complete:
        return
    launch, out, pace = Launch.from_environment(), assignment.out, assignment.answer()
    if summary := assignment.finish():
        show(summary)
    elif not out.exists():
        # Every rank says it, since a host that shares no folder with rank 0 may not share its terminal either.
        told = f"Rank {launch.rank} has done its share. The last rank to finish writes {out}"
        Terminal(stderr=True).say(
            told + ("." if launch.single_host else ", if that is on a shared file system.")
        )
    if pace:
        print(pace, flush=True)


def _while_the_server_works(
    entries: Iterator[Entry], backend: EndpointBackend, responder: Responder, rows: float
) -> Iterator[Entry]:
    """Those that it failed come last, and only if the rows are to blame: they are few, and it still answers others."""
    share, failed = responder.config.data.max_bad_share, []
    for entry in entries:
        if not entry.failed:
            yield entry
            continue
        failed.append(entry)
        # A short job in which most rows fail is no success either.
        if too_many(len(failed), rows, share) or len(failed) > max(1, rows * max(share, 0.5)):
            raise ServerFailure(
                f"generate.endpoint failed {plural(len(failed), 'row')}, more than data.max_bad_share ({share:g}) "
                f"allows. The first is {failed[0].note}\n"
                f"Mend the server, or raise that share to go without them. {_KEPT}"
            )
    if failed:
        backend.probe(responder.trial())
    yield from failed
