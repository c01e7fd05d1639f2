"""One launch from prompts to a proven drafter."""

import json
import re
import shutil
import signal
from pathlib import Path

import pytest
import yaml
from mlflow.artifacts import download_artifacts
from torch.multiprocessing.reductions import StorageWeakRef

import ds_dflash
from ds_dflash.cli import main
from ds_dflash.config.load import load_config
from ds_dflash.errors import UserError
from ds_dflash.run import proof as proof_module
from ds_dflash.run_folder import RunFolder
from ds_dflash.target.model import Target
from ds_dflash.training import drafter_role
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.checkpoints.storage import ACCEPTED_LENGTH
from tests import faults, tiny
from tests.data.test_conversations import requests_in
from tests.faults import EXPORT, PACKING, TIMING_THE_PROOF, at, errors, in_step, mlflow_run, on_hosts, response
from tests.jobs import Job, distance, final_weights, join_ranks
from tests.run.test_hosts import hosts  # noqa: F401
from tests.run.test_output_folder import contents

pytestmark = pytest.mark.slow
RANKS = 2


def write_prompts(path, numbers):
    path.write_text("".join(json.dumps({"ask": f"q{number * 37}"}) + "\n" for number in numbers))
    return path


@pytest.fixture(scope="module")
def config(run_config, tmp_path_factory):
    folder, tree = tmp_path_factory.mktemp("prompts"), yaml.safe_load(run_config.read_text())
    prompts = write_prompts(folder / "prompts.jsonl", range(40))
    tree["data"] |= {"train": None, "prompts": str(prompts), "columns": {"prompt": "ask"}, "eval_share": 0.1}
    tree |= {"generate": {"max_new_tokens": 12, "batch_size": 4, "temperature": 1}, "checkpoint": {"every_steps": 2}}
    del tree["proof"]
    (folder / "run.yaml").write_text(yaml.safe_dump(tree))
    return folder / "run.yaml"


@pytest.fixture(scope="module")
def whole(config, tmp_path_factory):
    return Job(config, tmp_path_factory.mktemp("whole") / "out", RANKS).start().wait()


def proof(folder, step=6):
    return json.loads((folder / "proof.json").read_text())["steps"][str(step)]


def assert_same_result(folder, reference):
    assert (folder / "responses.jsonl").read_bytes() == (reference / "responses.jsonl").read_bytes()
    assert distance(final_weights(folder), final_weights(reference)) == 0
    for key in ("accepted_length", "acceptance_by_slot", "prompts", "rounds"):
        assert proof(folder)[key] == proof(reference)[key]


def test_the_launch_answers_trains_exports_and_proves(whole, store, tmp_path):
    folder, report = whole.folder, proof(whole.folder)
    rows = [json.loads(line)["messages"] for line in (folder / "responses.jsonl").read_text().splitlines()]
    assert [row[0]["content"] for row in rows] == [f"q{number * 37}" for number in range(40)]
    ending = whole.output[whole.output.index("\nproof ") :]
    (serving,) = report["serving"]
    low, high = report["accepted_length_interval"]
    assert f"accepted length {report['accepted_length']:.2f} ({low:.2f} to {high:.2f})" in ending
    assert "temperature 1," in ending and f"{report['greedy_accepted_length']:.2f} when greedy" in ending
    assert f"{serving['speedup']:.2f}x" in ending and report["lossless"] is True
    assert f"step {Checkpoints(RunFolder(folder)).best()}," in ending
    assert all(f" {phase} " in ending for phase in ("responses", "preparing", "training", "export", "proof"))
    steps = json.loads((folder / "proof.json").read_text())["steps"].values()
    pays = any(step["serving"][0]["recommended_draft_tokens"] for step in steps)
    assert ("vllm serve" in ending, "does not pay" in ending) == (pays, not pays)
    card = (folder / "drafter" / "README.md").read_text()
    assert f"{serving['speedup']:.2f}x" in card and f"greedy | {report['greedy_accepted_length']:.4g} |" in card
    run = mlflow_run(folder)
    assert run.info.status == "FINISHED"
    assert run.data.metrics["proof/speedup"] == report["speedup"]
    assert run.data.metrics["proof/speedup_at_1"] == serving["speedup"]
    assert {"responses/tokens_per_s", "train/loss", "time/responses_s"} <= run.data.metrics.keys()
    stored = Path(download_artifacts(run_id=run.info.run_id, tracking_uri=store, dst_path=str(tmp_path)))
    for name, source in (("model_card.md", "drafter/README.md"), ("acceptance_by_slot.png", "proof_acceptance.png")):
        assert (stored / name).read_bytes() == (folder / source).read_bytes()


def test_a_kill_in_each_phase_leaves_the_uninterrupted_result(config, whole, tmp_path):
    folder, runs = tmp_path / "out", set()
    deaths = [
        (1, response(21), "writing responses"),
        (0, PACKING, "preparing the data"),
        (0, in_step(5), "step 5"),
        (0, EXPORT, "exporting the drafter"),
        (0, TIMING_THE_PROOF, "measuring the drafter"),
    ]
    # The other run's rows are in the shared cache.
    own_cache, outputs = (f"data.cache_dir={tmp_path / 'cache'}",), []
    for victim, point, activity in deaths:
        job = Job(config, folder, RANKS, own_cache, at(victim, point, faults.send, signal.SIGKILL))
        (message,) = errors(job.start().wait(succeeds=False).output)
        assert message.startswith(f"Rank {victim} (")
        assert activity in message
        assert mlflow_run(folder).info.status == "FAILED"
        runs.add(mlflow_run(folder).info.run_id)
        outputs.append(job.output)
    last = Job(config, folder, RANKS, own_cache).start().wait()
    assert "Resuming: " in outputs[1]
    assert "Resuming after step 4 of 6" in outputs[3]
    assert "Loading the target" not in "".join(outputs[2:]) + last.output
    assert_same_result(folder, whole.folder)
    assert runs == {mlflow_run(folder).info.run_id}
    assert mlflow_run(folder).info.status == "FINISHED"
    # The last launch wrote no responses, and still accounts for them.
    bill = last.output[last.output.index("\ntime ") :]
    assert ", responses " in bill and "after step" not in bill


def test_the_launch_runs_across_two_network_namespaces(config, whole, tmp_path, hosts):  # noqa: F811
    job = Job(config, tmp_path / "out", RANKS, hook=on_hosts((0, 1), hosts=hosts)).start()
    assert [join_ranks([process]) for process in job.processes] == [[0], [0]], job.output
    assert "between hosts go 100% of the hidden states" in job.output
    assert_same_result(job.folder, whole.folder)


@pytest.fixture
def copy(config, whole, tmp_path):
    """Gives the config of a copy of the finished run."""
    shutil.copytree(whole.folder, tmp_path / "out")
    return lambda *overrides: load_config(config, [f"output_dir={tmp_path / 'out'}", *overrides])


def test_a_finished_job_is_not_done_again_even_if_the_target_has_moved(copy, whole, tiny_target, tmp_path):
    moved = shutil.copytree(tiny_target(), tmp_path / "moved")
    result, report = ds_dflash.fit(copy(f"target.model={moved}")), proof(whole.folder)
    assert (result.speedup, result.decoded_accepted_length) == (report["speedup"], report["accepted_length"])
    assert (result.best, result.best_step) == (tmp_path / "out" / "best", Checkpoints(RunFolder(whole.folder)).best())


@pytest.mark.parametrize("gone", [(), ("responses.jsonl",), ("checkpoints", "drafter", "best")], ids=str)
def test_other_prompts_or_sampling_are_refused_by_name_before_any_work(copy, tmp_path, gone):
    other, folder, said = write_prompts(tmp_path / "other.jsonl", range(41)), tmp_path / "out", set()
    for name in gone:
        (folder / name).rename(tmp_path / name)
    config, before = copy(f"data.prompts={other}", "generate.temperature=0"), contents(folder)
    for command in ds_dflash.check, ds_dflash.generate, ds_dflash.fit:
        with pytest.raises(UserError, match=r"(?s)temperature: was 1.*data\.prompts: was.*another output_dir") as error:
            command(config)
        said.add(str(error.value))
    assert contents(folder) == before
    # Checkpoints would be of no use without their responses.
    assert ["delete" in message for message in said] == ["checkpoints" in gone]


def test_a_copy_without_the_journal_resumes(copy, whole, tmp_path, capsys):
    folder = tmp_path / "out"
    for name in ("responses.jsonl.progress", "checkpoints/step-6", "drafter", "best"):
        shutil.rmtree(folder / name)
    ds_dflash.fit(copy("proof.max_prompts=0"))
    said = capsys.readouterr().out
    assert "Resuming after step 4" in said and "Loading the target" not in said
    assert distance(final_weights(folder), final_weights(whole.folder)) < 1e-5


@pytest.mark.parametrize("record", ["checkpoints", "metrics.jsonl", "config.yaml"])
def test_any_record_of_the_run_stands_in_for_a_journal_that_was_left_behind(config, whole, tmp_path, record):
    (folder := tmp_path / "out").mkdir()
    for name in record, "responses.jsonl":
        (shutil.copytree if name == "checkpoints" else shutil.copy)(whole.folder / name, folder / name)
    other = tiny.save_target(tmp_path / "other", num_hidden_layers=7)
    ds_dflash.generate(load_config(config, [f"output_dir={folder}"]))
    for change in "generate.temperature=0", "seed=1", "generate.context_tokens=99", f"target.model={other}":
        with pytest.raises(UserError, match=f"  {change.partition('=')[0]}: was"):
            ds_dflash.check(load_config(config, [f"output_dir={folder}", change]))


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ("drafter.target_layer_ids=[1,99]", "target_layer_ids"),
        ("data.train=absent.jsonl", "absent.jsonl"),
        ("deepspeed.zero_optimization.overlap_com=true", "overlap_com"),
        ("train.precision=fp8", "fp8"),
    ],
)
def test_a_run_that_cannot_train_is_refused_before_any_response(config, tmp_path, mistake, named):
    with pytest.raises(UserError, match=named):
        ds_dflash.fit(load_config(config, [f"output_dir={tmp_path}", mistake]))
    assert not list(tmp_path.glob("*responses*"))


def test_an_earlier_best_step_is_exported_and_proven_too(copy, tmp_path):
    checkpoints = Checkpoints(RunFolder(tmp_path / "out"))
    checkpoints.add_metrics(4, {ACCEPTED_LENGTH: 3.5}, keep=2)
    result = ds_dflash.fit(copy())
    expected = ds_dflash.load_drafter(str(ds_dflash.export(checkpoints.path(4), tmp_path / "step-4"))).state_dict()
    assert result.best_step == 4
    assert distance(ds_dflash.load_drafter(str(result.best)).state_dict(), expected) == 0
    assert distance(ds_dflash.load_drafter(str(result.drafter)).state_dict(), expected) > 0
    assert f"{proof(tmp_path / 'out', 4)['serving'][0]['speedup']:.2f}x" in (result.best / "README.md").read_text()


@pytest.mark.parametrize(("last_pays", "best_pays", "served"), [(1, 1, "drafter"), (0, 1, "best"), (0, 0, None)])
def test_only_an_export_that_pays_is_recommended(copy, tmp_path, capsys, last_pays, best_pays, served):
    path = tmp_path / "out" / "proof.json"
    Checkpoints(RunFolder(path.parent)).add_metrics(4, {ACCEPTED_LENGTH: 3.5}, keep=2)
    stored = json.loads(path.read_text())
    for step, pays in (("4", best_pays), ("6", last_pays)):
        report = stored["steps"]["6"]
        stored["steps"][step] = report | {"serving": [report["serving"][0] | {"recommended_draft_tokens": pays}]}
    path.write_text(json.dumps(stored, indent=1))
    ds_dflash.fit(copy())
    commands = re.findall(r'vllm serve .*"model": "[^"]*/(\w+)"', capsys.readouterr().out)
    assert commands == ([served] if served else [])


def test_the_best_step_is_proven_on_prompts_that_did_not_choose_it(config, tmp_path, monkeypatch):
    evaluated, decoded = set(), set()
    evaluate, decode = drafter_role.DrafterRole.evaluate, proof_module.Comparison.decode

    def evaluating(role, items, payloads):
        evaluated.update(prompt for prompt, _ in requests_in(map(role.read_row, items)))
        return evaluate(role, items, payloads)

    def decoding(comparison, *args):
        decoded.update(map(tuple, comparison.prompts))
        return decode(comparison, *args)

    monkeypatch.setattr(drafter_role.DrafterRole, "evaluate", evaluating)
    monkeypatch.setattr(proof_module.Comparison, "decode", decoding)
    run = load_config(config, [f"output_dir={tmp_path}", "data.eval_share=0.3"])
    ds_dflash.fit(run)
    assert evaluated and decoded and not evaluated & decoded
    assert evaluated | decoded == {prompt for prompt, _ in requests_in(ds_dflash.prepare(run).eval)}


def test_a_best_step_that_all_held_out_data_chose_is_not_proven(config, tmp_path, capsys):
    ds_dflash.fit(load_config(config, [f"output_dir={tmp_path}", "proof.max_prompts=0"]))
    Checkpoints(RunFolder(tmp_path)).add_metrics(4, {ACCEPTED_LENGTH: 3.5}, keep=2)
    assert ds_dflash.fit(load_config(config, [f"output_dir={tmp_path}"])).best_step == 4
    assert json.loads((tmp_path / "proof.json").read_text())["steps"].keys() == {"6"}
    assert "it is not decoded" in capsys.readouterr().out


def test_exporting_a_proven_step_again_keeps_its_proof(copy, tmp_path):
    card = tmp_path / "out/drafter/README.md"
    before = card.read_text()
    ds_dflash.export(Checkpoints(RunFolder(tmp_path / "out")).path(6), card.parent)
    assert "| Speed-up |" in before
    assert card.read_text() == before


def test_the_users_own_export_in_best_is_left_alone(copy, tmp_path, capsys):
    shutil.rmtree(best := tmp_path / "out" / "best")
    weights = ds_dflash.export(Checkpoints(RunFolder(tmp_path / "out")).path(4), best) / "model.safetensors"
    before = weights.read_bytes()
    assert ds_dflash.fit(copy()).best is None
    assert weights.read_bytes() == before
    assert "is not exported" in capsys.readouterr().out


def test_generate_does_the_first_phase_and_the_proof_is_what_eval_measures(config, chats, tmp_path, capsys):
    held_out = write_prompts(tmp_path / "held_out.jsonl", range(38, 45))
    settings = [f"output_dir={tmp_path / 'out'}", f"data.eval={held_out}", "generate.temperature=0"]
    settings += [f"data.train={{path: {chats}, columns: {{}}}}", "train.max_steps=2"]
    with pytest.raises(UserError, match=r"data\.prompts has not been answered"):
        ds_dflash.prepare(run := load_config(config, settings))
    assert main(["generate", "--config", str(config), *settings]) == 0
    assert ds_dflash.prepare(run).stats.conversations == 40 + 40 + 7 - 2  # two are in data.eval too
    capsys.readouterr()
    result = ds_dflash.fit(run)
    assert "Loading the target" not in capsys.readouterr().out
    report = ds_dflash.evaluate(
        config=config, drafter=result.drafter, prompts=held_out, max_new_tokens=12, temperature=0
    )
    assert (result.decoded_accepted_length, proof(tmp_path / "out", 2)["prompts"]) == (report.accepted_length, 7)


def test_a_server_can_answer_and_a_job_with_nothing_held_out_says_so(config, server, tmp_path, capsys):
    settings = [f"output_dir={tmp_path}", *server.settings, "data.eval_share=0", "train.max_steps=1"]
    result = ds_dflash.fit(load_config(config, settings))
    assert len(server.requests) == 1 + 40
    assert (result.steps, result.speedup, result.best) == (1, None, None)
    assert "The proof is not complete. No prompt is held out" in capsys.readouterr().out


def test_no_phase_keeps_the_models_of_the_one_before(config, tmp_path, monkeypatch):
    weights, seen = [], []

    def watching(real):
        def call(*args, **named):
            seen.append([each.expired() for each in weights])
            made = real(*args, **named)
            weights.append(StorageWeakRef(next(made.parameters()).untyped_storage()))
            return made

        return call

    monkeypatch.setattr(Target, "load", watching(Target.load))
    monkeypatch.setattr(drafter_role, "Objective", watching(drafter_role.Objective))
    ds_dflash.fit(load_config(config, [f"output_dir={tmp_path}", "train.max_steps=1"]))
    assert seen == [[], [True], [True, True]]


def test_a_sampled_run_records_its_sampling_and_does_not_doubt_its_own_responses(whole):
    assert "sampling  temperature 1, from generate.temperature" in whole.output
    assert whole.metric("data/target_agreement")[0] < 0.9 and "greedy choice" not in whole.output
    saved = yaml.safe_load((whole.folder / "config.yaml").read_text())["generate"]
    assert (saved["temperature"], saved["top_p"], saved["top_k"]) == (1, 1, 0)
