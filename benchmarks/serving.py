"""Serves exports with the commands in their model cards, and compares the servers with our figures.

- ``agreement``: each drafter's accepted length in vLLM, and a plain one's in SGLang, beside ours.
  The servers get token ids, and are read without ``eval --endpoint``.
- ``causes``: what ``eval --endpoint`` says of the first drafter's server, of one with another chat
  template, and of the last drafter's server in its place.
- ``speed``: the first drafter's speed-up over a plain vLLM, by ``eval --endpoint``.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import httpx2
import torch

from benchmarks.servers import Server, ServerFailed, running
from ds_dflash.config.data import DataConfig
from ds_dflash.config.models import TargetConfig
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.evaluation.comparison import Comparison, accepted_length
from ds_dflash.evaluation.prompts import PromptReader
from ds_dflash.exports.advice import DraftSampling
from ds_dflash.exports.files import CARD, load_drafter, read_shape
from ds_dflash.target.model import Target

PARTS = ("agreement", "causes", "speed")
TOLERANCES = {0.0: 0.02, 0.7: 0.03, 1.0: 0.03}
"""By temperature, how far a server's accepted length may be from ours."""
MAX_CONCURRENCY = 64
MEMORY_SHARE = 0.15
"""Of the GPU, for our decoder. The servers may start after it has sized its cache."""
OTHER_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
)


@dataclass(frozen=True)
class Served:
    """A drafter's server, and how it drafts for up to ``concurrency`` requests."""

    name: str
    folder: Path
    command: list[str]
    proposed_tokens: int
    draft_tokens: int
    draft_sampling: DraftSampling
    concurrency: int


def card_command(folder: Path, target: str, start: str) -> list[str]:
    """The words of the card's command that begins with ``start``, with its variables filled in."""
    blocks = re.findall("```sh\n(.*?)\n```", (folder / CARD).read_text(), re.DOTALL)
    (command,) = [block for block in blocks if block.startswith(start)]
    words = shlex.split(command.replace("\\\n", " "))
    drafter = str(folder.absolute())
    return [word.replace("$DRAFTER", drafter).replace("$TARGET", target) for word in words]


def in_vllm(folder: Path, target: str, flags: str) -> Served:
    command = card_command(folder, target, "vllm serve")
    config = json.loads(command[-1])
    proposed = config["num_speculative_tokens"]
    ranges = config.get("num_speculative_tokens_per_batch_size", [(1, MAX_CONCURRENCY, proposed)])
    # Within the first range, the draft length stays the same while the last requests end.
    _, last, draft_tokens = ranges[0]
    if not draft_tokens:
        sys.exit(f"The card of {folder} turns the drafter off for up to {last} requests.")
    return Served(
        name=f"vllm-{read_shape(str(folder)).variant}",
        folder=folder,
        command=command + shlex.split(flags),
        proposed_tokens=proposed,
        draft_tokens=draft_tokens,
        draft_sampling=config.get("draft_sample_method", "greedy"),
        concurrency=min(last, MAX_CONCURRENCY),
    )


def in_sglang(folder: Path, target: str, python: str, flags: str) -> Served:
    command = card_command(folder, target, "python -m sglang")
    tokens = int(command[command.index("--speculative-num-draft-tokens") + 1]) - 1
    command = [python, *command[1:], *shlex.split(flags)]
    return Served("sglang-dflash", folder, command, tokens, tokens, "greedy", MAX_CONCURRENCY)


def vllm_rounds(client: httpx2.Client) -> float:
    pattern = r"^vllm:spec_decode_num_drafts_total\S* (\S+)$"
    return sum(map(float, re.findall(pattern, client.get("/metrics").text, re.MULTILINE)))


def server_length(served: Served, server: Server, case: Comparison) -> float:
    """The tokens after each response's first, over the server's rounds."""
    temperature = case.sampling.temperature
    limit = case.max_new_tokens

    def ask_vllm(prompt: Sequence[int]) -> int:
        body = {"prompt": prompt, "max_tokens": limit, "temperature": temperature}
        reply = client.post("/v1/completions", json=body).raise_for_status().json()
        return reply["usage"]["completion_tokens"] - 1

    def ask_sglang(prompt: Sequence[int]) -> dict[str, Any]:
        parameters = {"max_new_tokens": limit, "temperature": temperature}
        body = {"input_ids": prompt, "sampling_params": parameters}
        return client.post("/generate", json=body).raise_for_status().json()["meta_info"]

    with (
        httpx2.Client(base_url=server.url, timeout=300, trust_env=False) as client,
        ThreadPoolExecutor(served.concurrency) as pool,
    ):
        if served.name.startswith("sglang"):
            infos = list(pool.map(ask_sglang, case.prompts))
            tokens = sum(info["completion_tokens"] - 1 for info in infos)
            return tokens / sum(info.get("spec_verify_ct", 0) for info in infos)
        before = vllm_rounds(client)
        tokens = sum(pool.map(ask_vllm, case.prompts))
        return tokens / (vllm_rounds(client) - before)


def agreement(
    all_served: Sequence[Served], servers: Mapping[str, Server], options: argparse.Namespace
) -> bool:
    """Print the table, and say whether every server answered and is within its tolerance."""
    target = Target(TargetConfig(model=options.target))
    vocab_size = target.hf_config.get_text_config().vocab_size
    limit = target.facts.max_positions - options.max_new_tokens
    reader = PromptReader(DataConfig(train=options.prompts), target.tokenizer, vocab_size, limit)
    prompts = reader.read(options.prompts).ids
    model = target.load(torch.device("cuda"), "bf16")
    greedy = Comparison(model, prompts, options.max_new_tokens, target.eos_token_ids, Sampling(), 0)
    greedy.engine_options["memory_share"] = MEMORY_SHARE
    cases = [
        replace(greedy, prompts=prompts * (options.repeats if t else 1), sampling=Sampling(t))
        for t in TOLERANCES
    ]

    def drive(served: Served) -> list[float]:
        server = servers[served.name]
        server.wait()
        return [server_length(served, server, case) for case in cases]

    def decode(served: Served) -> list[float]:
        drafter = load_drafter(served.folder, model.device, model.dtype)
        settings: dict[str, Any] = {
            "draft_sampling": served.draft_sampling,
            "proposed_tokens": served.proposed_tokens,
        }
        decoded = (case.decode(drafter, served.draft_tokens, **settings) for case in cases)
        return list(map(accepted_length, decoded))

    agrees = True
    with ThreadPoolExecutor(len(all_served)) as pool:
        driven = [pool.submit(drive, served) for served in all_served]
        our_lengths = list(map(decode, all_served))
        print("| Server | Drafts | Temperature | Requests | Its length | Ours | Difference |")
        for served, future, lengths in zip(all_served, driven, our_lengths, strict=True):
            try:
                server_lengths = future.result()
            except (ServerFailed, httpx2.HTTPError) as error:
                print(f"{served.name} failed: {error}", flush=True)
                agrees = False
                continue
            for case, theirs, ours in zip(cases, server_lengths, lengths, strict=True):
                print(
                    f"| {served.name} | {served.draft_tokens}, {served.draft_sampling} "
                    f"| {case.sampling.temperature:g} | {len(case.prompts)} | {theirs:.3f} "
                    f"| {ours:.3f} | {theirs / ours - 1:+.1%} |",
                    flush=True,
                )
                agrees &= abs(theirs / ours - 1) <= TOLERANCES[case.sampling.temperature]
    return agrees


def run_eval(name: str, server: Server, flags: Sequence[str], options: argparse.Namespace) -> bool:
    """Print what ``eval --endpoint`` says of ``server``, also to a file. False if it failed."""
    server.wait()
    command = [sys.executable, "-m", "ds_dflash", "eval", "--endpoint", server.url]
    command += ["--target", options.target, "--prompts", options.prompts]
    command += ["--max-new-tokens", str(options.max_new_tokens), *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    (options.out / f"{name}.txt").write_text(done.stderr + done.stdout)
    failure = done.stderr[-3000:] if done.returncode else ""
    print(f"{name}, exit status {done.returncode}:\n{done.stdout}{failure}", flush=True)
    return not done.returncode


def causes(cases: Mapping[str, tuple[Server, Path]], options: argparse.Namespace) -> bool:
    """Each case is a server, and the drafter that ``eval`` is told that it has."""

    def examine(name: str) -> bool:
        server, drafter = cases[name]
        flags = ["--drafter", str(drafter), "--temperature", "0", "--batch-size", "8"]
        try:
            return run_eval(name, server, flags, options)
        except ServerFailed as error:
            print(error, flush=True)
            return False

    with ThreadPoolExecutor(len(cases)) as pool:
        return all(list(pool.map(examine, cases)))


def speed(server: Server, baseline: Server, options: argparse.Namespace) -> bool:
    baseline.wait()
    succeeded = True
    for temperature in options.temperatures:
        flags = ["--baseline-endpoint", baseline.url, "--temperature", str(temperature)]
        flags += ["--batch-size", *map(str, options.batch_sizes)]
        flags += shlex.split(options.eval_flags)
        succeeded &= run_eval(f"speed-{temperature:g}", server, flags, options)
    return succeeded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("drafters", nargs="+", type=Path, help="exports, each of another variant")
    add("--target", required=True, help="the name or folder that they were trained for")
    add("--prompts", required=True, help="held-out prompts")
    add("--out", type=Path, required=True, help="a folder for the logs")
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--max-new-tokens", type=int, default=256)
    add("--repeats", type=int, default=6, help="answers to each prompt, for sampled agreement")
    add("--temperatures", nargs="+", type=float, default=[0.7, 0], help="for the speed")
    add("--batch-sizes", nargs="+", type=int, default=[1, 8, 32, 128], help="for the speed")
    add("--eval-flags", default="", help="for the speed, such as --waves N")
    add("--vllm-flags", default="", help="for every vLLM server, such as its share of the memory")
    add("--drafter-flags", default="", help="for those vLLM servers that have a drafter")
    add("--sglang-python", help="a Python that has SGLang, to serve the plain drafter too")
    add("--sglang-flags", default="")
    options = parser.parse_args()

    flags = f"{options.vllm_flags} {options.drafter_flags}"
    served = [in_vllm(folder, options.target, flags) for folder in options.drafters]
    first = served[0]
    other = served[-1]
    if options.sglang_python:
        (plain,) = [each.folder for each in served if each.name == "vllm-dflash"]
        served.append(in_sglang(plain, options.target, options.sglang_python, options.sglang_flags))
    for each in served:
        print(f"{each.name}: {shlex.join(each.command)}", flush=True)
    commands = {each.name: each.command for each in served}
    if "causes" in options.parts:
        commands["template"] = [*first.command, "--chat-template", OTHER_TEMPLATE]
    if "speed" in options.parts:
        commands["baseline"] = ["vllm", "serve", options.target, *shlex.split(options.vllm_flags)]

    with running(commands, options.out) as servers:
        passed = "agreement" not in options.parts or agreement(served, servers, options)
        if "causes" in options.parts:
            cases = {
                "healthy": (servers[first.name], first.folder),
                "other-template": (servers["template"], first.folder),
            }
            if other is not first:
                cases["other-drafter"] = (servers[other.name], first.folder)
            if options.sglang_python:
                cases["sglang"] = (servers[served[-1].name], served[-1].folder)
            passed &= causes(cases, options)
        if "speed" in options.parts:
            passed &= speed(servers[first.name], servers["baseline"], options)
    if not passed:
        sys.exit("A server or an eval failed, or a server's accepted length is not ours.")


if __name__ == "__main__":
    main()
