"""What ``generate.drafter`` does to the time that the responses take, for ``plan``."""

import math
from dataclasses import dataclass

from ds_dflash.config.schema import RunConfig
from ds_dflash.decoding.served import served_sampling
from ds_dflash.exports.files import read_shape
from ds_dflash.planning.acceptance import length_of_finished_drafter
from ds_dflash.planning.corpus import Corpus
from ds_dflash.planning.cost_model import TargetCost
from ds_dflash.planning.data_stats import DataStats
from ds_dflash.planning.drafting_cost import DraftingCost
from ds_dflash.planning.first_drafter import Share, first_share, first_training
from ds_dflash.planning.gpus import Gpu
from ds_dflash.target.model import Target


@dataclass(frozen=True)
class DraftedResponses:
    """Responses that a drafter helps to write, or that stop after a first share to see if it pays.

    The estimates are None on a device whose speed is not known.
    """

    relative_time: float | None = None
    """The time of all responses, over that without a drafter."""
    accepted_length: float | None = None
    first_prompts: int | None = None
    """The first share. None for a drafter that exists already."""
    epochs: int | None = None
    """Of the first drafter. None if none is trained."""
    training_seconds: float | None = None
    """With its loading and compiling."""


def drafted_responses(
    config: RunConfig, target: Target, stats: DataStats, gpu: Gpu | None, ranks: int
) -> DraftedResponses | None:
    """What a launch on so many ``ranks`` would do. None if it writes in one go, with no drafter."""
    if not stats.unanswered or config.generate.endpoint:
        return None
    corpus = Corpus.joined(stats.unanswered)
    engines = 1 if config.topology.share_gpu else ranks
    total = corpus.conversations

    def plain_seconds(gpu: Gpu, prompts: int) -> float:
        return TargetCost(config, target, gpu).writing_seconds(corpus, prompts / engines)

    if config.generate.given_drafter:
        shape = read_shape(config.generate.given_drafter)
        if gpu is None:
            return DraftedResponses()
        length = length_of_finished_drafter(served_sampling(config, target).sampling.temperature)
        cost = DraftingCost(config, target, shape, gpu)
        speed = cost.decoding_speed(corpus, math.ceil(total / engines), length)
        seconds = corpus.writing_seconds(speed, total / engines)
        return DraftedResponses(seconds / plain_seconds(gpu, total), length)

    prompts = first_share(config, target, stats, gpu, ranks)
    if prompts is None:
        return None
    share = Share(
        prompts=prompts,
        prompt_tokens=prompts * corpus.prompt_tokens,
        response_tokens=prompts * corpus.response_tokens,
        turns=corpus.turns,
        images=corpus.images,
        image_stats=stats.images,
    )
    training = first_training(config, target, share, total - prompts, gpu, ranks)
    if gpu is None:
        return DraftedResponses(first_prompts=prompts, epochs=training.epochs)
    in_one_go = plain_seconds(gpu, total)
    in_two = plain_seconds(gpu, prompts) + plain_seconds(gpu, total - prompts)
    if not training.should_train:
        return DraftedResponses(in_two / in_one_go, first_prompts=prompts)
    assert training.seconds is not None and training.saved_seconds is not None
    gain = training.seconds + training.saved_seconds
    return DraftedResponses(
        relative_time=(in_two - gain) / in_one_go,
        accepted_length=training.accepted_length,
        first_prompts=prompts,
        epochs=training.epochs,
        training_seconds=training.seconds,
    )
