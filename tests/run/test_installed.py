"""The package works from a wheel, away from the checkout, through the real launcher."""

import os
import shutil
import subprocess
import sys

from tests.jobs import CPU_ONLY, REPOSITORY, Job, distance, final_weights, logged, run_deepspeed

# In one process, as each would import torch.
INIT_AND_PLAN = """
import sys, ds_dflash.cli
assert ds_dflash.__file__.startswith(sys.argv[1])
sys.exit(ds_dflash.cli.main(["init", *sys.argv[2:]]) or ds_dflash.cli.main("plan --config run.yaml --gpu h100".split()))
"""


def test_an_installed_wheel_goes_from_prompts_to_a_proof(tiny_target, chats, store, tmp_path):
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
    assert (site / "ds_dflash/py.typed").is_file()

    environment = {"PYTHONPATH": str(site), "MLFLOW_TRACKING_URI": store}
    given = ["--model", tiny_target(), "--prompts", chats, "train.max_steps=6", "generate.max_new_tokens=8"]
    command = [sys.executable, "-c", INIT_AND_PLAN, site, *given, "train.log_every_steps=1"]
    planned = subprocess.check_output(command, cwd=tmp_path, env=os.environ | CPU_ONLY | environment, text=True)
    assert "GPU hours" in planned
    launch = ["--num_gpus=2", "--module", "ds_dflash.train", "--config", "run.yaml"]
    output = "".join(run_deepspeed(launch, tmp_path, **environment))
    assert output.count("step 6/6") == 1
    assert "The drafter is in runs/run/drafter" in output
    assert "Loading weights" not in output
    assert logged(tmp_path / "runs/run", "proof/accepted_length")[6] >= 1
    assert len(logged(tmp_path / "runs/run", "train/loss")) == 6
    settings = f"mlflow.tracking_uri={store}", "proof.max_prompts=0"
    lone = Job(tmp_path / "run.yaml", tmp_path / "lone", 1, settings).start().wait()
    assert distance(final_weights(tmp_path / "runs/run"), final_weights(lone.folder)) < 1e-4
