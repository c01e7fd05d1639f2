"""The first drafter's folder, and writing responses with the drafter that is in it.

A launch trains the *first drafter* on a *first share* of its responses; see run/first_drafter.py.
Its folder in ``output_dir`` is that of a small run:

    share.json          the number of prompts in the share; it also marks the folder as ours
    responses.jsonl     the share's responses, until the drafter is trained
    checkpoints/        the same
    drafter/            the finished drafter
"""

import gc
import json
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress

import torch

from ds_dflash.disk import publish, write_whole
from ds_dflash.errors import UserError, reason
from ds_dflash.exports.files import CONFIG, trained_for
from ds_dflash.generation.generator import Generator
from ds_dflash.generation.local import LocalBackend
from ds_dflash.run_folder import RunFolder


class FirstDrafterFolder:
    """The first drafter's files in the folder of a ``run``. It deletes nothing of the user's."""

    def __init__(self, run: RunFolder) -> None:
        self.files = RunFolder(run.first_drafter)
        self._record = run.first_drafter / "share.json"

    @property
    def is_foreign(self) -> bool:
        """Whether the user has something of their own under the folder's name."""
        root = self.files.root
        if not root.is_dir():
            return root.exists() or root.is_symlink()
        # A kill may leave the record's draft.
        names = [path.name for path in root.iterdir() if path.suffix != ".partial"]
        return bool(names) and self._read_record() is None

    @property
    def has_export(self) -> bool:
        """Whether an export has been completed. Its config is written last."""
        return (self.files.drafter / CONFIG).exists()

    def has_drafter_for(self, target_fingerprint: str) -> bool:
        with suppress(UserError):
            return self.has_export and trained_for(self.files.drafter) == target_fingerprint
        return False

    def share_size(self, job_ids: Sequence[str]) -> int | None:
        """The prompts in the share that these jobs have begun, if they have begun one."""
        record = self._read_record()
        return record[1] if record and record[0] == list(job_ids) else None

    def begin(self, job_ids: Sequence[str], prompts: int) -> None:
        """Record a share. What was made of another one is deleted."""
        if self.share_size(job_ids) != prompts:
            self.clear()
            self.files.root.mkdir(exist_ok=True)
            write_whole(self._record, json.dumps({"jobs": job_ids, "prompts": prompts}))

    def write_responses(self, lines: Iterable[str]) -> None:
        """Write the share's responses. They are private, as the prompts may be."""
        draft = self.files.responses.with_suffix(".partial")
        draft.touch(0o600)
        with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(f"{line}\n" for line in lines)
        publish(draft, self.files.responses)

    def remove_checkpoints(self) -> None:
        if self._read_record():
            shutil.rmtree(self.files.checkpoints, ignore_errors=True)

    def remove_training_files(self) -> None:
        """Delete what only the training needs."""
        self.remove_checkpoints()
        if self._read_record():
            self.files.responses.unlink(missing_ok=True)
            self.files.responses.with_suffix(".partial").unlink(missing_ok=True)

    def clear(self) -> None:
        """Delete the drafter too."""
        self.remove_training_files()
        self.remove_export()

    def remove_export(self) -> None:
        if self._read_record():
            shutil.rmtree(self.files.drafter, ignore_errors=True)

    def _read_record(self) -> tuple[list[str], int] | None:
        """The jobs' IDs and the share's prompts. None if there is no record of ours."""
        with suppress(OSError, ValueError, TypeError, KeyError):
            record = json.loads(self._record.read_bytes())
            return list(record["jobs"]), int(record["prompts"])
        return None


class AutoGenerator(Generator):
    """With ``generate.drafter: auto``, it writes with the run's first drafter once there is one.

    It looks for that drafter whenever it has to load the target.
    """

    def _load(self) -> tuple[LocalBackend, int]:
        if self.config.generate.drafter != "auto":
            return super()._load()
        folder = FirstDrafterFolder(self.config.folder)
        if folder.has_drafter_for(self._target.fingerprint(self.config.data.cache_root)):
            self.terminal.say(f"Writing with the first drafter, in {folder.files.drafter}.")
            try:
                return self._load_with(str(folder.files.drafter))
            except (UserError, torch.OutOfMemoryError) as error:
                # Nobody asked for this drafter, and the responses are the same without it.
                self.terminal.warn(f"going on without the first drafter. {reason(error)}.")
            # The attempt may have left the target's weights in a cycle of references.
            gc.collect()
            torch.cuda.empty_cache()
        return self._load_with(None)
