"""speculators in the race: its DFlash2, optimizers and defaults, on our rows and hidden states."""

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
from ds_dflash.distributed.routing import Item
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
_LOSS = "kl_div"
_WARM_UP_SHARE = 0.01
_MAX_GRAD_NORM = 1.0


def _with_last_layer(run: Run) -> Run:
    """Tap the target's last layer too, from which speculators' loss computes the logits."""
    facts = run.target.facts
    taps = (*run.resolved.shape.target_layer_ids, facts.num_layers - 1)
    shape = run.resolved.shape.model_copy(update={"target_layer_ids": taps})
    resolved = replace(run.resolved, shape=shape, layer_costs=facts.layer_active_parameters)
    return replace(run, resolved=resolved)


class Speculators(Ours):
    """Trains with speculators, and evaluates its weights in our drafter, as for all entrants."""

    def __init__(self, run: Run) -> None:
        super().__init__(_with_last_layer(run))
        self._evaluator = drafter_role(run, self.rank.device, self.rank.compiler)
        loader = run.target.part_loader(torch.float32, self.rank.device)
        self._target_parts = loader.load_without_layers(embedding=True, head=True)
        self._module = speculators_module(run.resolved.shape, "dflash2", self.rank.device)

    def start(self, run: Run, cache_dir: Path | None) -> None:
        self.target.read_row = run.dataset.row
        self._run = run
        self._features = self.features(cache_dir)
        self._steps_done = 0
        torch.manual_seed(run.config.seed)
        self._reset_weights(run)
        train = run.resolved.train
        settings = SimpleNamespace(**_OPTIMIZER, lr=train.lr, muon_lr=train.lr)
        build_optimizers = import_module("speculators.train.optimizers").build_optimizers
        self._optimizers = build_optimizers(self._module, settings)
        warm_up_steps = int(_WARM_UP_SHARE * train.max_steps)
        self._schedules = [
            get_linear_schedule_with_warmup(optimizer, warm_up_steps, train.max_steps)
            for optimizer in self._optimizers
        ]
        # The fused loss fails on torch 2.11. The "eager" one is compiled with the forward pass.
        self._options, _ = self._module.get_trainer_kwargs(
            loss_fn=_LOSS, loss_implementation="eager", max_anchors=run.resolved.anchors_per_row
        )

    def _reset_weights(self, run: Run) -> None:
        """Give the module new weights in place, since another module would be compiled anew."""
        module = self._module
        target = self._target_parts
        fresh = speculators_module(run.resolved.shape, "dflash2", self.rank.device)
        module.load_state_dict(fresh.state_dict())
        module.embed_tokens.load_state_dict(target.get_input_embeddings().state_dict())
        module.verifier_norm.load_state_dict(target.get_decoder().norm.state_dict())
        for head in (module.lm_head, module.verifier_lm_head):
            head.load_state_dict(target.get_output_embeddings().state_dict())

    def step(self) -> None:
        self._steps_done += 1
        run = self._run
        for item in run.dataset.schedule(0).training_items(self._steps_done, 0, 1):
            (self._loss(item) / run.resolved.train.rows_per_step).backward()
        torch.nn.utils.clip_grad_norm_(self._module.parameters(), _MAX_GRAD_NORM)
        for each in (*self._optimizers, *self._schedules):
            each.step()
        self._module.zero_grad()

    def _loss(self, item: Item) -> torch.Tensor:
        device = self.rank.device
        row = self._run.dataset.row(item)
        states = self._features.fetch(item).features  # [taps + 1, tokens, hidden]
        columns = {
            "input_ids": row.tokens,
            "loss_mask": row.supervised,
            "position_ids": row.positions,
            "document_ids": np.cumsum(row.positions == 0),
        }
        inputs = {name: to_device(values, device)[None] for name, values in columns.items()}
        is_bf16 = self._run.resolved.dtype == torch.bfloat16
        with torch.autocast(device.type, torch.bfloat16, enabled=is_bf16):
            _, loss, _ = self._module(
                hidden_states=states[:-1].transpose(0, 1).flatten(1)[None],
                verifier_last_hidden_states=states[-1:],
                **inputs,
                **self._options,
            )
        return loss

    def accepted_length(self) -> float:
        stored = {standard_name(name): tensor for name, tensor in self._module.state_dict().items()}
        self._evaluator.drafter.load_state_dict(from_served(self._run.resolved.shape, stored))
        items = [Item(number, held_out=True) for number in range(self._run.stats.eval_rows)]
        payloads = (Payload(self._features.fetch(item).features[:-1], None) for item in items)
        return self._evaluator.evaluate(items, payloads)[ACCEPTED_LENGTH]
