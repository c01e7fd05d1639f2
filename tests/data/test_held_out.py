"""What evaluation and the proof each get of the held-out rows."""

import pytest

from ds_dflash.data.prepare import prepare
from tests.data.helpers import chat, run_config, write_lines
from tests.data.test_conversations import THINKER, log, names_in, replies_in, turns


def held_out(tmp_path, records, **data):
    train, held = write_lines(tmp_path / "train.jsonl", [chat("q", "a")]), write_lines(tmp_path / "eval.jsonl", records)
    return prepare(run_config(train, eval=str(held), cache_dir=tmp_path, **data).data, THINKER, len(THINKER))


def test_the_proof_is_a_fair_seeded_sample(tmp_path):
    records = [chat(f"{number} is long", "a" * 900) for number in range(20)]
    records += [chat(f"{number} is short", "a" * 40) for number in range(980)]
    held = held_out(tmp_path, records).held_out(divided=False)
    samples = [[THINKER.decode(prompt) for prompt in held.proof_prompts(99, 200, seed)] for seed in range(20)]
    assert {len(set(sample)) for sample in samples} == {200}
    assert sum("long" in prompt for sample in samples for prompt in sample) / 4000 == pytest.approx(0.02, abs=0.007)
    assert samples[0] != samples[1]
    assert held.proof_prompts(99, 200, 0) == held.proof_prompts(99, 300, 0)[:200]


@pytest.mark.parametrize("divided", [False, True])
def test_the_proof_and_the_choice_of_a_step_get_whole_conversations(tmp_path, divided):
    lines = [line for number in range(10) for line in log(turns(f"boat{number}", 3))]
    held = held_out(tmp_path, lines, row_tokens=256).held_out(divided)
    rows = [held.validation_row(number) for number in range(len(held))]
    prompts = [THINKER.decode(prompt) for prompt in held.proof_prompts(256, 200, 0)]
    proved = {prompt.split()[1] for prompt in prompts}
    evaluated = names_in(rows, THINKER)
    assert len(prompts) == len(replies_in(rows, THINKER)) == (15 if divided else 30)
    assert all(prompt.endswith("assistant\n<think>\n") for prompt in prompts)
    assert (len(proved | evaluated), len(proved & evaluated)) == (10, 0 if divided else 10)


def test_one_conversation_is_not_divided(tmp_path):
    held = held_out(tmp_path, log(turns("boat", 3))).held_out(divided=True)
    assert not held.divided
    assert (len(held.proof_prompts(999, 200, 0)), len(held.proof_prompts(30, 200, 0))) == (3, 0)
