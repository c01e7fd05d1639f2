"""``generate.drafter: auto``: a launch trains a first drafter, which changes nothing but the time."""

import json
import os
import shutil
import signal

import numpy as np
import pytest
import yaml
from torch.multiprocessing.reductions import StorageWeakRef

import ds_dflash
from ds_dflash.config.load import load_config
from ds_dflash.distributed.routing import Item
from ds_dflash.distributed.verdict import Stopped
from ds_dflash.errors import UserError
from ds_dflash.generation import generator as generator_module
from ds_dflash.generation.first_share import spread
from ds_dflash.generation.journal import Journal
from ds_dflash.planning.first_drafter import FirstTraining
from ds_dflash.run import first_drafter, first_training
from ds_dflash.run.startup import Startup
from ds_dflash.target.model import Target
from ds_dflash.training import drafter_role
from ds_dflash.training.checkpoints.storage import Reader
from ds_dflash.training.trainer import Trainer
from tests import faults, tiny
from tests.faults import at, in_step, response
from tests.generation.writer import save_babbler
from tests.jobs import Job, distance, final_weights, logged

pytestmark = pytest.mark.slow
PROMPTS = 24
SHARE = 8
(IN_SHARE,) = spread([PROMPTS], SHARE)
IN_REST = sorted(set(range(PROMPTS)) - set(IN_SHARE))


def write_prompts(path, numbers):
    path.write_text("".join(json.dumps({"ask": f"q{number * 37}"}) + "\n" for number in numbers))
    return path


@pytest.fixture(scope="module")
def config(run_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    tree = yaml.safe_load(run_config.read_text())
    prompts = write_prompts(folder / "prompts.jsonl", range(PROMPTS))
    tree["data"] |= {"train": None, "prompts": str(prompts), "columns": {"prompt": "ask"}, "eval_share": 0.1}
    tree["generate"] = {"max_new_tokens": 6, "batch_size": 4, "temperature": 1, "first_prompts": SHARE}
    tree["train"] |= {"max_steps": 2, "rows_per_step": 2, "scale_features": True}
    tree["deepspeed"] = {"train_batch_size": 2}
    tree["target"] = {"model": str(tiny.save_target(folder / "target", num_hidden_layers=2)), "check_responses": False}
    tree["drafter"] |= {"num_layers": 1, "target_layer_ids": [0]}
    (folder / "run.yaml").write_text(yaml.safe_dump(tree))
    return folder / "run.yaml"


@pytest.fixture(scope="module")
def plain(config, tmp_path_factory):
    """The folder of the run without a first drafter."""
    folder = tmp_path_factory.mktemp("plain")
    ds_dflash.fit(load_config(config, [f"output_dir={folder}", "generate.drafter=null"]))
    return folder


@pytest.fixture
def fit(config, tmp_path, capsys):
    """Runs the job on one rank in ``out``, and gives what it printed."""

    def run(*overrides):
        ds_dflash.fit(load_config(config, [f"output_dir={tmp_path / 'out'}", *overrides]))
        return capsys.readouterr().out

    return run


@pytest.fixture
def answer(fit, monkeypatch):
    """Like ``fit``, but the job ends once the responses are written."""

    def stop(startup):
        raise Stopped

    monkeypatch.setattr(Startup, "resolve", stop)
    return fit


@pytest.fixture
def engines(monkeypatch):
    """For each engine that has been made, whether it has a drafter."""
    made = []
    real = generator_module.response_engine

    def response_engine(model, config, *args, **named):
        made.append(named["drafter"] is not None)
        return real(model, config, *args, **named)

    monkeypatch.setattr(generator_module, "response_engine", response_engine)
    return made


@pytest.fixture
def answered(monkeypatch):
    """The indices of the records that have been answered, in order."""
    indices = []
    real = Journal.add
    monkeypatch.setattr(Journal, "add", lambda self, result: indices.append(result.index) or real(self, result))
    return indices


@pytest.fixture(scope="module")
def stopped(config, tmp_path_factory):
    """The folder of a run that was asked to stop in the first drafter's second step."""
    folder = tmp_path_factory.mktemp("stopped")
    real = Trainer._finish_step

    def finish_step(self, step, *args):
        if step == 2:
            signal.raise_signal(signal.SIGUSR1)
        real(self, step, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "_finish_step", finish_step)
        result = ds_dflash.fit(load_config(config, [f"output_dir={folder}"]))
    assert (result.drafter, result.steps) == (None, 0)
    return folder


def assert_same_result(folder, plain, rounding=0):
    assert (folder / "responses.jsonl").read_bytes() == (plain / "responses.jsonl").read_bytes()
    assert distance(final_weights(folder), final_weights(plain)) <= rounding


def die_once_saved(rank, checkpoint):
    faults.until(checkpoint.exists)
    faults.die(rank)


def first_files(folder):
    return {path.name for path in (folder / "first_drafter").iterdir()}


def test_the_share_is_spread_over_all_files_and_all_kinds_that_take_turns():
    first, empty, second = spread([300, 0, 700], 100)
    assert [index // 10 for index in first] == list(range(30)) and not empty
    assert [index // 10 for index in second] == list(range(70))
    assert {index % 10 for index in second} == set(range(10))
    assert spread([2, 1], 3) == [[0, 1], [0]]


def test_a_first_drafter_writes_the_rest_and_leaves_no_trace_in_the_run(fit, plain, tmp_path, engines, answered):
    said = fit()
    folder = tmp_path / "out"
    assert engines == [False, True]
    assert (sorted(answered[:SHARE]), sorted(answered[SHARE:])) == (IN_SHARE, IN_REST)
    assert "First drafter: training for up to 3 epochs" in said and "without the first drafter" not in said
    assert_same_result(folder, plain)
    for key in ("train/loss", "eval/accepted_length"):
        assert logged(folder, key) == logged(plain, key)
    assert json.loads((folder / "phase_seconds.json").read_text())["seconds"]["first drafter"] > 0
    assert first_files(folder) == {"share.json", "drafter", "warmup.json"}


def test_no_model_outlives_its_part_and_the_main_run_reuses_the_compiled_code(fit, tmp_path, monkeypatch):
    weights, alive = [], []

    def watching(real, tensor_of):
        def call(*args, **named):
            alive.append(sum(not each.expired() for each in weights))
            made = real(*args, **named)
            weights.append(StorageWeakRef(tensor_of(made).untyped_storage()))
            return made

        return call

    def parameter(model):
        return next(model.parameters())

    monkeypatch.setattr(Target, "load", watching(Target.load, parameter))
    monkeypatch.setattr(Target, "load_stage", watching(Target.load_stage, lambda stage: parameter(stage._layers[0])))
    monkeypatch.setattr(drafter_role, "Objective", watching(drafter_role.Objective, parameter))
    # Evaluation, which the first drafter lacks, would have graphs of its own.
    fit("compile.backend=aot_eager", "target.check_responses=true", "data.eval_share=0")
    # The engine, then the target and the drafter of a training, and all that again.
    assert alive == [0, 0, 1, 0, 0, 1]
    records = [tmp_path / "out" / name for name in ("first_drafter/warmup.json", "warmup.json")]
    first, main = (json.loads(path.read_text())[0]["graphs"] for path in records)
    assert first > 0 and main == 0


def test_the_export_has_the_weights_that_a_checkpoint_would_give(answer, stopped, tmp_path, monkeypatch):
    shutil.copytree(stopped, tmp_path / "out")
    real = first_training._export
    expected = {}

    def export(run, trainer, rank):
        trainer.save()
        expected.update(Reader(run.config.folder.checkpoints / f"step-{trainer.steps_done}").weights())
        return real(run, trainer, rank)

    monkeypatch.setattr(first_training, "_export", export)
    assert "Resuming the first drafter after step 2" in answer()
    exported = ds_dflash.load_drafter(str(tmp_path / "out/first_drafter/drafter"))
    assert distance(exported.state_dict(), expected) == 0


def test_kills_and_a_stop_in_each_part_resume_on_other_ranks(config, plain, fit, tmp_path, answered):
    folder = tmp_path / "out"
    Job(config, folder, 1, hook=at(0, response(IN_SHARE[5]), faults.die)).start().wait(succeeds=False)
    death = at(0, in_step(2), die_once_saved, folder / "first_drafter/checkpoints/step-1")
    killed = Job(config, folder, 1, ("checkpoint.every_steps=1",), death).start().wait(succeeds=False)
    assert "Resuming: " in killed.output
    # One drafter has batches of one row, which two do not divide.
    split = Job(config, folder, 2, hook=at(0, in_step(2), faults.ask_to_stop, signal.SIGUSR1)).start().wait()
    assert "Resuming the first drafter after step 1" in split.output
    assert "Stopped after step 2 of the first drafter's" in split.output
    death = at(0, response(IN_REST[10]), faults.die)
    colocated = Job(config, folder, 2, ("topology.colocate=true",), death).start().wait(succeeds=False)
    assert "Resuming the first drafter after step 2" in colocated.output
    assert "Generating on" not in colocated.output.partition("Writing with the first drafter")[0]
    said = fit()
    assert "Writing with the first drafter" in said and "First drafter:" not in said
    assert answered and set(answered) < set(IN_REST)
    assert_same_result(folder, plain)


def test_split_roles_train_twice_over_the_same_links_and_add_those_for_chains(config, tmp_path):
    """Only the main run has a long conversation, for which each target needs a link to each drafter."""
    long = tmp_path / "long.jsonl"
    long.write_text(json.dumps({"input_ids": list(range(5, 245)), "loss_mask": [1] * 240}) + "\n")
    settings = (f"data.train={{path: {long}, columns: {{}}}}", "data.eval_share=0", "train.max_steps=4")
    job = Job(config, tmp_path / "out", 4, (*settings, "topology.drafter_ranks=2", "checkpoint.every_steps=1"))
    assert "Writing with the first drafter" in job.start().wait().output and "in several rows" in job.output
    ds_dflash.fit(load_config(config, [f"output_dir={tmp_path / 'plain'}", "generate.drafter=null", *settings]))
    assert_same_result(job.folder, tmp_path / "plain", rounding=1e-4)
    assert "checkpoints" not in first_files(job.folder)


def test_a_share_that_does_not_pay_keeps_its_engine_and_has_no_held_out_prompt(answer, tmp_path, engines, monkeypatch):
    asked = []

    def advise(config, target, share, prompts_left, *_):
        asked.append((share.prompts, share.tokens_per_s > 0, prompts_left))
        return FirstTraining(False, 1, 2.0, 30.0, -10.0)

    monkeypatch.setattr(first_drafter, "first_training", advise)
    said = answer(f"data.eval={write_prompts(tmp_path / 'eval.jsonl', range(100, 105))}")
    assert f"a first share of {SHARE} of the {PROMPTS} prompts" in said
    assert "would not clearly pay (it should take 30 s, and gain 20 s)" in said
    assert (engines, asked) == ([False], [(SHARE, True, PROMPTS - SHARE + 5)])


@pytest.mark.parametrize("rows", [2, 1000])
def test_the_training_ends_with_its_epochs_or_with_the_rows_that_pay(answer, monkeypatch, rows):
    runs = []
    monkeypatch.setattr(first_drafter, "first_training", lambda *_: FirstTraining(True, 5, 2.0, 30.0, 10.0, rows))
    monkeypatch.setattr(first_drafter, "train_first_drafter", lambda _, checked, rank: runs.append(checked.run))
    answer()
    (run,) = runs
    train = run.resolved.train
    assert train.max_steps * train.rows_per_step == min(rows, 5 * run.stats.rows)


def test_a_chat_whose_answers_are_tokenised_otherwise_is_one_segment_for_the_first_drafter(
    answer, tmp_path, monkeypatch
):
    chats = tmp_path / "chats.jsonl"
    chats.write_text("".join(json.dumps({"turns": [f"q{number}", "b", "c"]}) + "\n" for number in range(SHARE + 1)))
    runs = []
    monkeypatch.setattr(first_drafter, "train_first_drafter", lambda _, checked, rank: runs.append(checked.run))
    answer(f"data.prompts={chats}", "data.columns.prompt=null", "data.row_tokens=256")
    (run,) = runs
    (corpus,) = run.stats.corpora
    assert (corpus.conversations, corpus.turns) == (SHARE, 3)
    row = run.dataset.row(Item(0))
    is_stop = np.isin(row.tokens, list(run.target.eos_token_ids))
    assert not (is_stop & row.supervised).any() and row.supervised.any()  # All of these answers were cut.
    # The run's own drafter gets the exact ids.
    written = [json.loads(line) for line in (tmp_path / "out" / "responses.jsonl").read_bytes().splitlines()]
    earlier = [message for chat in written for message in chat["messages"][1:-1:2]]
    encode = run.target.tokenizer.encode
    assert any(encode(message["content"]) != message["token_ids"][:-1] for message in earlier)


@pytest.mark.parametrize(
    ("setting", "told"),
    [("generate.first_prompts=null", "(CPU) is not known"), (f"generate.first_prompts={PROMPTS}", "leave no others")],
)
def test_without_a_share_no_folder_is_made(answer, tmp_path, setting, told):
    assert told in answer(setting)
    assert not (tmp_path / "out/first_drafter").exists()


def refuse(*args, **named):
    raise UserError("There is no room.")


@pytest.mark.parametrize("failing", ["first_config", "save_drafter", "the engine"])
def test_an_obstacle_to_the_first_drafter_costs_only_time(answer, stopped, plain, tmp_path, monkeypatch, failing):
    real = generator_module.response_engine

    def plain_engine_only(model, config, *args, **named):
        return (refuse if named["drafter"] else real)(model, config, *args, **named)

    patches = {
        "first_config": (first_drafter, "first_config", refuse),
        "save_drafter": (first_training, "save_drafter", refuse),
        "the engine": (generator_module, "response_engine", plain_engine_only),
    }
    monkeypatch.setattr(*patches[failing])
    shutil.copytree(stopped, tmp_path / "out")
    assert "There is no room." in answer()
    assert (tmp_path / "out/responses.jsonl").read_bytes() == (plain / "responses.jsonl").read_bytes()


@pytest.mark.parametrize(
    ("settings", "told"),
    [(["drafter.num_layers=2"], "starting again"), (["generate.drafter=null"], "Resuming: 8 of 24")],
)
def test_a_stopped_first_training_does_not_bind_the_settings(answer, stopped, tmp_path, answered, settings, told):
    shutil.copytree(stopped, tmp_path / "out")
    assert "checkpoints" in first_files(tmp_path / "out")
    assert told in answer(*settings)
    assert sorted(answered) == IN_REST
    assert first_files(tmp_path / "out").isdisjoint({"checkpoints", "responses.jsonl"})


def test_a_deleted_folder_is_made_again_and_one_of_the_user_is_left_alone(answer, stopped, plain, tmp_path, answered):
    folder = tmp_path / "out"
    ignore = shutil.ignore_patterns("first_drafter")
    shutil.copytree(stopped, folder, ignore=ignore)
    assert "Writing with the first drafter" in answer(f"drafter.init_from={plain / 'drafter'}")
    assert sorted(answered) == IN_REST

    shutil.rmtree(folder)
    (folder / "first_drafter/checkpoints").mkdir(parents=True)
    assert "which is left alone" in answer()
    assert first_files(folder) == {"checkpoints"}


def test_generate_uses_a_first_drafter_of_its_target_and_other_prompts_get_a_new_one(
    config, answer, stopped, tmp_path, engines
):
    folder = shutil.copytree(stopped, tmp_path / "out")
    answer()
    other = write_prompts(tmp_path / "other.jsonl", range(50, 62))
    for name, changes in (("same", []), ("other", ["target.random_weights=true"])):
        run = load_config(config, [f"output_dir={folder}", *changes])
        ds_dflash.generate(run, other, tmp_path / f"{name}-responses.jsonl")
    assert engines[1:] == [True, False]

    for path in folder.iterdir():
        if path.name != "first_drafter":
            (shutil.rmtree if path.is_dir() else os.remove)(path)
    assert "First drafter: training" in answer(f"data.prompts={other}")
    assert not engines[3]


def test_the_share_takes_from_the_prompts_that_the_target_wrote_too(answer, tmp_path, answered):
    said = answer(f"target.model={save_babbler(tmp_path / 'target')}", f"data.synthetic_prompts={PROMPTS}")
    real, written = spread([PROMPTS, PROMPTS], SHARE)
    assert (sorted(answered[: len(real)]), sorted(answered[len(real) : SHARE])) == (real, written)
    assert len(answered) == 2 * PROMPTS and "Writing with the first drafter" in said
