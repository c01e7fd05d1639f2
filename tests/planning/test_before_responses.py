"""A run whose responses do not exist yet."""

import json
import shutil

import pytest

import ds_dflash
from ds_dflash import cli
from ds_dflash.config.arguments import GivenSizes
from ds_dflash.config.load import load_config
from ds_dflash.decoding.engine import Engine
from ds_dflash.errors import UserError
from ds_dflash.kernels.paged import PAGE
from ds_dflash.planning.data_estimate import estimate_stats
from ds_dflash.planning.memory import DecodingMemory, why_not_decodable
from ds_dflash.planning.throughput import Costs
from ds_dflash.run.preflight import preflight
from ds_dflash.run.resolve import resolve_run
from ds_dflash.target.model import Target
from ds_dflash.training.resolved import resolve_data
from tests import tiny

pytestmark = pytest.mark.slow
SERVED = "generate.endpoint=http://127.0.0.1:1/v1"


def before_responses(config, hosts):
    return preflight(config, hosts, None).run


def phases(plan):
    return {phase["name"]: phase for phase in plan["phases"]}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def asking(run_config, tmp_path):
    """Gives the overrides for a run on some prompts, of which the later half are longer."""
    own = [f"output_dir={tmp_path}/out", f"data.cache_dir={tmp_path}/cache", "generate.max_new_tokens=8"]
    own.append("proof.max_prompts=null")

    def overrides(*more, count=20, rows=None):
        rows = rows or ({"prompt": f"{n:03}" + "?" * (2 * n // count * 20)} for n in range(count))
        return [f"data.prompts={write_rows(tmp_path / 'prompts.jsonl', rows)}", "data.train=null", *own, *more]

    return overrides


def test_the_expected_run_is_the_size_of_the_real_one_and_writes_no_output(run_config, asking, chats, tmp_path):
    beside = f"data.train=[{{path: {chats}, weight: 3}}]"
    config = load_config(run_config, asking(beside, "train.max_steps=null", "data.row_tokens=512", count=600))
    expected = before_responses(config, [0, 0])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "prompts.jsonl"]
    answer = {"role": "assistant", "content": "abcdefg"}
    rows = map(json.loads, (tmp_path / "prompts.jsonl").read_text().splitlines())
    config.output_dir.mkdir()
    chatted = ({"messages": [{"role": "user", "content": row["prompt"]}, answer]} for row in rows)
    write_rows(config.output_dir / "responses.jsonl", chatted)
    real = resolve_run(config, [0, 0])
    assert expected.stats.conversations == real.stats.conversations == 640
    assert sum(corpus.tokens(512) for corpus in expected.stats.corpora) * 0.98 == pytest.approx(
        real.prepared.stats.train_tokens, rel=0.03
    )
    assert expected.resolved.train.max_steps == pytest.approx(real.resolved.train.max_steps, rel=0.1)
    assert expected.resolved.shape == real.resolved.shape
    assert expected.stats.eval_rows == pytest.approx(len(real.dataset.held_out), abs=1)


def test_answered_data_beside_prompts_has_its_prepared_size(run_config, asking, tmp_path):
    chat = {"prompt": "Why is that?", "response": "Because of this and that."}
    log = write_rows(tmp_path / "log.jsonl", [chat] * 50 + [chat | {"prompt": f"Why {n}?"} for n in range(10)])
    source = f"data.train=[{{path: {log}, weight: 2}}]"
    _, answered = before_responses(load_config(run_config, asking(source)), [0]).stats.corpora
    stats = ds_dflash.prepare(load_config(run_config, [source, "data.eval_share=0"])).stats
    assert answered.conversations == stats.conversations
    assert answered.tokens(128) == pytest.approx(stats.train_tokens)


def test_the_expected_layout_of_rows_is_seeded_and_has_the_given_lengths(run_config, asking):
    config = load_config(run_config, asking("data.row_tokens=1024", "generate.max_new_tokens=100"))
    given = GivenSizes(600, prompt_tokens=10, response_tokens=30)
    target = Target(config.target)
    stats, again = (estimate_stats(config, resolve_data(config, target), target, given) for _ in range(2))
    rows = stats.sample_layouts
    assert sum(row.supervised.mean() for row in rows) / len(rows) == pytest.approx(0.75, abs=0.02)
    assert sum((row.positions == 0).sum() for row in rows) / len(rows) * stats.rows == pytest.approx(600, rel=0.1)
    assert (rows[1].positions == again.sample_layouts[1].positions).all()
    assert (rows[1].positions != rows[2].positions).any()


def test_every_turn_counts_and_more_so_under_a_template_that_rewrites_them(run_config, asking, tmp_path):
    turns = [{"role": role, "content": "hello"} for role in ("user", "assistant") * 3]
    settings = asking(rows=[{"messages": turns}] * 5)
    (corpus,) = before_responses(load_config(run_config, settings), [0]).stats.corpora
    assert (corpus.turns, corpus.response_tokens, corpus.repeats) == (3, 24, 1)
    (tmp_path / "t.jinja").write_text(tiny.TEMPLATE.replace("assistant\n{% endif", "assistant\nso{% endif"))
    rewriting = load_config(run_config, [*settings, f"data.chat_template={tmp_path}/t.jinja"])
    assert before_responses(rewriting, [0]).stats.corpora[0].repeats == 2


@pytest.mark.parametrize(
    ("setting", "told"),
    [
        ("topology.drafter_ranks=2", "needs 3 ranks"),
        ("deepspeed={optimizer: {}}", "clashes with"),
        ("drafter.target_layer_ids=[5]", "drafter.target_layer_ids"),
        ("drafter.mask_token_id=30", "occurs in the data"),
        ("generate.context_tokens=8", "fill the context of 8"),
        ("data.train=PROMPTS", "has a prompt but no response"),
        ("data.eval=missing.jsonl", "missing.jsonl"),
    ],
)
def test_a_mistake_is_found_before_any_response(run_config, asking, tmp_path, setting, told):
    with pytest.raises(UserError, match=told):
        before_responses(
            load_config(run_config, asking(setting.replace("PROMPTS", f"{tmp_path}/prompts.jsonl"))), [0, 0]
        )


def test_the_whole_target_must_fit_unless_a_server_generates(run_config, asking, target_model):
    config = load_config(run_config, asking("generate.context_tokens=1024", "target.check_responses=false"))
    target = Target(config.target)
    memory = DecodingMemory.of(config, target)
    assert memory.weights == pytest.approx(4 * target_model().num_parameters(), rel=0.01)
    engine = Engine(target_model(), context_tokens=128, cache_tokens=128)
    assert memory.per_token * PAGE == engine._runner.cache.page_bytes
    enough, short = (int(memory.minimum / 0.92 * share) for share in (1.01, 0.99))
    assert why_not_decodable(config, target, enough) is None
    assert why_not_decodable(config, target, short) == "the whole target does not fit one GPU"

    def check(gpu_bytes, *more):
        settings = asking("generate.context_tokens=1024", "target.check_responses=false", *more)
        preflight(load_config(run_config, settings), [0, 0], gpu_bytes)

    check([enough, enough])
    for gpu_bytes in [short, short], [enough, short], [short, enough]:
        with pytest.raises(UserError, match=r"generate\.endpoint"):
            check(gpu_bytes)
    with pytest.raises(UserError, match="2 ranks that share it"):
        check([enough, enough], "topology.share_gpu=true")
    check([short, short], SERVED)


def test_check_says_what_is_expected_until_the_responses_exist(run_config, asking, chats, tmp_path):
    config = load_config(run_config, asking())
    shown = ds_dflash.check(config)
    assert "20 conversations in about" in shown
    assert "Responses are assumed to have 8 tokens" in shown
    assert "responses (on every rank" in shown
    assert "> export > proof (up to 200 held-out prompts)" in shown
    assert not (tmp_path / "cache").exists()
    config.output_dir.mkdir()
    mine = shutil.copy(chats, config.output_dir / "responses.jsonl")
    with pytest.raises(UserError, match="is not as this command wrote it"):
        ds_dflash.check(config)
    mine.unlink()
    ds_dflash.generate(config)
    shown = ds_dflash.check(config)
    assert "20 conversations (0 skipped)" in shown
    assert "responses (done)" in shown
    assert "expected" not in shown
    assert phases(ds_dflash.plan(config, gpu="h100"))["responses"]["hours"] == 0


def test_check_sends_a_large_target_to_a_server_and_leaves_out_its_proof(run_config, asking):
    staged = asking("topology.target_stages=5", "generate.context_tokens=1024")
    config = load_config(run_config, staged)
    gib = DecodingMemory.of(config, Target(config.target)).minimum / 2**30
    with pytest.raises(UserError, match=r"generate\.endpoint, or lower generate\.context_tokens"):
        ds_dflash.check(load_config(run_config, staged), gpu_gib=gib)
    shown = ds_dflash.check(load_config(run_config, [*staged, SERVED]), gpu_gib=gib)
    assert "responses (through generate.endpoint) > preparing > training > export\n" in shown
    assert "The proof is left out: the whole target does not fit one GPU." in shown


def test_check_finds_unusable_prompts_and_a_target_that_cannot_be_decoded(run_config, asking, tmp_path):
    recurrent = tiny.save_target(tmp_path / "target", "qwen3_5", layer_types=["linear_attention"] * 6)
    with pytest.raises(UserError, match="cannot be decoded here"):
        ds_dflash.check(load_config(run_config, asking(f"target.model={recurrent}")))
    with pytest.raises(UserError, match=r"No record of .* can be used"):
        ds_dflash.check(load_config(run_config, asking(rows=[{"text": "no chat"}] * 3)))


def test_plan_times_the_engine_and_training_before_any_response(run_config, asking, tmp_path):
    plan = ds_dflash.plan(load_config(run_config, asking("generate.batch_size=2")), ranks=2)
    found, generation = phases(plan), plan["generation"]
    assert [name for name, phase in found.items() if phase["basis"] == "measured"] == ["responses", "training"]
    assert generation["tokens"] == 20 * 8
    ideal = generation["tokens"] / 2 / generation["tokens_per_s"] / 3600
    assert 0.99 * ideal < found["responses"]["hours"] < 1.1 * ideal
    assert plan["hours"] == pytest.approx(sum(phase["hours"] for phase in found.values()))
    assert not (tmp_path / "cache").exists()


def test_plan_does_not_guess_a_servers_speed_from_this_device(run_config, asking, monkeypatch, capsys):
    monkeypatch.setattr("ds_dflash.planning.timing.measure_costs", lambda *_: Costs(1.0, 1.0))
    assert cli.main(["plan", "--config", str(run_config), *asking(SERVED, "proof.max_prompts=0")]) == 0
    shown = capsys.readouterr().out
    assert "unknown    a server writes them" in shown
    assert "without responses" in shown


def test_an_estimate_takes_what_is_not_given_from_the_data(run_config, asking):
    config = load_config(run_config, asking("generate.max_new_tokens=64"))
    plan = ds_dflash.plan(config, gpu="h100", response_tokens=30)
    assert (plan["assumptions"], plan["generation"]["tokens"]) == ([], 20 * 30)
    assert plan["data"]["tokens"] == pytest.approx(20 * (30 + 19 + 13), rel=0.02)
    more = ds_dflash.plan(config, gpu="h100", response_tokens=30, conversations=200)
    assert more["data"]["tokens"] == pytest.approx(10 * plan["data"]["tokens"], rel=0.001)
    assert "--response-tokens" in ds_dflash.plan(config, gpu="h100")["assumptions"][0]
