"""The real launcher on one GPU, with inductor, flex_attention, bf16 and NCCL."""

import json

import pytest

from benchmarks.runs import launch, logged
from benchmarks.shapes import write_run
from ds_dflash.training.resume import Checkpoints
from tests.jobs import distance, final_weights

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def wide_run(tmp_path_factory):
    """Rows of 8,192 tokens, five tapped layers and a hidden size of 1,024 make messages of 84 MB."""
    folder = tmp_path_factory.mktemp("gpu")
    config = write_run(folder, "wide", tokens=8192)
    settings = [
        *("topology.share_gpu=true", "warmup.order=leaders", f"compile.cache_dir={folder}/cache"),
        *("drafter.num_layers=2", "data.anchors_per_row=256", "train.lr=0.002", "train.rows_per_step=6"),
        *("train.max_steps=10", "train.log_every_steps=1", "checkpoint.every_steps=5"),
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


def test_a_run_resumes_on_two_stages_under_nccl(wide_run, tmp_path):
    config, settings, whole = wide_run
    resumed = tmp_path / "out"
    Checkpoints(resumed).root.mkdir(parents=True)
    Checkpoints(resumed).path(5).symlink_to(Checkpoints(whole).path(5))
    launch(config, resumed, [*settings, "topology.target_stages=2", "topology.drafter_ranks=2"], ranks=4)
    loss = logged(resumed, "train/loss")
    assert loss == pytest.approx({step: logged(whole, "train/loss")[step] for step in range(6, 11)}, rel=0.005)
    assert distance(final_weights(resumed), final_weights(whole)) < 0.05
