"""Whether more hours are better spent on more prompts or on more epochs.

Accepted length follows the *effective data*: the tokens, with each epoch after the first counted
for less than the one before. benchmarks/README.md has the runs that this was fitted to.
"""

from typing import Literal, TypedDict

from ds_dflash.planning.acceptance import effective_epochs


class BetterBuy(TypedDict):
    """Two ways to spend the same extra ``hours``. It is the key ``better_buy`` of ``plan``."""

    choice: Literal["prompts", "epochs"]
    hours: float
    """What twice the prompts add to the job."""
    epochs: float
    more_epochs: float
    """The epochs that those hours would allow on today's prompts."""
    worth_of_epochs: float
    """How many times the prompts would give as much as those epochs do."""


def better_buy(epochs: float, data_hours: float, training_hours: float) -> BetterBuy:
    """Compare twice the prompts, at the same ``epochs``, with a longer run at that price.

    ``data_hours`` is the time to write and prepare as much data as the run has.
    """
    hours = data_hours + training_hours
    more_epochs = epochs * (1 + hours / training_hours)
    worth = effective_epochs(more_epochs) / effective_epochs(epochs)
    return BetterBuy(
        choice="epochs" if worth >= 2 else "prompts",
        hours=hours,
        epochs=epochs,
        more_epochs=more_epochs,
        worth_of_epochs=worth,
    )
