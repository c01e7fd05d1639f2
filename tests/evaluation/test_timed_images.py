"""The contexts from which rounds are timed, for prompts with images."""

import random

from ds_dflash.decoding.scheduler import Request, Round
from ds_dflash.evaluation.timed_contexts import TimedContexts
from ds_dflash.images.table import FIRST_IMAGE_ID


def test_prompts_that_differ_only_in_their_images_stay_apart_as_text():
    prompts = [[7, FIRST_IMAGE_ID + number, FIRST_IMAGE_ID + number, 99] for number in range(4)]
    drafted = [Request(0, [*prompt, 1, 2], 4, 9, random.Random(0), [Round([0], 0, 1)]) for prompt in prompts]
    contexts = TimedContexts(drafted, None).batch(4)
    assert [(context[0], context[3]) for context in contexts] == [(7, 99)] * 4
    assert len({context[1] for context in contexts}) == 4 and max(map(max, contexts)) == 99
