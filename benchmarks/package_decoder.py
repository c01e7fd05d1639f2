"""An export's accepted length in the dflash package's decoder, on the held-out prompts of a race.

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
    config, device = load_config(args.config, args.overrides), pick_device()
    target = Target(config.target)
    tokenizer = target.tokenizer
    precision: Precision = "fp32" if config.target_precision == "fp32" else "bf16"
    dtype = DTYPES[precision]
    model = target.load(device, precision)
    (architecture,) = json.loads((args.drafter / "config.json").read_text())["architectures"]
    drafter = getattr(dflash, architecture).from_pretrained(args.drafter, dtype=dtype).to(device)
    stop, calls, tokens = list(target.eos_token_ids), [], 0
    # Its own statistics need CUDA, so the target's calls are counted: one for the prompt, then one a round.
    model.register_forward_hook(lambda *_: calls.append(1))
    for done, line in enumerate(Path(str(config.data.eval)).read_bytes().splitlines(), 1):
        prompt = prompt_ids(tokenizer, json.loads(line)["messages"][:-1], None, config.data)
        output = drafter.spec_generate(
            model, torch.tensor([prompt]).to(device), config.generate.max_new_tokens, stop
        )
        tokens += output.shape[1] - len(prompt) - 1
        print(
            f"{done} prompts: accepted length {tokens / max(len(calls) - done, 1):.3f}", flush=True
        )


if __name__ == "__main__":
    main()
