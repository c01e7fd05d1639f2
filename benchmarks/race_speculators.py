"""speculators in the race: its DFlash2 module, optimizers and defaults, on our rows and hidden states."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from transformers import get_linear_schedule_with_warmup

from benchmarks.peers import speculators_module
from benchmarks.race_runs import Ours
from benchmarks.shapes import drafter_role
from ds_dflash.device import to_device
from ds_dflash.distributed.schedule import Item
from ds_dflash.exports.format import from_served, standard_name
from ds_dflash.run.resolve import Run
from ds_dflash.training.checkpoints.storage import ACCEPTED_LENGTH
from ds_dflash.training.payload import Payload

# The defaults of its command line, which cannot be imported without its dependencies.
_OPTIMIZER = {
    "optimizer": "muon",
    "weight_decay": 0.01,
    "muon_momentum": 0.95,
    "muon_weight_decay": 0.1,
    "muon_ns_steps": 5,
    "muon_adjust_lr_fn": "match_rms_adamw",
}
_LOSS, _WARM_UP_SHARE, _CLIP = "kl_div", 0.01, 1.0


def _with_last_layer(run: Run) -> Run:
    """Its loss computes the target's logits from the last layer's output."""
    facts = run.target.facts
    taps = (*run.resolved.shape.target_layer_ids, facts.num_layers - 1)
    shape = run.resolved.shape.model_copy(update={"target_layer_ids": taps})
    resolved = replace(run.resolved, shape=shape, layer_costs=facts.layer_active_parameters)
    return replace(run, resolved=resolved)


class Speculators(Ours):
    """Its weights are evaluated by our drafter, so that all entrants' rounds are counted by the same code."""

    def __init__(self, run: Run) -> None:
        super().__init__(_with_last_layer(run))
        self._judge = drafter_role(run, self.rank.device, self.rank.compiler)
        loader = run.target.part_loader(torch.float32, self.rank.device)
        self._ends = loader.load_without_layers(embedding=True, head=True)
        self._module = speculators_module(run.resolved.shape, "dflash2", self.rank.device)

    def start(self, run: Run, kept: Path | None) -> None:
        self.target.read_row = run.dataset.row
        self._run, self._rows, self._done, module = run, self.rows(kept), 0, self._module
        torch.manual_seed(run.config.seed)
        # A second module would be compiled anew.
        module.load_state_dict(
            speculators_module(run.resolved.shape, "dflash2", self.rank.device).state_dict()
        )
        module.embed_tokens.load_state_dict(self._ends.get_input_embeddings().state_dict())
        module.verifier_norm.load_state_dict(self._ends.get_decoder().norm.state_dict())
        for head in (module.lm_head, module.verifier_lm_head):
            head.load_state_dict(self._ends.get_output_embeddings().state_dict())
        settings = SimpleNamespace(
            **_OPTIMIZER, lr=run.resolved.train.lr, muon_lr=run.resolved.train.lr
        )
        self._optimizers = import_module("speculators.train.optimizers").build_optimizers(
            module, settings
        )
        rise = int(_WARM_UP_SHARE * run.resolved.train.max_steps)
        self._schedules = [
            get_linear_schedule_with_warmup(each, rise, run.resolved.train.max_steps)
            for each in self._optimizers
        ]
        # The fused loss fails on torch 2.11. The "eager" one is compiled with the rest of the forward.
        self._options, _ = module.get_trainer_kwargs(
            loss_fn=_LOSS,
            loss_implementation="eager",
            max_anchors=run.resolved.anchors_per_row,
        )

    def step(self) -> None:
        self._done, run, device = self._done + 1, self._run, self.rank.device
        for item in run.dataset.schedule(0).training_items(self._done, 0, 1):
            row, states = run.dataset.row(item), self._rows.fetch(item).features
            columns = {
                "input_ids": row.tokens,
                "loss_mask": row.supervised,
                "position_ids": row.positions,
                "document_ids": np.cumsum(row.positions == 0),
            }
            with torch.autocast(
                device.type, torch.bfloat16, enabled=run.resolved.dtype == torch.bfloat16
            ):
                _, loss, _ = self._module(
                    hidden_states=states[:-1].transpose(0, 1).flatten(1)[None],
                    verifier_last_hidden_states=states[-1:],
                    **{name: to_device(values, device)[None] for name, values in columns.items()},
                    **self._options,
                )
            (loss / run.resolved.train.rows_per_step).backward()
        torch.nn.utils.clip_grad_norm_(self._module.parameters(), _CLIP)
        for each in (*self._optimizers, *self._schedules):
            each.step()
        self._module.zero_grad()

    def accepted_length(self) -> float:
        stored = {standard_name(name): tensor for name, tensor in self._module.state_dict().items()}
        self._judge.drafter.load_state_dict(from_served(self._run.resolved.shape, stored))
        items = [Item(number, held_out=True) for number in range(self._run.stats.eval_rows)]
        payloads = (Payload(self._rows.fetch(item).features[:-1], None) for item in items)
        return self._judge.evaluate(items, payloads)[ACCEPTED_LENGTH]
