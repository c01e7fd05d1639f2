"""A user's program: python fit_script.py RUN.yaml. It prints what it found as JSON, on its last line."""

import json
import os
import signal
import sys

import yaml

import ds_dflash


def process_state():
    import torch

    handlers = [repr(signal.getsignal(number)) for number in sorted(signal.valid_signals())]
    streams = [id(sys.stdout), id(sys.stderr), os.fstat(1).st_ino, os.fstat(2).st_ino]
    torch_state = [torch._dynamo.eval_frame._stance.stance, torch.distributed.is_initialized(), torch.initial_seed()]
    return [handlers, streams, dict(os.environ), torch_state]


def main(path):
    assert "torch" not in sys.modules
    import torch

    torch.manual_seed(77)
    torch.compiler.set_stance("eager_on_recompile")
    signal.signal(signal.SIGTERM, print)
    with open(path) as file:  # noqa: PTH123
        settings = yaml.safe_load(file) | {"compile": {"backend": "aot_eager"}}
    settings["drafter"]["num_layers"] = 1
    before, found = process_state(), {}
    found["first"] = ds_dflash.fit(settings | {"output_dir": "first"})
    found["second"] = ds_dflash.fit(ds_dflash.RunConfig(**settings, output_dir="second"))
    try:
        ds_dflash.fit(settings | {"output_dir": "first", "seed": 1})
    except ds_dflash.UserError as error:
        found["refusal"] = str(error)
    found["launched"] = ds_dflash.fit(settings | {"output_dir": "launched", "compile": {"backend": "none"}}, ranks=3)
    found["states"] = before, process_state()
    print(json.dumps(found, default=lambda value: vars(value) if hasattr(value, "steps") else str(value)))


if __name__ == "__main__":
    main(sys.argv[1])
