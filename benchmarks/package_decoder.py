"""An export's accepted length in the dflash package, on the held-out prompts of `benchmarks.race`.

It needs: pip install --no-deps dflash==0.1.0
"""

import argparse
import json
from pathlib import Path

import torch
from dflash import model as dflash

from ds_dflash.config.load import load_config
from ds_dflash.config.models import Precision
from ds_dflash.data.template.chat_template import prompt_ids
from ds_dflash.device import DTYPES, pick_device
from ds_dflash.target.model import Target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="the race's run.yaml")
    parser.add_argument("drafter", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="section.key=value")
    args = parser.parse_args()
    config = load_config(args.config, args.overrides)
    device = pick_device()
    target = Target(config.target)
    precision: Precision = "fp32" if config.target_precision == "fp32" else "bf16"
    model = target.load(device, precision)
    (architecture,) = json.loads((args.drafter / "config.json").read_text())["architectures"]
    drafter_class = getattr(dflash, architecture)
    drafter = drafter_class.from_pretrained(args.drafter, dtype=DTYPES[precision]).to(device)
    stop_ids = list(target.eos_token_ids)

    # The package's own statistics need CUDA, so the target's calls are counted: one for each
    # prompt, then one a round.
    calls = []
    model.register_forward_hook(lambda *_: calls.append(1))
    tokens = 0
    lines = Path(str(config.data.eval)).read_bytes().splitlines()
    for done, line in enumerate(lines, 1):
        messages = json.loads(line)["messages"][:-1]
        prompt = prompt_ids(target.tokenizer, messages, None, config.data)
        ids = torch.tensor([prompt], device=device)
        output = drafter.spec_generate(model, ids, config.generate.max_new_tokens, stop_ids)
        tokens += output.shape[1] - len(prompt) - 1
        rounds = max(len(calls) - done, 1)
        print(f"{done} prompts: accepted length {tokens / rounds:.3f}", flush=True)


if __name__ == "__main__":
    main()
