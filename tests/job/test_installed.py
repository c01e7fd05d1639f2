"""The package works from a wheel, away from the checkout, through the real launcher."""

import os
import shutil
import subprocess
import sys

from benchmarks.runs import logged
from tests.jobs import CPU_ONLY, REPOSITORY, distance, final_weights, free_port


def test_an_installed_wheel_trains(train, run_config, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(REPOSITORY / "ds_dflash", source / "ds_dflash")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, source)
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, source], check=True
    )
    shutil.rmtree(source)
    assert {path.relative_to(site) for path in site.glob("ds_dflash/**/*.py")} == {
        path.relative_to(REPOSITORY) for path in REPOSITORY.glob("ds_dflash/**/*.py")
    }

    launcher = [sys.executable, "-m", "deepspeed.launcher.runner", "--num_gpus=2", f"--master_port={free_port()}"]
    job = ["--module", "ds_dflash.train", "--config", run_config, "output_dir=out"]
    environment = os.environ | CPU_ONLY | {"PYTHONPATH": str(site)}
    done = subprocess.run([*launcher, *job], cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("step 6/6") == 1
    assert "The drafter is in out/drafter" in done.stdout
    assert "Loading weights" not in done.stdout + done.stderr
    assert len(logged(tmp_path / "out", "train/loss")) == 6
    assert distance(final_weights(tmp_path / "out"), final_weights(train(1).folder)) < 1e-4
