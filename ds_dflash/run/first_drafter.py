"""``generate.drafter: auto`` in a launch: answer a first share, and train on it if that pays.

The lead makes each decision and tells the other ranks. A drafter changes no response, so whatever
stands in the way of a first drafter costs only time: the launch says why, and goes on without one.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ds_dflash.device import device_name
from ds_dflash.distributed.topology import split_ranks
from ds_dflash.distributed.verdict import Stopped
from ds_dflash.errors import UserError, reason
from ds_dflash.generation.first_drafter import AutoGenerator, FirstDrafterFolder
from ds_dflash.generation.first_share import FirstShare
from ds_dflash.generation.job import GenerationJob
from ds_dflash.planning.corpus import Corpus
from ds_dflash.planning.data_stats import DataStats
from ds_dflash.planning.first_drafter import FirstTraining, Share, first_share, first_training
from ds_dflash.planning.gpus import gpu_of_device
from ds_dflash.planning.memory import gpu_capacity
from ds_dflash.run.first_training import first_config, fit_checkpoint_to, train_first_drafter
from ds_dflash.run.phase_timer import PhaseTimer
from ds_dflash.run.preflight import Preflight
from ds_dflash.run.rank import Rank
from ds_dflash.run.startup import Startup
from ds_dflash.target.model import Target
from ds_dflash.terminal import plural
from ds_dflash.training.checkpoints.folder import Checkpoints


class FirstDrafter:
    """One rank's way to a first drafter, which the ``generator`` of these ``jobs`` then uses."""

    def __init__(
        self,
        generator: AutoGenerator,
        target: Target,
        jobs: Sequence[GenerationJob],
        rank: Rank,
        startup: Startup,
        timer: PhaseTimer,
    ) -> None:
        self._generator = generator
        self._config = generator.config
        self._target = target
        self._rank = rank
        self._startup = startup
        self._timer = timer
        self._folder = FirstDrafterFolder(self._config.folder)
        self._ranks = len(rank.world.members)
        self._gpu = gpu_of_device(device_name(rank.device), gpu_capacity())
        self._open_jobs = [job for job in jobs if not job.complete]
        training_jobs = [job for job in jobs if job.files.prompts_key != "data.eval"]
        self._job_ids = [job.journal.settings_id for job in training_jobs]
        self._share_jobs = [job for job in training_jobs if not job.complete]
        self._checked: Preflight | None = None
        """On the lead, the first drafter's run once it has passed the checks."""

    def run(self, stats: DataStats | None) -> dict[GenerationJob, list[int]]:
        """Return the records that are left of each job that gave a share. It is a collective.

        Only the lead has the ``stats`` that are expected of the data.
        """
        if self._config.generate.drafter != "auto" or self._config.generate.endpoint:
            return {}
        rank = self._rank
        with rank.world.own_keys("first drafter"):
            size = self._from_lead("share", lambda: self._choose_share(stats))
            if size is None:
                return {}
            share = FirstShare(self._share_jobs, size)
            tokens, seconds = self._answer(share)
            self._timer.enter("first drafter")
            budget = self._from_lead(
                "budget", lambda: self._choose_budget(share, stats, tokens, seconds)
            )
            if budget is not None:
                self._train(share, *budget)
        self._timer.enter("responses")
        return share.others()

    def _answer(self, share: FirstShare) -> tuple[int, float]:
        """Return the tokens that this launch has written, and the slowest rank's seconds."""
        state = self._rank.state
        for job, records in share.records.items():
            state.working("loading the target to write responses", "failure.startup_timeout_s")
            job.answer(lambda: state.working("writing responses"), records)
        state.waiting("waiting for the other ranks to answer the first share")
        self._rank.files.send_logs()
        own = [sum(job.tokens for job in share.records), sum(job.seconds for job in share.records)]
        tokens, seconds = zip(*self._rank.world.gather("answered", own), strict=True)
        return sum(tokens), max(seconds)

    def _train(self, share: FirstShare, epochs: int, rows: int | None) -> None:
        rank = self._rank
        self._startup.import_deepspeed()
        # The engine is still loaded, so nothing is lost if the share cannot be trained on.
        length = self._from_lead("length", lambda: self._prepare(share, epochs, rows))
        if length is None:
            return
        self._generator.unload()
        rank.free_memory()
        self._await_file(self._folder.files.responses.exists)
        is_exported = train_first_drafter(self._startup_for(length), self._checked, rank)
        if rank.is_lead:
            self._folder.remove_training_files()
        kept = "Finished responses and the first drafter" if is_exported else "Finished responses"
        rank.state.stop_message = (
            f"Stopped before the run's own training began. {kept} are kept, "
            "and the same command resumes."
        )
        rank.state.can_save = False
        # The request came too late to stop a step.
        if rank.state.any_rank_stops and rank.is_lead:
            raise Stopped(rank.state.stop_message)
        if is_exported:
            self._await_file(lambda: self._folder.has_export)

    def _startup_for(self, length: Mapping[str, int]) -> Startup:
        config = first_config(self._config, self._target, self._generator.sampling, length)
        return self._startup.of_inner_run(config)

    def _from_lead(self, key: str, decide: Callable[[], Any]) -> Any:
        """What the lead decides, on every rank."""
        rank = self._rank
        if rank.is_lead:
            rank.state.working("deciding on a first drafter", "failure.startup_timeout_s")
            rank.world.put(key, decide())
        rank.state.waiting("waiting for rank 0 to decide on a first drafter")
        return rank.world.get(key)

    def _await_file(self, exists: Callable[[], bool]) -> None:
        self._rank.await_files(f"looking for rank 0's files in {self._folder.files.root}", exists)

    # On the lead

    def _choose_share(self, stats: DataStats | None) -> int | None:
        """The number of prompts in the share. None if the ranks are to answer all in one go."""
        assert stats is not None
        folder = self._folder
        begun = folder.share_size(self._job_ids)
        if (begun or folder.is_foreign) and folder.has_drafter_for(self._fingerprint()):
            folder.remove_training_files()
            return None
        if folder.is_foreign:
            self._decline(f"ds-dflash did not write {folder.files.root}, which is left alone")
            return None
        if not begun:
            folder.clear()
        # Any export that is left is half written, or damaged.
        folder.remove_export()
        given = self._config.generate.first_prompts
        # The best size depends on the ranks, but a share that has been begun stays as it is.
        size = given or begun
        size = size or first_share(self._config, self._target, stats, self._gpu, self._ranks)
        total = sum(job.journal.total for job in self._share_jobs)
        if size is None:
            unknown = f"the speed of this device ({device_name(self._rank.device)}) is not known"
            self._decline("it would save no time" if self._gpu else unknown)
            return None
        if size >= total:
            self._decline(f"a first share of {plural(size, 'prompt')} would leave no others")
            return None
        folder.begin(self._job_ids, size)
        self._say(f"answering a first share of {size:,} of the {total:,} prompts")
        return size

    def _choose_budget(
        self, share: FirstShare, stats: DataStats | None, tokens: int, seconds: float
    ) -> tuple[int, int | None] | None:
        """The most epochs and rows to train on, or None not to train.

        This launch wrote ``tokens`` in ``seconds``.
        """
        assert stats is not None
        counts = share.counts()
        prompts = counts["answered"]
        left = sum(job.journal.total - job.journal.count_done() for job in self._open_jobs)
        if not prompts or not left:
            self._decline("the first share has no response" if left else "no prompt is left")
            return None
        written = counts["tokens"] + counts["repeated_tokens"]
        expected = Corpus.joined(stats.unanswered)
        measured = Share(
            prompts=prompts,
            prompt_tokens=prompts * expected.prompt_tokens,
            response_tokens=counts["tokens"],
            # The rest of a resumed share is mostly a batch that drains.
            tokens_per_s=tokens / seconds if tokens == written else None,
            turns=counts["responses"] / prompts,
            images=expected.images,
            image_stats=stats.images,
        )
        advice = first_training(self._config, self._target, measured, left, self._gpu, self._ranks)
        rest = f"the other {plural(left, 'prompt')}"
        if Checkpoints(self._folder.files).steps():
            self._say(f"its training has begun, for {rest}")
            return advice.epochs, advice.rows
        if not advice.should_train:
            self._decline(f"on {rest}, it would not clearly pay{_estimates(advice)}")
            return None
        self._say(
            f"training for up to {plural(advice.epochs, 'epoch')} on {counts['tokens']:,} response "
            f"tokens, for {rest}{_estimates(advice)}"
        )
        return advice.epochs, advice.rows

    def _prepare(self, share: FirstShare, epochs: int, rows: int | None) -> dict[str, int] | None:
        """Pack the share's responses, and return the training's length. None if it cannot run."""
        self._rank.starting("preparing the first share")
        try:
            self._folder.write_responses(share.lines(self._target.eos_token_ids))
            return self._check_resuming() or self._check_within(epochs, rows)
        except (UserError, OSError) as error:
            self._decline(f"the first share cannot be trained on. {reason(error)}")
            return None

    def _check_resuming(self) -> dict[str, int] | None:
        """The length of a stopped training that can go on. One that cannot is deleted."""
        _, drafters = split_ranks(self._config.topology, self._ranks)
        checkpoints = Checkpoints(self._folder.files)
        with suppress(UserError):
            steps = fit_checkpoint_to(drafters, checkpoints)
            if steps:
                return self._check({"max_steps": steps})
        if checkpoints.steps():
            self._say("starting again, as its checkpoint is damaged or has other settings")
        self._folder.remove_checkpoints()
        return None

    def _check_within(self, epochs: int, rows: int | None) -> dict[str, int]:
        """The length of a new training, which takes no more ``rows`` than were found to pay.

        An epoch may have several times the expected rows, under a template that rewrites earlier
        turns.
        """
        length = self._check({"epochs": epochs})
        assert self._checked is not None
        train = self._checked.run.resolved.train
        steps = math.ceil(rows / train.rows_per_step) if rows else train.max_steps
        return self._check({"max_steps": steps}) if steps < train.max_steps else length

    def _check(self, length: dict[str, int]) -> dict[str, int]:
        """Make a run's checks for a training of this ``length``, which is returned."""
        self._checked = self._startup_for(length).preflight(has_responses=True)
        return length

    def _fingerprint(self) -> str:
        return self._target.fingerprint(self._config.data.cache_root)

    def _say(self, decision: str) -> None:
        self._rank.terminal.say(f"First drafter: {decision}.")

    def _decline(self, why: str) -> None:
        self._say(f"none, as {why}")


def _estimates(advice: FirstTraining) -> str:
    if advice.seconds is None or advice.saved_seconds is None:
        return ""
    gain = advice.seconds + advice.saved_seconds
    return f" (it should take {advice.seconds:,.0f} s, and gain {gain:,.0f} s)"
