"""``ds-dflash eval`` as a user runs it."""

import itertools
import json
import shutil

import pytest
import torch
from mlflow import MlflowClient

from ds_dflash.cli import main
from ds_dflash.errors import UserError
from ds_dflash.evaluation import runner, workload
from ds_dflash.target.model import Target
from tests import tiny
from tests.data.helpers import end_turns_with_own_token
from tests.faults import mlflow_run
from tests.saved_drafters import export, make_drafter
from tests.target.checkpoints import target_at

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tiny_target, chats, tmp_path, capsys):
    drafter = export(make_drafter(), tmp_path / "drafter")

    def run(*flags):
        target = tiny_target()
        capsys.readouterr()
        usual = {"--target": target, "--drafter": drafter, "--prompts": chats} if "--config" not in flags else {}
        words = ["eval", *(word for pair in usual.items() if pair[0] not in flags for word in pair)]
        words += ["--max-new-tokens", 6]
        try:
            status = main([str(word) for word in [*words, "--limit", 2, *flags]])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def prompts_seen(monkeypatch):
    seen, real = [], workload.Comparison

    def compare(target, prompts, *rest, **named):
        seen.extend(tiny.byte_tokenizer().batch_decode(prompts))
        return real(target, prompts, *rest, **named)

    monkeypatch.setattr(workload, "Comparison", compare)
    return seen


def write_rows(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_json_is_one_object(run):
    status, out, _ = run("--json")
    report = json.loads(out)
    assert (status, report["lossless"], report["prompts"], len(report["acceptance_by_slot"])) == (0, True, 2, 3)
    assert report["accepted_length"] == (report["tokens"] - 2) / report["rounds"]
    assert report["speedup"] == report["tokens_per_s"] / report["plain_tokens_per_s"]


def test_sampling_explains_why_it_is_not_compared(run):
    report = json.loads(run("--json", "--temperature", 0.8, "--top-p", 0.9, "--top-k", 9, "--precision", "bf16")[1])
    assert report["lossless"] is None
    assert any("keeps the target's distribution" in note for note in report["notes"])


def test_prompts_are_rendered_as_served_and_bad_rows_are_located(run, tmp_path, prompts_seen):
    answered = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    rows = [{"messages": 5}, {"messages": answered}, {"prompt": "x" * 1024}, {"turns": ["c", "d"]}, {"text": "e"}]
    path = write_rows(tmp_path / "[red]rows.jsonl", *rows, {"input_ids": [65, 66, 67], "loss_mask": [0, 1, 1]})
    template = tmp_path / "chat.jinja"
    template.write_text(tiny.TEMPLATE + "{% if not enable_thinking %}quick{% endif %}{{ tag }}")
    flags = ["--chat-template", template, "--template-args", '{"enable_thinking": false, "tag": "!"}']
    status, out, _ = run("--prompts", path, "--limit", 9, *flags)
    assert status == 0
    first, turn = (f"<|start|>user\n{text}<|end|>\n<|start|>assistant\n" for text in "ac")
    answered_first, *measured = prompts_seen
    second_turn = measured.pop(2)
    assert [answered_first, *measured] == [f"{turn}quick!", f"{first}quick!", f"{turn}quick!", "e", "b"]
    assert second_turn.startswith(turn) and second_turn.endswith("user\nd<|end|>\n<|start|>assistant\nquick!")
    assert "Accepted length" in out
    assert out.count("Skipped 1 record") == 2
    assert "[red]rows.jsonl, line 1" in out


def test_the_templates_end_of_turn_ends_a_response_and_its_arguments_are_checked(
    run, tiny_target, target_model, tmp_path
):
    folder, ids = end_turns_with_own_token(tiny_target(), target_model(), tmp_path / "target", "hello")
    flags = ["--target", folder, "--prompts", write_rows(tmp_path / "rows.jsonl", {"prompt": "hello"}), "--json"]
    report = json.loads(run(*flags, "--max-new-tokens", 20, "--template-args", '{"mood": "calm"}')[1])
    assert report["tokens"] == len(ids)
    assert "does not list as an EOS" in str(report["notes"]) and "does not read 'mood'" in str(report["notes"])


def test_plain_text_is_pointed_out(run, tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_text("one\ntwo\n")
    assert any("no chat template: 2" in note for note in json.loads(run("--json", "--prompts", path)[1])["notes"])
    assert "no chat template" not in run("--json")[1]


@pytest.mark.parametrize(("owner", "name"), [(Target, "load"), (workload, "Comparison")])
def test_running_out_of_memory_gets_a_message(run, monkeypatch, owner, name):
    def exhaust(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(owner, name, exhaust)
    status, _, err = run()
    assert status == 2 and "ran out of memory" in err and "--max-new-tokens" in err


def test_folders_may_start_with_a_tilde(run, tiny_target, tmp_path, monkeypatch):
    shutil.copytree(tiny_target(), tmp_path / "target")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert run("--target", "~/target", "--drafter", "~/drafter")[0] == 0


@pytest.mark.parametrize("accelerator", ["cpu", "cuda"])
def test_the_default_device_follows_the_accelerator(monkeypatch, accelerator):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setenv("DS_ACCELERATOR", accelerator)
    assert runner.pick_device(None).type == accelerator


def test_mlflow_gets_the_figures_and_a_plot(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    report = json.loads(run("--json", "--mlflow", "--experiment", "trial")[1])
    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    (logged,) = client.search_runs([client.get_experiment_by_name("trial").experiment_id])
    assert (logged.info.status, logged.data.metrics["eval/accepted_length"]) == ("FINISHED", report["accepted_length"])
    bounds = [logged.data.metrics[f"eval/accepted_length_{end}"] for end in ("low", "high")]
    assert bounds == report["accepted_length_interval"]
    assert len(client.get_metric_history(logged.info.run_id, "eval/acceptance_by_slot")) == 3
    assert {file.path for file in client.list_artifacts(logged.info.run_id)} == {
        "acceptance_by_slot.png",
        "report.json",
    }


def test_mlflows_variables_name_the_experiment_unless_the_user_does(
    run, run_config, chats, store, tmp_path, monkeypatch
):
    client, flags = MlflowClient(store), ("--limit", 1, "--mlflow", store)

    def experiment(*more):
        run_id = run(*flags, *more)[2].partition("Logged as MLflow run ")[2].split()[0]
        return client.get_experiment(client.get_run(run_id).info.experiment_id).name

    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "eval by name")
    assert (
        experiment()
        == experiment("--config", run_config, "--drafter", tmp_path / "drafter", "--prompts", chats)
        == "eval by name"
    )
    assert experiment("--experiment", "ds_dflash") == "ds_dflash"
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", client.create_experiment("eval by id"))
    assert experiment() == "eval by id"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///another.db")
    assert experiment() == "ds_dflash"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "987654")
    assert run(*flags)[2].startswith("error: MLFLOW_EXPERIMENT_ID: ")


def test_every_combination_is_measured_with_the_target_loaded_once(run, tmp_path, chats, monkeypatch):
    loads, real = [], Target.load
    monkeypatch.setattr(Target, "load", lambda *args, **named: (loads.append(1), real(*args, **named))[1])
    other, plain = export(make_drafter("dspark"), tmp_path / "other"), tmp_path / "drafter"
    topics = write_rows(
        tmp_path / "topics.jsonl", *({"prompt": f"q{n}", "category": "[b]" * (n % 2) or 7} for n in range(3))
    )
    flags = ["--drafter", plain, "--drafter", other, "--prompts", chats, "--prompts", topics, "--limit", 3]
    flags += ["--draft-tokens", 1, 3, "--batch-size", 1, 2]
    results = json.loads(run(*flags, "--json", "--per-prompt", tmp_path / "rows.jsonl")[1])["results"]
    cases = [
        tuple(each["settings"][key] for key in ("drafter", "source", "draft_tokens", "batch_size")) for each in results
    ]
    assert cases == list(itertools.product([str(plain), other], [str(chats), str(topics)], [1, 3], [1, 2]))
    assert len(loads) == 1 and all(each["lossless"] for each in results)
    assert [len(each["acceptance_by_slot"]) for each in results[:4]] == [1, 1, 3, 3]
    assert results[0]["serving"][0]["recommended_draft_tokens"] == results[0]["recommended_draft_tokens"]
    assert results[0]["serving"][0]["draft_tokens"] in (1, 3)
    assert results[0]["by_category"] == {}
    assert {name: each["prompts"] for name, each in results[4]["by_category"].items()} == {"7": 2, "[b]": 1}
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert len(rows) == 2 * 2 * 2 * 3
    assert sum(row["rounds"] for row in rows[:3]) == results[0]["rounds"]
    assert (rows[7]["location"], rows[7]["category"], "q1" in rows[7]["prompt"]) == (f"{topics}, line 2", "[b]", True)
    shown = run(*flags)[1]
    assert shown.count("Recommended for 2 at a time") == 4 and "[b]" in shown


def test_a_run_config_names_all_and_a_checkpoint_is_measured_as_its_export(run, train, store, tmp_path):
    folder = train(1, f"data.eval={tiny.save_chats(tmp_path / 'held_out.jsonl', seed=1)}").folder
    flags = "--config", folder / "config.yaml", "--json"
    exported = json.loads(run(*flags, "--mlflow")[1])
    saved = json.loads(run(*flags, "--drafter", folder / "checkpoints/step-6", "--mlflow")[1])
    assert exported["settings"]["drafter"] == str(folder / "drafter")
    assert (saved["rounds"], saved["acceptance_by_slot"]) == (exported["rounds"], exported["acceptance_by_slot"])
    trained = mlflow_run(folder).info
    nested = MlflowClient(store).search_runs([trained.experiment_id], f"tags.mlflow.parentRunId = '{trained.run_id}'")
    assert [each.data.tags["ds_dflash.kind"] for each in nested] == ["eval", "eval"]
    assert {each.info.run_name.partition(",")[0] for each in nested} == {
        "eval drafter on held_out.jsonl",
        "eval step-6 on held_out.jsonl",
    }


def test_an_error_names_the_key_or_the_flag_that_was_used_and_keeps_paths(run, run_config, chats, tmp_path):
    config, missing = tmp_path / "run.yaml", "/no/target.model/data.columns x"
    config.write_text(json.dumps({"target": {"model": missing}}))
    flags = "--config", config, "--prompts", chats
    for name, more in ("target.model", ()), ("--target", ("--target", missing)):
        error = run(*flags, *more)[2]
        assert error.startswith(f"error: {name}: ") and missing in error
    assert "'my target.model'" in run("--target", "my target.model")[2]
    config.write_text(json.dumps({"target": {"model": missing, "precision": "fp8"}}))
    assert "target.precision fp8 needs a GPU" in run(*flags, "--device", "cpu")[2]
    config.write_text(json.dumps({"target": {"model": missing}, "seed": 2**63}))
    assert run(*flags)[2].startswith("error: seed: must be less")


def test_too_long_a_draft_is_not_blamed_on_the_config(run, tiny_target, chats, tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text(json.dumps({"target": {"model": str(tiny_target())}, "output_dir": str(tmp_path)}))
    error = run("--config", config, "--prompts", chats, "--draft-tokens", 15)[2]
    assert error.startswith(f"error: The drafter {tmp_path}/drafter: --draft-tokens must be from 1 to 3")


def test_a_remedy_names_the_key_or_the_flag_that_was_used(run, tiny_target, chats, tmp_path):
    damaged = shutil.copytree(tiny_target(), tmp_path / "damaged")
    min(damaged.glob("*.safetensors")).write_text("cut short")
    own_code = tmp_path / "own code"
    own_code.mkdir()
    (own_code / "config.json").write_text(json.dumps({"model_type": "new", "auto_map": {"AutoConfig": "new.Config"}}))
    unknown_columns = write_rows(tmp_path / "unknown.jsonl", {"abc": "d"})
    assert "--target: no weights load" in run("--target", damaged)[2]
    assert "set --trust-remote-code if" in run("--target", own_code)[2]
    assert "error: --revision is for a model on the Hub" in run("--revision", "v2")[2]
    assert "name them in --columns" in run("--prompts", unknown_columns)[2]
    assert "error: --chat-template: cannot read" in run("--chat-template", tmp_path / "none.jinja")[2]

    config = tmp_path / "run.yaml"
    config.write_text(json.dumps({"target": {"model": str(tiny_target())}}))
    flags = "--config", config, "--drafter", tmp_path / "drafter", "--prompts"
    assert "name them in data.columns" in run(*flags, unknown_columns)[2]
    assert "set target.trust_remote_code=true if" in run(*flags, chats, "--target", own_code)[2]
    # The flags' names end with the command.
    with pytest.raises(UserError, match=r"^target\.model: no weights load"):
        target_at(damaged).check_weights()


def test_a_file_that_appears_meanwhile_is_not_overwritten(run, tmp_path, monkeypatch):
    real, path = Target.load, tmp_path / "rows.jsonl"
    monkeypatch.setattr(Target, "load", lambda *args, **more: (path.write_text("mine"), real(*args, **more))[1])
    assert "rows-1.jsonl" in run("--per-prompt", path)[2]
    assert path.read_text() == "mine" and len((tmp_path / "rows-1.jsonl").read_text().splitlines()) == 2


def test_an_artifact_store_that_fails_costs_no_figures(run, store, monkeypatch):
    monkeypatch.setattr(MlflowClient, "log_dict", lambda *_: 1 / 0)
    status, _, error = run("--mlflow", store, "--experiment", "no bucket", "--draft-tokens", 1, 2)
    assert status == 2 and "its artifact store took no report" in error
    client = MlflowClient(store)
    runs = client.search_runs([client.get_experiment_by_name("no bucket").experiment_id])
    assert [(each.info.status, "eval/speedup" in each.data.metrics) for each in runs] == [("FINISHED", True)] * 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--temperature", "nan"], "--temperature: must be a finite number"),
        (["--max-new-tokens", 1], "--max-new-tokens: must be greater than or equal to 2"),
        (["--max-new-tokens", 1024], "context of 1,024"),
        (["--top-k", 5], "add a --temperature"),
        (["--top-p", 0.5, "--temperature", 0], "add a --temperature"),
        (["--draft-sampling", "best"], "--draft-sampling: "),
        (["--min-speedup", 0], "--min-speedup: must be greater than 0"),
        (["--template-args", "thinking=no"], "--template-args: invalid JSON"),
        (["--template-args", '{"tokenize": true}'], "--template-args: 'tokenize'"),
        (["--template-args", "[" * 5000], "--template-args: invalid JSON"),
        (["--template-args", "[" * 600 + "]" * 600], "nested over 32 deep"),
        (["--draft-tokens", 2, 4], "/drafter: --draft-tokens must be from 1 to 3"),
        (["--batch-size", "1,8"], "--batch-size: write numbers without commas, and several with spaces"),
        (["generate.temperature=0.8"], "for generate.temperature, give --temperature"),
        (["--batch-size", 1, "generate.top_p=0.8"], "for generate.top_p, give --top-p"),
        (["train.lr=1"], "for train.lr, put it in the --config"),
        (["--batch-size", 0], "--batch-size: must be greater than 0"),
        (["--batch-size", 10**6], "--batch-size: must be less than or equal to 4096"),
        (["--per-prompt", "/no/such/folder/rows.jsonl"], "--per-prompt: /no/such/folder is not a folder"),
        (["--per-prompt", __file__], "exists already"),
        (["--precision", "fp8", "--device", "cpu"], "--precision fp8 needs a GPU"),
        (["--device", "tpu"], "--device"),
        (["--target", "/no/such/model"], "--target: no model config"),
        (["--drafter", "/no/such/drafter"], "no such folder"),
        (["--prompts", "/no/such/file.jsonl"], "/no/such/file.jsonl"),
        (["--mlflow", "nonsense://store"], "--mlflow: logging failed"),
    ],
)
def test_a_mistake_gets_a_message(run, flags, message):
    status, out, err = run(*flags)
    assert (status, out) == (2, "")
    assert message in err


def test_a_mismatch_is_named_before_weights_load(run, tmp_path, tiny_target, monkeypatch):
    monkeypatch.delattr(Target, "load")
    other = export(make_drafter(hidden_size=64), tmp_path / "other")
    assert "hidden size 64, not 32" in run("--drafter", other)[2]
    assert "Qwen3ForCausalLM" in run("--drafter", tiny_target())[2]
    assert (
        "outside the target's vocabulary"
        in run("--prompts", write_rows(tmp_path / "p.jsonl", {"input_ids": [1, 999]}))[2]
    )
