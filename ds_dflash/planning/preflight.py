"""What a settled run can be refused for before the target's weights load. ``check`` and the launch share it."""

from ds_dflash.config.schema import RunConfig
from ds_dflash.exports.served_files import read_weights
from ds_dflash.planning.memory import check_generation_fits, check_target_fits
from ds_dflash.training.setup import Setup
from ds_dflash.training.zero_engine import checked_settings


def preflight(setup: Setup, capacity: int | None) -> None:
    """For all roles at once. ``capacity`` is a GPU's bytes, if known."""
    checked_settings(setup.config, len(setup.topology.drafters))
    if capacity:
        check_generation_fits(setup, capacity)
        check_target_fits(setup, capacity)
    check_warm_start(setup.config)


def check_warm_start(config: RunConfig) -> None:
    """It reads the tensors as training does, since a header does not show NaN or a draft vocabulary."""
    if config.drafter.init_from is not None:
        read_weights(config.drafter.init_from)
