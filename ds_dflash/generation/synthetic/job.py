"""Writing a run's prompts.jsonl, and deciding whether the one that is there still holds."""

import gc
import json
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import xxhash

from ds_dflash.config.data import SYNTHETIC_PROMPTS
from ds_dflash.config.schema import RunConfig
from ds_dflash.data.files.permissions import ReadAccess
from ds_dflash.data.real_prompts import Example, RealPrompts, example_parts, turn_hash
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.decoding.served import sampling_settings
from ds_dflash.disk import hash_files
from ds_dflash.distributed.launch import Launch
from ds_dflash.errors import UserError, explained
from ds_dflash.generation.generator import Generator
from ds_dflash.generation.job_settings import WEIGHTS, JobFiles, JobSettings
from ds_dflash.generation.journal import has_begun, journal_folder
from ds_dflash.generation.synthetic.briefs import Briefs
from ds_dflash.generation.synthetic.loop import TryLoop
from ds_dflash.generation.synthetic.methods import Method, Steps, TryMaker
from ds_dflash.generation.synthetic.selection import Selection, TryId, describe_faults
from ds_dflash.generation.synthetic.store import TryStore, Written, progress_folder, read_written
from ds_dflash.target.model import Target
from ds_dflash.terminal import Terminal, plural, show

PROMPT_SAMPLING = Sampling(temperature=0.9, top_p=0.95)
"""The prompts must vary, however the responses are sampled."""
_OWN_SETTINGS = {"max_new_tokens": 2048, "stop_loops": False, "drafter": None}
"""The responses' limits may change while the prompts stay. A drafter knows no user's turns."""
_EXAMPLES = "the real prompts that are not held out"
_WORK_IS_KEPT = "Finished prompts are kept, and the same command resumes."


class PromptJob:
    """One rank's work on ``data.synthetic_prompts``. Making one reads and writes nothing.

    ``checkpoint`` has the settings of the run's newest one, if any. The engine lasts as long as
    this object does.
    """

    def __init__(
        self,
        config: RunConfig,
        target: Target,
        checkpoint: Mapping[str, Any] | None,
        launch: Launch,
        terminal: Terminal,
        device: torch.device | None = None,
    ) -> None:
        assert config.data.synthetic_prompts
        generate = config.generate.model_copy(update=_OWN_SETTINGS)
        self._config = config.model_copy(update={"generate": generate})
        self._target = target
        self._launch = launch
        self._terminal = terminal
        self._device = device
        self._wanted = config.data.synthetic_prompts
        self._out = config.folder.prompts
        self._responses = JobFiles(
            str(self._out),
            config.folder.synthetic_responses,
            in_run=True,
            checkpoint_settings=checkpoint,
        )

    def is_complete(self) -> bool:
        """Whether the file is as the config asks. Raises if it is not, and may not be replaced."""
        checkpoint = self._responses.checkpoint_settings
        if checkpoint and checkpoint[SYNTHETIC_PROMPTS] != self._wanted:
            raise self._changed_error([self._describe_count(checkpoint[SYNTHETIC_PROMPTS])])
        written = read_written(self._out)
        exists = self._out.exists()
        if exists and written is None and self._responses.out.exists():
            # Only the record is gone. The responses' own check compares them with the file.
            written_count = len(self._out.read_bytes().splitlines())
            if written_count != self._wanted:
                raise self._changed_error([self._describe_count(written_count)])
            return True
        if exists and not (written and _has_hash(self._out, written.file_hash)):
            raise UserError(
                f"output_dir: data.synthetic_prompts would overwrite your {self._out}, which is "
                "not as a run wrote it. Move it, or choose another folder. Once it is elsewhere, "
                "data.prompts can name it."
            )
        if written is None:
            _ = self._examples  # Raises if the real data has none.
            return False
        # A checkpoint has its own record of the target and the data, and refuses other ones.
        changes = [] if checkpoint and exists else self._changes(written)
        if changes and has_begun(self._responses):
            raise self._changed_error(changes)
        return exists and not changes

    def write(self, on_step: Callable[[], None] = lambda: None) -> str | None:
        """Make tries until there are enough prompts, and see that the file has them.

        Returns a description of the file, unless it was complete or another rank wrote it.
        ``on_step`` is called again and again while the work advances.
        """
        with self._writing(), self._store.lock:
            if self.is_complete():
                return None
        methods = [Method.ASKING] if self._config.generate.endpoint else list(Method)
        selection = Selection(self._wanted, methods, self._real.turns)
        self._store.read_new()
        selection.advance(self._store.tries)
        if not selection.is_complete:
            self._make_tries(selection, on_step)
        records = (
            self._briefs[key.number].record(turns) for key, turns in selection.prompts.items()
        )
        with self._writing(), self._store.lock:
            if self.is_complete():
                return None
            settings = self._settings.dump(self._settings.job_id)
            earlier = self._store.publish(records, self._wanted, settings)
        return self._describe(selection, earlier)

    def restrict_permissions(self) -> None:
        """Make the files as private as the examples have become since."""
        for note in self._access.restrict(progress_folder(self._out), self._out):
            self._terminal.warn(note)

    def _make_tries(self, selection: Selection, on_step: Callable[[], None]) -> None:
        terminal = self._terminal
        terminal.say(f"Writing {plural(self._wanted, 'prompt')}, {self._describe_kind()}.")
        if selection.judged:
            terminal.say(f"Resuming: {len(selection.prompts):,} of them are written.")
        generator = self._generator
        maker = TryMaker(generator.requests, generator.parser, self._target.tokenizer)
        notes_shown = 0

        def begin(key: TryId) -> Steps:
            name = f"prompt {self._config.seed} {key.method:d} {key.number}"
            return maker.steps(key.method, self._briefs[key.number], name)

        def report_step() -> None:
            nonlocal notes_shown
            on_step()
            for note in selection.notes[notes_shown:]:
                terminal.warn(f"{note}\nThe target is asked for prompts instead.")
            notes_shown = len(selection.notes)
            if terminal.progress_is_due or selection.is_complete:
                terminal.progress("written prompt", len(selection.prompts), self._wanted)

        try:
            backend, batch_size = generator.backend(self._wanted)
            loop = TryLoop(selection, self._store, begin, backend, batch_size, self._launch)
            with self._writing():
                loop.run(report_step)
        except torch.OutOfMemoryError:
            raise UserError(
                "The GPU ran out of memory; another process may have taken some. "
                f"{_WORK_IS_KEPT} Lower generate.batch_size if it recurs."
            ) from None
        finally:
            terminal.close()

    # What the work is made of

    @cached_property
    def _real(self) -> RealPrompts:
        return RealPrompts(self._config.data, self._target.tokenizer)

    @cached_property
    def _examples(self) -> list[Example]:
        return self._real.examples()

    @cached_property
    def _briefs(self) -> Briefs:
        return Briefs(self._examples, self._config.data.system, self._config.seed)

    @cached_property
    def _generator(self) -> Generator:
        return Generator(
            self._config, self._target, PROMPT_SAMPLING, self._launch, self._terminal, self._device
        )

    @cached_property
    def _settings(self) -> JobSettings:
        """All that decides the tries. How many are wanted does not."""
        ignored = {*sampling_settings(PROMPT_SAMPLING), "generate.context_tokens"}
        settings = self._generator.settings
        if WEIGHTS in settings:
            ignored.add("target.model")  # The same weights may move to another folder.
        kept = {key: value for key, value in settings.items() if key not in ignored}
        examples = [self._config.data.system, *map(asdict, self._examples)]
        digest = xxhash.xxh64_hexdigest(json.dumps(examples, default=str).encode())
        described = f"{len(self._examples)} with hash {digest}"
        return JobSettings(kept | {_EXAMPLES: described}, SYNTHETIC_PROMPTS)

    @cached_property
    def _access(self) -> ReadAccess:
        data = self._config.data
        return ReadAccess.of(example_parts(data), data, self._out.parent)

    @cached_property
    def _store(self) -> TryStore:
        return TryStore(self._out, self._settings.job_id, self._access)

    # Comparing the file with the config

    def _changes(self, written: Written) -> list[str]:
        stored = self._settings.parse(written.settings.encode())
        changes = self._settings.describe_changes(stored.settings)
        if written.prompts != self._wanted:
            changes.append(self._describe_count(written.prompts))
        if not changes and self._out.exists() and self._has_real_turn():
            changes.append("  the held-out prompts: they now include written ones")
        return changes

    def _has_real_turn(self) -> bool:
        with self._out.open("rb") as file:
            messages = (message for line in file for message in json.loads(line)["messages"])
            turns = (message["content"] for message in messages if message["role"] == "user")
            return not self._real.turns.isdisjoint(map(turn_hash, turns))

    # Messages

    def _describe_count(self, earlier: int | None) -> str:
        return f"  {SYNTHETIC_PROMPTS}: was {json.dumps(earlier)}, is {self._wanted}"

    def _changed_error(self, changes: list[str]) -> UserError:
        responses = self._responses
        if responses.trained_on:
            heading = f"The run in {self._out.parent} has trained with other prompts:"
            advice = (
                "Put the settings back, or choose another output_dir, where data.train can name "
                "this run's responses and drafter.init_from an export."
            )
        else:
            heading = f"{self._out} was written with other settings, and has responses:"
            advice = (
                f"Put them back, choose another output_dir, or move {responses.out} and "
                f"{journal_folder(responses)} away to have the new prompts answered."
            )
        return UserError("\n".join([heading, *changes, advice]))

    def _describe_kind(self) -> str:
        if not self._examples:
            return "on a broad mix of tasks and topics"
        which = " without images, as the target writes only text" if self._real.has_images else ""
        return f"like {plural(len(self._examples), 'real one')}{which}"

    def _describe(self, selection: Selection, earlier: Path | None) -> str:
        with_follow_ups = sum(len(turns) > 1 for turns in selection.prompts.values())
        lines = [
            f"Wrote {self._out}: {plural(self._wanted, 'model-generated prompt')}, "
            f"{with_follow_ups:,} with follow-up turns."
        ]
        if selection.faults:
            lines.append(
                f"Tries left out, of {selection.judged:,}: {describe_faults(selection.faults)}"
            )
        if earlier:
            lines.append(f"The earlier prompts are now {earlier}")
        return "\n".join(lines)

    def _writing(self) -> AbstractContextManager[None]:
        remedy = f"Make room, or put that right. {_WORK_IS_KEPT}"
        return explained(f"output_dir: cannot write beside {self._out}", OSError, remedy=remedy)


def generate_prompts(
    config: RunConfig, target: Target, checkpoint: Mapping[str, Any] | None
) -> None:
    """Do this rank's part as the ``generate`` command does, and free the engine."""
    launch = Launch.from_environment()
    terminal = Terminal(launch.rank == 0, stderr=True)
    job = PromptJob(config, target, checkpoint, launch, terminal)
    summary = job.write()
    job.restrict_permissions()
    if summary:
        show(summary)
    # The next engine sizes its cache by the memory that is free.
    del job
    gc.collect()
    torch.cuda.empty_cache()


def check_prompts(config: RunConfig, target: Target, checkpoint: Mapping[str, Any] | None) -> bool:
    """Raise if a launch would refuse the run's prompts.jsonl, and say whether it is complete."""
    return PromptJob(config, target, checkpoint, Launch(), Terminal(leads=False)).is_complete()


def _has_hash(path: Path, expected: str) -> bool:
    return path.is_file() and hash_files(path) == expected
