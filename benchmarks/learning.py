"""Train briefly for SmolLM2-135M-Instruct, and measure the accepted length three ways on unseen prompts.

They are the trainer's own figure, that of `ds-dflash eval`'s decoder, and that of the dflash package's decoder
(pip install --no-deps dflash==0.1.0). OUT keeps the run config, which `benchmarks.ablation` can take.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import yaml
from dflash.model import DFlashDraftModel

from benchmarks.runs import launch, logged
from ds_dflash import cli
from ds_dflash.config.load import load_config
from ds_dflash.data.rows.chat_template import prompt_ids
from ds_dflash.drafter.export.served_files import load_drafter
from ds_dflash.evaluation.decode import speculate
from ds_dflash.evaluation.measure import accepted_length
from ds_dflash.pipeline.device import pick_device
from ds_dflash.target.causal_lm import load_whole
from ds_dflash.target.stop_tokens import stop_token_ids
from ds_dflash.target.tokenizer import load_tokenizer

_NEW_TOKENS = 96


def package_accepted_length(folder: Path, target: Any, prompts: list[list[int]], stop: list[int]) -> float:
    """Its own statistics need CUDA, so the target's calls are counted: one for the prompt, then one a round."""
    drafter, calls, tokens = DFlashDraftModel.from_pretrained(folder).to(target.device), [], 0
    with target.register_forward_hook(lambda *_: calls.append(1)):
        for prompt in prompts:
            output = drafter.spec_generate(target, torch.tensor([prompt], device=target.device), _NEW_TOKENS, stop)
            tokens += output.shape[1] - len(prompt) - 1
    return tokens / (len(calls) - len(prompts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=Path, required=True, help="chats that this model answered")
    parser.add_argument("--prompts", type=Path, required=True, help="other prompts, of one turn each")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("overrides", nargs="*", metavar="section.key=value")
    args = parser.parse_args()
    out = args.out.absolute()
    path, held_out = out / "run.yaml", out / "held_out.jsonl"
    settings = {
        "target": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "data": {"train": str(args.train.absolute()), "eval": str(held_out), "row_tokens": 512, "anchors_per_row": 128},
        "drafter": {"num_layers": 2, "target_layer_ids": [1, 14, 27], "block_size": 8},
        "train": {"lr": 2e-3, "max_steps": 100, "rows_per_step": 3, "precision": "fp32"},
        "compile": {"backend": "none"},
        "mlflow": {"tracking_uri": f"sqlite:///{out}/mlflow.db"},
        "generate": {"max_new_tokens": _NEW_TOKENS},
    }
    out.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(settings))
    generate = ["generate", "--config", str(path), "--prompts", str(args.prompts), "--out", str(held_out)]
    if not held_out.exists() and (status := cli.main(generate)):
        raise SystemExit(status)
    run = launch(path, out / "-".join(["run", *args.overrides]), args.overrides)

    config, device = load_config(path), pick_device()
    tokenizer, target = load_tokenizer(config.target), load_whole(config.target, device, torch.float32)
    chats = [json.loads(line)["messages"] for line in held_out.read_text().splitlines()]
    prompts = [prompt_ids(tokenizer, messages[:-1], None, config.data) for messages in chats]
    stop, drafter = list(stop_token_ids(target, tokenizer)), load_drafter(str(run / "drafter"), device, torch.float32)
    report = {
        "prompts": len(prompts),
        "trainer": logged(run, "eval/accepted_length").popitem()[1],
        "eval": accepted_length([speculate(target, drafter, prompt, _NEW_TOKENS, stop) for prompt in prompts]),
        "dflash": package_accepted_length(run / "drafter", target, prompts, stop),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
