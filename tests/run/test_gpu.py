"""The real launcher on one GPU, with inductor, the attention kernels, bf16 and NCCL."""

import json
import re

import pytest

from ds_dflash.run_folder import RunFolder
from ds_dflash.training.checkpoints.folder import Checkpoints
from tests.jobs import distance, final_weights, logged
from tests.launches import launch
from tests.random_runs import write_mixed_run, write_wide_run

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def wide_run(tmp_path_factory):
    """Rows of 8,192 tokens, five tapped layers and a hidden size of 1,024 make messages of 84 MB."""
    folder = tmp_path_factory.mktemp("gpu")
    config = write_wide_run(folder)
    settings = [
        *("topology.share_gpu=true", "warmup.order=leaders", f"compile.cache_dir={folder}/cache"),
        *("drafter.num_layers=2", "data.anchors_per_row=256", "train.lr=0.002", "train.rows_per_step=6"),
        *("train.max_steps=10", "train.log_every_steps=1", "checkpoint.every_steps=5"),
        *("train.optimizer=muon", "train.scale_features=true", "data.eval_share=0.1"),
    ]
    return config, settings, launch(config, folder / "out", settings, ranks=8)


def test_eight_nccl_ranks_share_a_card(wide_run):
    *_, output = wide_run
    loss, peak = logged(output, "train/loss"), logged(output, "memory/drafter_peak_gib")
    assert loss[10] < 0.8 * loss[1]
    assert peak[10] == pytest.approx(peak[6], rel=0.01)
    records = json.loads((output / "warmup.json").read_text())
    assert [record["role"] for record in records] == ["drafter"] * 3 + ["target"] * 5
    assert [record["rank"] for record in records if record["cache_misses"]] == [0, 3]
    assert all(record["graphs"] for record in records)
    said = output.with_name("out.txt").read_text()
    assert re.search(r"links +15 within a host at .* GB/s; gradient exchange at .* GB/s", said)
    assert "where the fastest" not in said
    assert logged(output, "links/within_host_min_gb_per_s")[0] > 0
    assert logged(output, "links/gradients_gb_per_s")[0] > 0


def test_a_link_that_nccl_cannot_connect_is_named_with_nccls_reason(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "=absent0")
    settings = ["topology.share_gpu=true", "failure.connect_timeout_s=60"]
    link = r"connecting the link from rank 1 on \S+ to rank 0 on \S+:"
    with pytest.raises(RuntimeError, match=rf"(?si)failed while {link} .*NCCL.*no socket interface"):
        launch(write_wide_run(tmp_path), tmp_path / "out", settings, 2)


def test_eight_nccl_ranks_under_torchrun_reach_the_export(tmp_path):
    settings = [
        *("topology.share_gpu=true", "warmup.order=leaders", f"compile.cache_dir={tmp_path}/cache"),
        *("drafter.num_layers=2", "data.anchors_per_row=256", "train.lr=0.002", "train.rows_per_step=6"),
        *("train.max_steps=10", "train.log_every_steps=1", "data.eval_share=0.1"),
        *("train.optimizer=muon", "train.scale_features=true"),
    ]
    output = launch(write_wide_run(tmp_path), tmp_path / "out", settings, ranks=8, launcher="torchrun")
    loss = logged(output, "train/loss")
    assert loss[10] < 0.8 * loss[1]
    records = json.loads((output / "warmup.json").read_text())
    assert [record["role"] for record in records] == ["drafter"] * 3 + ["target"] * 5
    assert (output / "drafter" / "model.safetensors").is_file()


def test_five_and_three_nccl_ranks_train_on_short_and_long_conversations_as_one_rank_does(tmp_path):
    config = write_mixed_run(tmp_path)
    settings = [
        *("topology.share_gpu=true", "warmup.order=leaders", f"compile.cache_dir={tmp_path}/cache"),
        *("drafter.num_layers=2", "train.lr=0.002", "train.rows_per_step=6", "data.eval_share=0.1", "loss.kl=1"),
        *("train.max_steps=10", "train.log_every_steps=1", "checkpoint.every_steps=5"),
    ]
    split, alone = (launch(config, tmp_path / f"out-{ranks}", settings, ranks) for ranks in (8, 1))
    loss = logged(split, "train/loss")
    assert loss[10] < 0.8 * loss[1]
    assert loss == pytest.approx(logged(alone, "train/loss"), rel=0.01)
    assert logged(split, "eval/accepted_length_from_depth_004096")
    assert json.loads((split / "drafter" / "config.json").read_text())["sliding_window"] == 1024


@pytest.mark.parametrize(
    ("ranks", "layout"), [(4, "topology.drafter_ranks=2"), (2, "topology.colocate=true")], ids=["split", "colocated"]
)
def test_nccl_ranks_write_responses_before_and_after_training_a_first_drafter(tmp_path, ranks, layout):
    config = write_wide_run(tmp_path)
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"prompt": f"q{number * 37}"}) + "\n" for number in range(96)))
    settings = [
        *("topology.share_gpu=true", layout, "warmup.order=leaders", "data.train=null", f"data.prompts={prompts}"),
        *("generate.first_prompts=32", "generate.max_new_tokens=200", "generate.stop_loops=false"),
        *("generate.batch_size=16", "generate.context_tokens=512", "data.row_tokens=2048", "data.eval_share=0"),
        *("drafter.num_layers=2", "drafter.mask_token_id=null", "drafter.sliding_window=128"),
        *("train.rows_per_step=2", "train.max_steps=4", "train.log_every_steps=1"),
    ]
    output = launch(config, tmp_path / "out", settings, ranks)
    said = output.with_name("out.txt").read_text()
    assert "Writing with the first drafter" in said and "without the first drafter" not in said
    assert len((output / "responses.jsonl").read_text().splitlines()) == 96
    assert list(logged(output, "train/loss")) == [1, 2, 3, 4]
    assert not (output / "first_drafter/checkpoints").exists()
    first, main = (json.loads((folder / "warmup.json").read_text()) for folder in (output / "first_drafter", output))
    assert any(record["cache_misses"] for record in first)
    assert not any(record["cache_misses"] for record in main)


def overlapping(stage):
    """Buckets that are smaller than some matrices, and larger than others."""
    return f"deepspeed={{zero_optimization: {{stage: {stage}, overlap_comm: true, reduce_bucket_size: 3000000}}}}"


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (5, ("topology.target_stages=3", "topology.drafter_ranks=2", overlapping(2))),
        (2, ("topology.colocate=true", overlapping(1))),
    ],
    ids=["three-stages", "colocated"],
)
def test_a_run_resumes_in_another_layout_under_nccl(wide_run, tmp_path, ranks, layout):
    config, settings, whole = wide_run
    resumed = tmp_path / "out"
    Checkpoints(RunFolder(resumed)).root.mkdir(parents=True)
    Checkpoints(RunFolder(resumed)).path(5).symlink_to(Checkpoints(RunFolder(whole)).path(5))
    launch(config, resumed, [*settings, *layout], ranks)
    for key, rounding in (("train/loss", 0.005), ("train/gradient_norm", 0.05)):
        expected = {step: logged(whole, key)[step] for step in range(6, 11)}
        assert logged(resumed, key) == pytest.approx(expected, rel=rounding)
    assert distance(final_weights(resumed), final_weights(whole)) < 0.05


@pytest.mark.parametrize("layout", ["topology.colocate=false", "topology.colocate=true"], ids=["link", "collective"])
def test_an_nccl_error_ends_the_job_with_nccls_reason(wide_run, tmp_path, layout):
    config, settings, _ = wide_run
    with pytest.raises(RuntimeError, match=r"(?s)error: Rank 0 .* failed while .*NCCL error.*(closed|reset)"):
        launch(config, tmp_path / "out", [*settings, layout], 2, "tests.run.severed")
