"""`python -m ds_dflash`, its version, and completion in a real bash."""

import os
import pty
import shlex
import subprocess
import sys

import ds_dflash

TYPED = {
    "pu\t": ["push"],
    "plan --gpu h2\t": ["plan", "--gpu", "h200"],
    "--vers\t": ["--version"],
    "init --pro\tmy\t--for g\t": ["init", "--prompts", "my prompts.jsonl", "--for", "gpu"],
    "push ru\tdr\t a/b --pu\t": ["push", "runs/drafter/", "a/b", "--public"],
    "eval --drafter a --prom\tb": ["eval", "--drafter", "a", "--prompts", "b"],
    "check --config x train.max_st\t5 see\t1": ["check", "--config", "x", "train.max_steps=5", "seed=1"],
    "check --config x data.system=see\t": ["check", "--config", "x", "data.system=see"],
}


def without_torch(folder, *words):
    (folder / "torch.py").write_text("raise SystemExit('torch is imported')")
    command = [sys.executable, "-m", "ds_dflash", *words]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, cwd=folder, check=True).stdout


def test_the_package_is_the_command_and_knows_its_version(tmp_path):
    assert without_torch(tmp_path, "--version") == f"ds-dflash {ds_dflash.__version__}\n"


def test_the_tab_key_completes_commands_flags_files_and_keys(tmp_path):
    script = without_torch(tmp_path, "--print-completion", "bash")
    (tmp_path / "bashrc").write_text(script + '\nds-dflash() { echo "${@@Q}" >> received; }\n')
    (tmp_path / "my prompts.jsonl").touch()
    (tmp_path / "runs/drafter").mkdir(parents=True)
    keys = "".join(f"ds-dflash {line}\n" for line in TYPED) + "exit\n"
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "TERM": "dumb", "INPUTRC": os.devnull}
    keyboard, terminal = pty.openpty()
    with os.fdopen(keyboard, "wb", buffering=0) as typing, os.fdopen(terminal, "rb") as reading:
        typing.write(keys.encode())
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "start_new_session": True}
        subprocess.run(["bash", "--rcfile", "bashrc", "-i"], stdin=reading, check=True, timeout=60, **options)
    assert list(map(shlex.split, (tmp_path / "received").read_text().splitlines())) == list(TYPED.values())
