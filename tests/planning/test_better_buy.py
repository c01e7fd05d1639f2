"""More prompts, or more epochs."""

import math

import numpy as np
import pytest

from ds_dflash.config.arguments import GivenSizes
from ds_dflash.planning.acceptance import effective_epochs
from ds_dflash.planning.better_buy import better_buy
from ds_dflash.planning.gpus import GPUS
from ds_dflash.planning.plan import estimated_plan
from ds_dflash.planning.report import show_plan

# Prompts, epochs and accepted length, as benchmarks/README.md has them.
MEASURED = [(875, 6, 2.91), (1750, 2, 2.79), (1750, 6, 3.60), (1750, 12, 3.79), (3500, 6, 4.10)]


def test_the_measured_runs_lie_on_one_curve_of_effective_data_and_not_of_tokens_seen():
    def worst_miss(worth):
        doublings = [math.log2(prompts * worth(epochs)) for prompts, epochs, _ in MEASURED]
        lengths = [length for *_, length in MEASURED]
        return np.abs(np.polyval(np.polyfit(doublings, lengths, 2), doublings) - lengths).max()

    assert worst_miss(effective_epochs) < 0.03 < 0.1 < worst_miss(float)


@pytest.mark.parametrize(
    ("epochs", "data_hours", "choice"),
    [(0.2, 0.01, "epochs"), (1, 3, "epochs"), (2, 0.1, "prompts"), (6, 1000, "prompts")],
)
def test_epochs_are_the_better_buy_only_while_they_are_few_and_cheap(epochs, data_hours, choice):
    assert better_buy(epochs, data_hours, training_hours=1)["choice"] == choice


def test_the_price_of_either_buy_is_what_planning_it_adds(configured, capsys):
    def plan_for(conversations, epochs):
        settings = (f"train.epochs={epochs}", "train.rows_per_step=8", "generate.drafter=null", "data.eval_share=0")
        config = configured("smollm-1.7b", *settings)
        return estimated_plan(config, 1, GPUS["h200"], given=GivenSizes(conversations, 100, 400)), config

    plan, config = plan_for(200_000, 3)
    buy = plan["better_buy"]
    assert plan_for(400_000, 3)[0]["hours"] - plan["hours"] == pytest.approx(buy["hours"], rel=0.02)
    assert plan_for(200_000, buy["more_epochs"])[0]["hours"] - plan["hours"] == pytest.approx(buy["hours"], rel=0.02)
    show_plan(plan, config)
    assert "more prompts are the better buy" in capsys.readouterr().out
