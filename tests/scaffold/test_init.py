"""`init`: what it writes, and what it notices."""

import json
import random
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import LlamaConfig

import ds_dflash
from ds_dflash import UserError, cli, load_config
from ds_dflash.config.load import validate_config
from ds_dflash.scaffold.drafter import suggest_taps_and_widths
from ds_dflash.target.model import Target
from ds_dflash.training.resolved import checked_shape
from tests import hub_server, tiny
from tests.jobs import REPOSITORY
from tests.logs import agent_chat, as_requests, user_chat, write_records
from tests.saved_drafters import export, make_drafter


@pytest.fixture(scope="module")
def weightless(tmp_path_factory, tiny_target):
    folder = tmp_path_factory.mktemp("weightless") / "model"
    return shutil.copytree(tiny_target(), folder, ignore=shutil.ignore_patterns("*.safetensors*"))


@pytest.fixture(autouse=True)
def workplace(tmp_path, weightless, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    shutil.copytree(weightless, "model")
    write_prompts("prompts.jsonl", *(f"q{number}" for number in range(40)))


def write_prompts(path, *prompts):
    Path(path).write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


def init(*words, model="model", prompts="prompts.jsonl"):
    return cli.main(["init", f"--model={model}", f"--prompts={prompts}", *words])


def edit_config(**changes):
    path = Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_without_a_gpu_the_sizes_are_small_and_each_has_its_reason(capsys):
    assert init() == 0
    config, text = load_config("run.yaml"), Path("run.yaml").read_text()
    assert (config.recipe, config.target.model, config.data.prompts) == ("tuned", "model", "prompts.jsonl")
    assert (config.train.precision, config.compile.backend, config.loss.teacher_width) == ("fp32", "none", 0)
    assert (config.drafter.num_layers, config.drafter.target_layer_ids, config.data.row_tokens) == (1, (0, 1), 256)
    bare = [line.strip() for line in text.splitlines() if "#" not in line and not line.endswith(":")]
    assert bare == ["model: model", "prompts: prompts.jsonl"]
    assert not re.search("ds_configs|docs/|enable_thinking", text)
    assert "for 40 prompts and a CPU" in capsys.readouterr().out


def test_the_cpu_config_goes_from_prompts_to_a_drafter(tiny_target, store):
    settings = ["generate.max_new_tokens=12", "train.max_steps=2", "proof.max_prompts=0"]
    config = ds_dflash.init(tiny_target(), "prompts.jsonl", overrides=[*settings, f"mlflow.tracking_uri={store}"])
    result = ds_dflash.fit(config)
    assert result.steps == 2 and ds_dflash.load_drafter(result.drafter).shape.block_size == 8
    assert "| `recipe` | tuned |" in (result.drafter / "README.md").read_text()


def test_for_gpus_the_defaults_stay_and_each_open_decision_works_once_uncommented():
    Path("model/chat_template.jinja").write_text(tiny.TEMPLATE + "{% if enable_thinking %}<think>{% endif %}")
    assert init("--for", "gpu") == 0
    config = load_config("run.yaml")
    assert (config.drafter.variant, config.warmup.order) == ("dflash2", "leaders")
    assert (config.data.row_tokens, config.data.eval, config.data.template_args) == (8192, None, {})
    assert not config.train.model_fields_set | config.generate.model_fields_set | config.compile.model_fields_set
    Path("run.yaml").write_text(re.sub("(?m)^  # ", "  ", Path("run.yaml").read_text()))
    decided = load_config("run.yaml")
    assert decided.data.template_args == {"enable_thinking": False}
    assert decided.data.eval and decided.generate.temperature and decided.generate.endpoint


@pytest.mark.parametrize(
    ("prompts", "target_layers", "settings", "layers", "block"),
    [
        (10_000, 36, [], 3, 8),
        (200_000, 36, [], 5, 16),
        (200_000, 24, ["proof.batch_sizes=[32,128]"], 4, 8),
        (200_000, 12, ["proof.batch_sizes=[8,128]"], 3, 16),
        (10_000, 36, ["drafter.num_layers=2", "drafter.block_size=4"], 2, 4),
        (10_000, 36, ["drafter.sliding_window=64", "drafter.sliding_layers=[4]"], None, 8),
    ],
)
def test_the_drafters_size_follows_the_data_the_target_and_the_load(prompts, target_layers, settings, layers, block):
    edit_config(max_position_embeddings=4096, num_hidden_layers=target_layers, layer_types=None)
    assert init("--for=gpu", f"--synthetic-prompts={prompts}", *settings) == 0
    drafter = load_config("run.yaml").drafter
    assert (drafter.num_layers, drafter.block_size) == (layers, block)


def use_shapes(hidden, layers, heads, kv_heads, head_dim, mlp):
    edit_config(
        hidden_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        intermediate_size=mlp,
        max_position_embeddings=4096,
        layer_types=None,
    )


SMOLLM2_135M, SMOLLM2_1_7B = (576, 30, 9, 3, 64, 1536), (2048, 24, 32, 32, 64, 8192)


@pytest.mark.parametrize(
    ("shapes", "settings", "taps", "widths"),
    [
        (SMOLLM2_135M, [], 9, (9, 9, 128, 1536)),
        ((960, 32, 15, 5, 64, 2560), [], 9, (10, 10, 128, 2560)),
        (SMOLLM2_1_7B, [], 9, (16, 16, 128, 4096)),
        ((1024, 28, 16, 8, 128, 3072), [], 9, (16, 8, 128, 3072)),
        ((576, 4, 9, 3, 64, 1536), [], 3, (9, 9, 128, 1536)),
        (SMOLLM2_1_7B, ["drafter.num_kv_heads=4", "drafter.target_layer_ids=[1,2]"], 2, (32, 4, 64, 4096)),
        (SMOLLM2_1_7B, ["--synthetic-prompts=200000"], 5, (32, 32, 64, 8192)),
        ((2880, 24, 64, 8, 64, 16384), [], 5, (64, 8, 64, 16384)),
    ],
    ids=["135M", "360M", "1.7B", "wide heads", "few layers", "the user's", "much data", "large target"],
)
def test_a_small_target_with_little_data_gets_more_taps_and_wide_heads(shapes, settings, taps, widths):
    use_shapes(*shapes)
    assert init("--for=gpu", *settings) == 0
    config = load_config("run.yaml")
    shape = checked_shape(config, Target(config.target).facts)
    assert len(shape.target_layer_ids) == taps
    assert (shape.num_heads, shape.num_kv_heads, shape.head_dim, shape.intermediate_size) == widths


def test_proposed_heads_suit_any_small_target_and_fill_vllms_pages():
    rng = random.Random(0)
    config = validate_config({"target": {"model": "model"}, "data": {"train": "d"}})
    tiny_facts = Target(config.target).facts
    for _ in range(200):
        kv_heads, head_dim = rng.randint(1, 40), rng.choice([16, 32, 64, 80, 96])
        heads = kv_heads * rng.randint(1, 8)
        facts = replace(tiny_facts, num_heads=heads, num_kv_heads=kv_heads, head_dim=head_dim)
        sizes = {
            each.key.removeprefix("drafter."): each.value for each in suggest_taps_and_widths(config.drafter, facts)
        }
        assert sizes["num_heads"] % sizes["num_kv_heads"] == 0
        assert sizes["num_heads"] * sizes["head_dim"] >= heads * head_dim
        assert sizes["num_kv_heads"] * sizes["head_dim"] % (kv_heads * head_dim) == 0


@pytest.mark.parametrize(
    ("words", "template", "shapes", "limit"),
    [
        ([], "", SMOLLM2_1_7B, 2048),
        (["generate.max_new_tokens=3000"], "", SMOLLM2_1_7B, 3000),
        (["--prompts=prompts.jsonl"], "", SMOLLM2_1_7B, 32768),
        ([], "{# <think> #}", SMOLLM2_1_7B, 32768),
        ([], "", (4096, 36, 32, 8, 128, 12288), 32768),
    ],
)
def test_only_a_small_targets_answers_to_a_broad_mix_are_kept_short(words, template, shapes, limit):
    use_shapes(*shapes)
    Path("model/chat_template.jinja").write_text(tiny.TEMPLATE + template)
    assert cli.main(["init", "--model=model", "--for=gpu", *words]) == 0
    assert load_config("run.yaml").generate.max_new_tokens == limit


@pytest.mark.parametrize(
    ("words", "shapes", "epochs", "fp8_cache"),
    [
        ([], SMOLLM2_1_7B, 3, True),
        (["--synthetic-prompts=8000"], SMOLLM2_135M, 3, False),
        (["--synthetic-prompts=7999"], SMOLLM2_1_7B, 3.1, True),
        (["--synthetic-prompts=4000"], SMOLLM2_1_7B, None, True),
        (["train.max_steps=100000", "generate.fp8_cache=false"], SMOLLM2_1_7B, None, False),
        (["train.epochs=5", "train.precision=fp32"], SMOLLM2_1_7B, 5, False),
        (["--prompts=prompts.jsonl"], SMOLLM2_1_7B, None, False),
        ([], (4096, 36, 32, 8, 128, 12288), None, False),
    ],
)
def test_a_small_target_that_writes_all_its_data_spends_the_time_on_prompts(words, shapes, epochs, fp8_cache):
    use_shapes(*shapes)
    assert cli.main(["init", "--model=model", "--for=gpu", *words]) == 0
    config = load_config("run.yaml")
    assert (config.train.epochs, config.wants_fp8_cache) == (epochs, fp8_cache)


def test_the_gpus_that_it_sees_decide_unless_it_is_told(monkeypatch, capsys):
    monkeypatch.delenv("DS_ACCELERATOR")
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    assert init() == 0 and load_config("run.yaml").train.precision == "bf16"
    assert "  ds-dflash plan --config run.yaml --ranks 4\n  deepspeed --module" in capsys.readouterr().out
    assert init("--for=cpu", "--out=small.yaml") == 0 and load_config("small.yaml").train.precision == "fp32"
    assert "DS_ACCELERATOR=cpu deepspeed" in capsys.readouterr().out


@pytest.mark.parametrize(("hardware", "letters", "tokens"), [("cpu", 500, 256), ("gpu", 10_000, 8192)])
def test_long_prompts_are_accepted_without_larger_rows(hardware, letters, tokens):
    edit_config(max_position_embeddings=16384)
    write_prompts("prompts.jsonl", "a" * letters)
    config = load_config(ds_dflash.init("model", "prompts.jsonl", hardware=hardware))
    assert (config.data.row_tokens, config.data.context_tokens) == (tokens, None)


@pytest.mark.parametrize("name", ["a: b #c", "x\nseed: 7\n", "*{[é😀]}, 'y\" &", "0100", "null", "-\x1b\x85\u2028 "])
def test_the_users_text_stays_text(name, capsys):
    Path("model").rename(name)
    prompts, out = Path("prompts.jsonl").rename(f"{name}.jsonl"), f"{name}.yaml"
    assert init(f"--out={out}", f"data.system={json.dumps(name)}", model=name, prompts=prompts) == 0
    config = load_config(out)
    assert (config.target.model, config.data.prompts, config.data.system) == (name, str(prompts), name)
    assert (config.output_dir, config.seed) == (Path("runs", name), 0)
    assert "\x1b" not in capsys.readouterr().out


def test_the_next_commands_are_quoted(capsys):
    assert init("--out=-it's $(mine).yaml") == 0
    plan, train = (shlex.split(line)[1:] for line in capsys.readouterr().out.splitlines()[-2:])
    assert plan[:4] == ["ds-dflash", "plan", "--config", "./-it's $(mine).yaml"]
    assert train == ["deepspeed", "--module", "ds_dflash.train", "--config", "./-it's $(mine).yaml"]


def test_overrides_end_up_in_the_file_without_the_reasons_for_other_values():
    Path("zero.json").write_text("{}")
    Path("prompts.jsonl").write_text('{"ask": "Why?"}\n')
    overrides = ["train.lr=1e-5", "train.epochs=2", "drafter.block_size=4", "generate.temperature=1", "seed=3"]
    overrides += ["data.columns={prompt: ask}", "data.train=[a.jsonl, {path: b.jsonl, weight: 2}]", "loss.ce=null"]
    overrides += ["mlflow.tracking_uri=https://me:made-up@host", "generate.max_new_tokens=300"]
    assert init(*overrides[:3], "--out=configs/run.yaml", *overrides[3:], "deepspeed=zero.json") == 0
    config, text = load_config(path := Path("configs/run.yaml")), path.read_text()
    assert config == load_config(path, overrides) and config.deepspeed.samefile("zero.json")
    assert (config.train.max_steps, config.data.row_tokens) == (None, 256)
    assert "  block_size: 4\n" in text and "# temperature" not in text
    assert path.stat().st_mode & 0o077 == 0


def test_a_warm_start_keeps_its_own_variant_and_sizes():
    export(make_drafter("dspark"), Path("first"))
    assert init("drafter.init_from=first") == 0
    assert load_config("run.yaml").drafter.model_dump(exclude_unset=True) == {"variant": "dspark", "init_from": "first"}


@pytest.mark.parametrize(("hardware", "letters", "tokens"), [("cpu", 300, 256), ("gpu", 1000, 8192)])
def test_a_long_log_is_prepared_whole_and_check_finds_it_cached(hardware, letters, tokens):
    edit_config(max_position_embeddings=16384)
    write_records(
        "log.jsonl", as_requests([*(user_chat(number, 1) for number in range(1, 9)), user_chat(0, 5, letters)])
    )
    assert cli.main(["init", "--model=model", "--train=log.jsonl", f"--for={hardware}", "data.cache_dir=cache"]) == 0
    config = load_config("run.yaml")
    assert (config.data.train, config.data.prompts, config.data.row_tokens) == ("log.jsonl", None, tokens)
    entries = set(Path("cache/data").iterdir())
    stats = ds_dflash.prepare(config).stats
    assert (stats.skipped, stats.truncated, stats.long_conversations) == (0, 0, 1)
    assert set(Path("cache/data").iterdir()) == entries


@pytest.mark.parametrize(("prompt", "answer", "steps"), [(10, 10, 100), (10, 3000, 100), (3000, 10, 33)])
def test_a_cpu_takes_fewer_steps_if_a_row_needs_many_passes(prompt, answer, steps):
    edit_config(max_position_embeddings=8192)
    write_records("chats.jsonl", [{"prompt": "q" * prompt, "response": "a" * answer}])
    assert load_config(ds_dflash.init("model", train="chats.jsonl")).train.max_steps == steps


@pytest.mark.parametrize(("usual", "context"), [(10, 4096), (5000, 8192)])
def test_a_cpu_cuts_very_long_conversations_visibly_but_keeps_most_answers(capsys, usual, context):
    edit_config(max_position_embeddings=32768)
    records = [{"prompt": f"{number}".ljust(usual, "q"), "response": "Yes."} for number in range(12)]
    write_records("chats.jsonl", [*records, {"prompt": "Go on.", "response": "a" * 20000}])
    assert load_config(ds_dflash.init("model", train="chats.jsonl")).data.context_tokens == context
    assert "without this line, up to 20," in Path("run.yaml").read_text()
    assert "Cut 1 of 13 conversations" in capsys.readouterr().out


def test_a_cpu_keeps_the_usual_row_for_a_drafter_without_a_window():
    assert init("drafter.sliding_window=null") == 0
    config = load_config("run.yaml")
    assert (config.data.row_tokens, config.train.max_steps, config.data.anchors_per_row) == (4096, 25, 128)


def test_a_conversation_beyond_the_targets_context_is_named(capsys):
    write_records("log.jsonl", as_requests([user_chat(0, 3, 200)]))
    assert load_config(ds_dflash.init("model", train="log.jsonl")).data.context_tokens is None
    assert "line 3" in capsys.readouterr().out


def test_the_cpu_config_goes_from_an_agents_log_to_a_proof(tiny_target, store):
    write_records("log.jsonl", as_requests(agent_chat(number) for number in range(20)))
    settings = ["generate.max_new_tokens=4", "train.max_steps=2", f"mlflow.tracking_uri={store}"]
    settings.append(f"data.chat_template={REPOSITORY / 'tests/data/templates/plain.jinja'}")
    config = ds_dflash.init(tiny_target(), train="log.jsonl", overrides=settings)
    assert "(0 skipped)" in ds_dflash.check(config, ranks=1)
    assert ds_dflash.fit(config).decoded_accepted_length >= 1


def test_prompts_and_a_log_may_both_be_given(tiny_target):
    write_records("log.jsonl", as_requests([user_chat(0, 3, 100)]))
    assert init("--train=log.jsonl", model=tiny_target()) == 0
    config = load_config("run.yaml")
    assert (config.data.prompts, config.data.train, config.data.row_tokens) == ("prompts.jsonl", "log.jsonl", 256)
    assert "are valid" in ds_dflash.check(config)


def test_a_cpu_notices_one_huge_prompt_among_more_than_are_sampled():
    edit_config(max_position_embeddings=32768)
    write_prompts("prompts.jsonl", *["short"] * 3000, "a" * 20000)
    assert load_config(ds_dflash.init("model", "prompts.jsonl")).data.context_tokens == 4096


@pytest.mark.parametrize(
    ("flag", "records", "said"),
    [
        ("--prompts", as_requests([agent_chat(0)]), "Give the file as --train"),
        ("--prompts", [{"prompt": "Why?"}] * 400 + [{"messages": agent_chat(0, 1)}], "line 401 has a tool's result"),
        ("--prompts", [{"input_ids": [1, 2, 3]}], "init --train"),
        ("--prompts", [{"prompt": "Why?"}] + [{"prompt": "?" * 1100}] * 11, "would be lost"),
        ("--train", [{"prompt": "Why?"}], "Give the file as --prompts"),
        ("--train", [{"prompt": "?" * 1100, "response": "Because."}], "No record of data.jsonl can be used"),
    ],
)
def test_data_that_would_be_thrown_away_is_refused(capsys, flag, records, said):
    assert cli.main(["init", "--model=model", flag, write_records("data.jsonl", records)]) == 2
    assert said in capsys.readouterr().err
    assert not Path("run.yaml").exists()


@pytest.mark.parametrize(("hardware", "prompts"), [("gpu", 30_000), ("cpu", 200)])
def test_a_models_name_is_enough(hardware, prompts, capsys):
    assert cli.main(["init", "--model=model", f"--for={hardware}"]) == 0
    data = load_config("run.yaml").data
    assert (data.synthetic_prompts, data.prompts, data.train) == (prompts, None, None)
    assert f"for {prompts:,} prompts by the target and " in capsys.readouterr().out
    plan = ds_dflash.plan(load_config("run.yaml", ["generate.drafter=null"]), ranks=1, gpu="h100")
    assert plan["generation"]["prompts"] == prompts


def test_the_number_of_prompts_may_be_given_but_some_data_is_needed(capsys):
    assert cli.main(["init", "--model=model", "--synthetic-prompts=0"]) == 2
    assert "nothing to train on" in capsys.readouterr().err
    assert cli.main(["init", "--model=model", "--synthetic-prompts=77"]) == 0
    assert load_config("run.yaml").data.synthetic_prompts == 77
    with pytest.raises(UserError, match="synthetic_prompts"):
        ds_dflash.init("model", out="other.yaml", synthetic_prompts=-1)


def test_few_prompts_get_more_with_the_reason_and_the_way_out(capsys):
    assert init("--for=gpu") == 0
    assert load_config("run.yaml").data.synthetic_prompts == 10_000
    assert re.search("synthetic_prompts: 10000  # 40 train a weak .* remove this line", Path("run.yaml").read_text())
    assert "to do without, remove data.synthetic_prompts" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("enough", "words"), [(41, ["--synthetic-prompts=0"]), (41, ["data.synthetic_prompts=null"]), (40, [])]
)
def test_no_prompts_are_proposed_if_declined_or_not_needed(enough, words, monkeypatch, capsys):
    monkeypatch.setattr("ds_dflash.scaffold.starter._FEW_PROMPTS", enough)
    assert init("--for=gpu", *words) == 0
    assert load_config("run.yaml").data.synthetic_prompts is None
    assert "weak" not in capsys.readouterr().out + Path("run.yaml").read_text()


def test_for_answered_data_or_a_cpu_more_prompts_are_left_to_the_user():
    write_records("log.jsonl", as_requests(user_chat(number, 1) for number in range(9)))
    logged = ds_dflash.init("model", train="log.jsonl", out="log.yaml", hardware="gpu")
    for path in (logged, ds_dflash.init("model", "prompts.jsonl")):
        assert load_config(path).data.synthetic_prompts is None
        assert "  # synthetic_prompts: 10000  # " in path.read_text()
    asked = ds_dflash.init("model", train="log.jsonl", out="more.yaml", synthetic_prompts=50)
    assert ds_dflash.plan(asked, ranks=1, gpu="h100")["data"]["conversations"] == 59


def test_no_file_is_overwritten(capsys):
    Path("run.yaml").write_text("mine")
    Path("link.yaml").symlink_to("nowhere")
    assert [init(f"--out={name}") for name in ("run.yaml", "link.yaml", "model")] == [2, 2, 2]
    assert capsys.readouterr().err.count("exists already") == 3
    assert Path("run.yaml").read_text() == "mine" and not Path("nowhere").exists()


@pytest.mark.parametrize(
    ("spoil", "overrides", "said"),
    [
        (lambda: Path("prompts.jsonl").unlink(), [], "No file matches 'prompts.jsonl'"),
        (lambda: write_prompts("prompts.jsonl"), [], "has no records"),
        (lambda: Path("prompts.jsonl").write_text('{"size": 3}\n'), [], "No record of prompts.jsonl can be used"),
        (lambda: write_prompts("prompts.jsonl", "a" * 1100), [], "no room for a response in the target's context"),
        (lambda: Path("model/config.json").unlink(), [], "no model config loads"),
        (lambda: edit_config(is_causal=False), [], "not supported: it attends in both directions"),
        (lambda: Path("model/chat_template.jinja").unlink(), [], "has no chat template"),
        (lambda: Path("model/chat_template.jinja").write_text("{{ raise_exception('No') }}"), [], "rejects it: No"),
        (lambda: None, ["data.context_tokens=12"], r"no room for a response in data.context_tokens \(12"),
        (lambda: None, ["drafter.target_layer_ids=[9]"], "from 0 to 4"),
        (lambda: None, ["train.lrr=1"], "did you mean train.lr"),
        (lambda: None, ["data.prompts=null", "data.train=x"], "may not remove it"),
    ],
)
def test_a_mistake_is_noticed_and_no_file_is_left(spoil, overrides, said):
    spoil()
    with pytest.raises(UserError, match=said):
        ds_dflash.init("model", "prompts.jsonl", overrides=overrides)
    assert not Path("run.yaml").exists()


def test_a_model_that_the_hub_does_not_have_is_noticed(monkeypatch, tmp_path, capsys):
    with hub_server.serving(monkeypatch, tmp_path / "home"):
        assert init(model="tester/missing") == 2
    assert "no model config loads from 'tester/missing'" in capsys.readouterr().err


def test_a_folder_without_a_tokenizer_gets_a_whole_sentence(capsys):
    LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained("bare")
    assert init(model="bare") == 2
    said = capsys.readouterr().err
    assert "tokenizer" in said and ": ." not in said
