"""A run's setup before its responses exist, so that no mistake waits until after they are written."""

from collections.abc import Sequence
from functools import partial

from ds_dflash.config.arguments import NO_SIZES, GivenSizes
from ds_dflash.config.schema import RunConfig
from ds_dflash.data.rows.tokenising import Progress
from ds_dflash.errors import UserError
from ds_dflash.planning.memory import unanswered, whole_target_fits
from ds_dflash.planning.survey import survey
from ds_dflash.target.outline import read_config, require_decodable, skeleton
from ds_dflash.training.setup import Setup, resolve


def foresee(
    config: RunConfig,
    hosts: Sequence[int],
    given: GivenSizes = NO_SIZES,
    progress: Progress | None = None,
) -> Setup:
    """Make every check that needs no responses. Until they exist, the setup's data is a ``StandIn``."""
    setup = resolve(config, hosts, stand_in=partial(survey, given=given, progress=progress))
    if unanswered(config) and not config.generate.endpoint:
        require_decodable(skeleton(config.target, read_config(config.target)))
    return setup


def obstacle_to_decoding(setup: Setup, capacity: int | None) -> str | None:
    """Why no rank can write responses or make the proof, if none can. ``capacity`` is a GPU's bytes, if known."""
    if capacity and not whole_target_fits(setup, capacity):
        return "the whole target does not fit one GPU"
    try:
        require_decodable(skeleton(setup.config.target, read_config(setup.config.target)))
    except UserError:
        return f"a {setup.facts.model_type} model cannot be decoded here"
    return None
