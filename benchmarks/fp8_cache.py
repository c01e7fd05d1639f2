"""What an FP8 KV cache does to greedy responses, and to a drafter's accepted length on them.

The weights are the same both times: bf16 on a GPU, fp32 on a CPU.
"""

import argparse
import json
from pathlib import Path

from benchmarks.side_by_side import device_name
from ds_dflash.config.models import TargetConfig
from ds_dflash.decoding.engine import Engine
from ds_dflash.device import pick_device
from ds_dflash.exports.files import load_drafter_for
from ds_dflash.target.model import Target

_MAX_NEW_TOKENS = 256
_CONTEXT_TOKENS = 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--drafter", required=True)
    parser.add_argument("--questions", type=Path, required=True, help="JSONL, with `question`")
    args = parser.parse_args()
    device = pick_device()
    target = Target(TargetConfig(model=args.model))
    model = target.load(device, "bf16" if device.type == "cuda" else "fp32")
    drafter = load_drafter_for(args.drafter, model)
    prompts = []
    for line in args.questions.read_bytes().splitlines():
        chat = [{"role": "user", "content": json.loads(line)["question"]}]
        encoded = target.tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        prompts.append(encoded["input_ids"])

    responses = []
    for fp8 in (False, True):
        engine = Engine(
            model,
            context_tokens=_CONTEXT_TOKENS,
            stop_ids=target.eos_token_ids,
            drafter=drafter,
            fp8_cache=fp8,
        )
        responses.append(engine.generate(prompts, _MAX_NEW_TOKENS))
        length = engine.counts.produced / engine.counts.rounds
        print(f"{'FP8' if fp8 else 'Unquantised'} cache: accepted length {length:.3f}", flush=True)
        del engine
    same = sum(first == second for first, second in zip(*responses, strict=True))
    print(f"{same} of {len(prompts)} responses are the same, on {device_name()}")


if __name__ == "__main__":
    main()
