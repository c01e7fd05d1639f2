"""What ``check`` and ``plan`` know of conversations that are longer than a row."""

import json
import random
import re
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

import ds_dflash
from ds_dflash import UserError, cli, load_config
from ds_dflash.compiler import Compiler
from ds_dflash.config.arguments import GivenSizes
from ds_dflash.config.load import validate_config
from ds_dflash.data.rows.chains import Branch, Chain
from ds_dflash.data.rows.pieces import ChainLayout
from ds_dflash.distributed.routing import Item
from ds_dflash.planning import timing
from ds_dflash.planning.data_estimate import estimate_stats
from ds_dflash.planning.memory import GIB, TrainingMemory
from ds_dflash.planning.pass_costs import PassCost, TargetRowCost
from ds_dflash.planning.row_mix import RowMix
from ds_dflash.run import monitor
from ds_dflash.run.resolve import resolve_run
from ds_dflash.target.architecture import decodable_tokens
from ds_dflash.target.model import Target
from ds_dflash.torch_private import tensors_in
from ds_dflash.training.resolved import resolve_data
from ds_dflash.training.target_role import TargetRole
from tests import tiny
from tests.logs import write_records
from tests.planning.shapes import SHAPES

CPU = torch.device("cpu")
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 32768}


def request(number, prompt, response):
    ids = [10 + number % 200, 10 + number // 200, *[3] * (prompt + response - 2)]
    return {"input_ids": ids, "loss_mask": [0] * prompt + [1] * response}


@pytest.fixture
def with_outlier(run_config, tmp_path):
    path = write_records(tmp_path / "ids.jsonl", [*(request(n, 10, 20) for n in range(1, 30)), request(0, 100, 900)])
    return lambda *more: load_config(run_config, [f"data.train={path}", "data.eval_share=0", *more])


def memory_of(config, ranks):
    run = resolve_run(config, [0] * ranks)
    return TrainingMemory(run.resolved, run.target, run.stats.mix)


def gib_for(size):
    return size / 0.92 / GIB * 1.0001


def test_the_planned_memory_is_what_a_target_keeps_at_its_peak(run_config, tmp_path):
    path = write_records(tmp_path / "trees.jsonl", tiny.branching_requests(random.Random(3), 8))
    settings = [f"data.train={path}", "data.eval_share=0", "data.row_tokens=64", "loss.kl=1"]
    run = resolve_run(load_config(run_config, settings), [0])
    (layers,) = run.stage_layers
    compiler = Compiler("none", CPU)
    role = TargetRole(run.resolved, run.target, run.dataset.row, layers, CPU, compiler, dataset=run.dataset)
    kept, branch_points, fill = [], [], role._states.fill

    def note_and_fill(*arguments):
        kept.append([tensor for payload in role._states._passes.values() for tensor in payload.tensors()])
        branch_points.append(len(role.stage._past._branch_points))
        fill(*arguments)

    role._states.fill = note_and_fill
    tasks = list(run.dataset.routing.tasks(map(Item, range(run.stats.rows))))
    for task in tasks:
        role.compute(task, None, role.payload)
    past = tensors_in([each.kv_cache for layer in role.stage._past.layers.values() for each in layer.values()])
    peak = max(sum(tensor.nbytes for tensor in [*past, *payloads]) for payloads in kept)
    mix = run.stats.mix
    memory = TrainingMemory(run.resolved, run.target, mix)
    assert memory.colocated(1) - memory.with_longest(0).colocated(1) == peak
    assert 1 < max(branch_points) <= mix.branch_points <= max(branch_points) + 1
    assert mix.passes_per_row == sum(task.forward is not None for task in tasks) / run.stats.rows
    ring = min(mix.chain_tasks, 44) * sum(tensor.nbytes for tensor in role.payload.tensors())
    assert memory.stages(1, pipelines=2)[0] - memory.stages(1)[0] == ring


@pytest.mark.parametrize(
    ("ranks", "settings", "split"), [(1, [], (0, 1, 1)), (2, ["topology.colocate=true"], (0, 2, 1)), (8, [], (5, 3, 1))]
)
def test_one_conversation_too_long_for_the_gpu_is_an_error_whose_remedy_works(with_outlier, ranks, settings, split):
    gib = gib_for(memory_of(with_outlier(*settings), ranks).with_longest(600).target_gpu(*split))
    with pytest.raises(UserError, match=r"data\.context_tokens=512, .* has 1,000 tokens"):
        ds_dflash.check(with_outlier(*settings), ranks, gib)
    assert "Cut 1 of 30" in ds_dflash.check(with_outlier(*settings, "data.context_tokens=512"), ranks, gib)
    with pytest.raises(UserError, match="fit"):
        ds_dflash.check(with_outlier(*settings, "data.context_tokens=640"), ranks, gib)


def test_check_and_plan_take_more_stages_for_a_long_conversation(with_outlier):
    gib = gib_for(max(memory_of(with_outlier(), 3).stages(2)))
    with pytest.raises(UserError, match=r"topology\.target_stages=2"):
        ds_dflash.check(with_outlier(), 3, gib)
    shown = ds_dflash.check(with_outlier("topology.target_stages=2"), 3, gib)
    assert "1 conversation in several rows, the longest of 1,000 tokens" in shown
    assert ds_dflash.plan(with_outlier(), 3, gpu_gib=gib, gpu="h100")["target_stages"] == 2
    assert ds_dflash.plan(with_outlier("data.context_tokens=128"), 2, gpu_gib=gib, gpu="h100")["target_stages"] == 1


@pytest.mark.slow
def test_a_long_prompt_is_refused_before_any_response_but_a_possible_long_response_is_not(run_config, tmp_path):
    def asking(longest):
        prompts = [*({"prompt": f"q{number}"} for number in range(2000)), {"prompt": "a" * longest}]
        path = write_records(tmp_path / "prompts.jsonl", prompts)
        served = ["generate.endpoint=http://127.0.0.1:1/v1", "data.train=null"]
        return load_config(run_config, [f"data.prompts={path}", f"output_dir={tmp_path}/out", *served])

    gib = gib_for(memory_of(load_config(run_config), 1).with_longest(800).colocated(1))
    shown = " ".join(ds_dflash.check(asking(5), 1, gib).split())
    assert "the longest of about 1,024 tokens" in shown
    assert "holds conversations of up to 768 tokens. A longer one stops the job" in shown
    assert "a window that the responses will decide (perhaps 64)" in shown
    with pytest.raises(UserError, match=r"data\.context_tokens=768"):
        ds_dflash.check(asking(400), 1, gib)


@pytest.mark.parametrize(("prompt", "response"), [(10, 30), (20, 400), (700, 40), (400, 400)])
def test_the_estimate_has_the_rows_passes_and_window_of_the_real_data(run_config, tmp_path, prompt, response):
    path = write_records(tmp_path / "ids.jsonl", (request(number, prompt, response) for number in range(200)))
    config = load_config(run_config, [f"data.train={path}", f"generate.max_new_tokens={response}"])
    real = resolve_run(config, [0]).stats
    target = Target(config.target)
    expected = estimate_stats(config, resolve_data(config, target), target, GivenSizes(200, prompt, response))
    assert expected.auto_window == real.auto_window
    assert expected.rows == pytest.approx(real.rows, rel=0.1)
    assert expected.mix.passes_per_row == pytest.approx(real.mix.passes_per_row, rel=0.1)
    assert expected.mix.longest == real.mix.longest


@pytest.mark.parametrize("sizes", [{}, {"response_tokens": 400}], ids=["counted", "given"])
@pytest.mark.parametrize("window", ["null", "512"])
def test_plan_refuses_long_conversations_for_a_drafter_that_cannot_take_them(with_outlier, window, sizes):
    config = with_outlier(f"drafter.sliding_window={window}", "data.context_tokens=512")
    with pytest.raises(UserError, match="needs a window in every drafter layer"):
        ds_dflash.plan(config, 2, gpu="h100", **sizes)


def test_a_row_costs_its_passes_at_their_depths_and_colocated_ranks_repeat_them():
    # Four passes. The replies make two rows, one from the second pass and one from the fourth.
    layout = ChainLayout(Chain([Branch(0, 400, [(120, 200), (320, 400)])], 100), window=16, block_size=4)
    assert layout.last_passes == [1, 3]
    passes = PassCost(depths=[49.5, 349.5], layers=[1, 4], head=10)
    cost = TargetRowCost(RowMix.of(0, [layout], [], 1), packed=0, stages=[passes])
    assert cost.split() == pytest.approx((1 + 2 + 3 + 4 + 2 * 10) / 2)
    assert cost.colocated(1, 2) == pytest.approx(cost.split())
    assert cost.colocated(2, 2) == pytest.approx(1 + 2 + 3 + 4 + 10)
    mixed = TargetRowCost(RowMix.of(6, [layout], [], 1), packed=3, stages=[passes])
    assert mixed.split() == pytest.approx((30 + 6 * 3) / 8)


def test_measuring_extends_the_first_passes_to_the_longest_conversation(with_outlier, monkeypatch):
    def by_depth(workload, device, repeats):
        workload()
        return [1.0 + number % 8 for number in range(repeats)]

    monkeypatch.setattr(timing, "durations", by_depth)
    run = resolve_run(with_outlier("loss.kl=1"), [0])
    first, last = timing.measure_passes(run.resolved, run.target, 128 * 100, 2, CPU, Compiler("none", CPU))
    assert first.depths == [0, 12800] and first.layers == pytest.approx([0.5, 100.5])
    assert (first.head, last.head) == (0, 4.5)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    AutoConfig.for_model(**SHAPES["qwen3-8b"], max_position_embeddings=40960, rope_parameters=YARN).save_pretrained(
        folder
    )
    (folder / "run.yaml").write_text(json.dumps({"target": {"model": str(folder)}, "output_dir": str(folder / "out")}))
    return folder


@pytest.mark.slow
def test_an_8b_target_takes_131072_tokens_on_one_gpu_and_is_not_colocated_on_eight(qwen, capsys):
    config = validate_config({"target": {"model": qwen}, "output_dir": qwen / "out"}, [])
    sizes = {"conversations": 100, "prompt_tokens": 99072, "response_tokens": 32000}
    short = ds_dflash.plan(config, 1, gpu="h100", conversations=100, prompt_tokens=100, response_tokens=200)
    long = ds_dflash.plan(config, 1, gpu="h100", **sizes)
    assert (short["long"], long["layout"]["fits"], long["long"]["longest_fitting"]) == (None, True, 131072)
    # 36 layers, with keys and values of 8 heads of 128 in bf16.
    assert 18 < long["layout"]["target_gib"] - short["layout"]["target_gib"] < 19
    # The KV cache takes the whole GPU, since responses may be so long.
    assert next(phase["gib"] for phase in long["phases"] if phase["name"] == "responses") > 60
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in sizes.items()]
    assert cli.main(["plan", f"--config={qwen}/run.yaml", "--gpu=h100", *flags]) == 0
    assert re.search(r"Best: topology\.target_ranks=7", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("model_type", "stated", "rope", "served", "decoded"),
    [
        ("qwen3", 40960, YARN, 131072, 131072),
        ("qwen3", 163840, YARN, 163840, 163840),
        ("llama", 4096, {"rope_type": "linear", "factor": 4.0}, 16384, 16384),
        ("llama", 4096, {"rope_type": "dynamic", "factor": 2.0}, 8192, 4096),
        ("gemma3_text", 131072, {"full_attention": {"rope_type": "linear", "factor": 8.0}}, 131072, 131072),
    ],
)
def test_the_targets_limit_includes_its_rope_scaling(model_type, stated, rope, served, decoded):
    config = AutoConfig.for_model(model_type, max_position_embeddings=stated, rope_parameters=dict(rope))
    assert (decodable_tokens(config, served=True), decodable_tokens(config)) == (served, decoded)


def test_one_long_prompt_is_no_reason_to_advise_another_split(with_outlier):
    run = resolve_run(with_outlier("topology.target_ranks=2"), [0] * 8)

    def advice(drafter_waits):
        said = []
        state = SimpleNamespace(statuses=[SimpleNamespace(usage={})], world=SimpleNamespace(rank=0), update_usage=dict)
        watcher = monitor.Monitor(run.resolved, run.topology, 10**4, 0, state, SimpleNamespace(say=said.append), None)
        for wait in drafter_waits:
            watcher._advise(monitor.Interval(1.0, 64, 0.0, wait))
        return said

    assert not advice([0.95, *[0.1] * 7])
    assert len(advice([0.95] * 8)) == 1
