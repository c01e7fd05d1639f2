"""The job's first phase: every rank has the target answer its share of the prompts."""

import time
from functools import partial

import torch

from ds_dflash.config.schema import RunConfig
from ds_dflash.distributed.launch import Launch
from ds_dflash.distributed.rank import Rank
from ds_dflash.generation.responder import Responder
from ds_dflash.generation.responses import assignments, check_responses
from ds_dflash.kernels.precision import check_precision
from ds_dflash.planning.foresight import foresee
from ds_dflash.planning.preflight import preflight
from ds_dflash.run.bill import Bill
from ds_dflash.run.startup import show_preparing
from ds_dflash.run.tracking import open_tracker
from ds_dflash.tracking.tracker import last_settings, set_aside
from ds_dflash.training.checkpoints.history import checkpoint_settings, has_checkpoints

_POLL_S = 0.2


def answer_prompts(config: RunConfig, rank: Rank, bill: Bill) -> None:
    """A collective. Afterwards every host sees the files of responses, and no rank holds the target."""
    world, outputs = rank.world, [out for _, out in config.prompt_files.values()]
    if rank.leads:
        world.put("unanswered", not all(out.exists() for out in outputs))
    rank.waiting("waiting for rank 0 to look for responses")
    if world.get("unanswered"):
        _open_run(config, rank)
        bill.enter("responses")
        rank.if_stopped = "Stopped before training began. Finished responses are kept, and the same command resumes."
        _answer_together(config, rank)
        rank.release()
        if rank.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(rank.device)
    elif rank.leads:
        _check_answers(config, rank)
    rank.waiting("waiting for rank 0 to write the responses")
    world.gather("written")
    rank.working("looking for the responses in output_dir, which all hosts must share")
    # A network file system remembers for a while that a name was missing.
    while not all(out.exists() for out in outputs):
        time.sleep(_POLL_S)


def _open_run(config: RunConfig, rank: Rank) -> None:
    if rank.leads:
        rank.starting("checking the config and reading the prompts")
        _check_ahead(config, rank)
        if has_checkpoints(config.output_dir):
            rank.terminal.say(
                "warning: output_dir has checkpoints but lacks their responses. They resume only if these come out "
                "the same again; put the files back if you have them."
            )
        elif last_settings(config.output_dir):
            kept = set_aside(config.output_dir)
            rank.terminal.say(
                f"The last launch had other responses and left no checkpoint. Its metrics are in {kept}."
            )
        open_tracker(rank)
    rank.waiting("waiting for rank 0 to check the config")
    rank.world.gather("foreseen")


def _check_ahead(config: RunConfig, rank: Rank) -> None:
    """No hour should go into responses for a run that cannot train."""
    check_responses(config, checkpoint_settings(config.output_dir))
    setup = foresee(
        config,
        [member.node for member in rank.world.members],
        progress=partial(show_preparing, rank),
    )
    rank.terminal.close()
    check_precision(setup.config, rank.device)
    on_gpu = rank.device.type == "cuda"
    preflight(setup, torch.cuda.get_device_properties(rank.device).total_memory if on_gpu else None)


def _answer_together(config: RunConfig, rank: Rank) -> None:
    rank.starting("reading the prompts")
    responder = Responder(config, rank.world.launch, rank.terminal, rank.device)
    files = assignments(responder, checkpoint_settings(config.output_dir))
    for each in files:
        rank.working("loading the target to write responses", "failure.startup_timeout_s")
        each.answer(lambda: rank.working("writing responses"))
    rank.waiting("waiting for the other ranks to write their responses")
    spent = sum(each.tokens for each in files), sum(each.seconds for each in files)
    tokens, seconds = zip(*rank.world.gather("answered", spent), strict=True)
    if rank.leads:
        rank.working("joining the responses", "failure.startup_timeout_s")
        for summary in filter(None, (each.finish(all_have_answered=True) for each in files)):
            rank.terminal.say(summary)
        if sum(tokens):
            rank.log(0, {"responses/tokens_per_s": (rate := sum(tokens) / max(seconds))})
            rank.terminal.say(f"The responses took {max(seconds):,.1f} s, at {rate:,.0f} tokens/s.")


def _check_answers(config: RunConfig, rank: Rank) -> None:
    """The files must be this config's. What a server failed is asked again, unless training has begun without it."""
    rank.starting("comparing the responses with the prompts")
    checkpointed = checkpoint_settings(config.output_dir)
    for each in assignments(Responder(config, Launch(), rank.terminal, rank.device), checkpointed):
        if not each.complete and checkpointed is None:
            each.answer(lambda: rank.working("writing responses"))
            rank.terminal.say(each.finish() or "")
