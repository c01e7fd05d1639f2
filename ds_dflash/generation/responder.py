"""One rank's way to have the target answer: loaded here or at a server, and only once there is something to ask."""

import json
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import xxhash

from ds_dflash.config.generation import GenerateConfig
from ds_dflash.config.models import Precision
from ds_dflash.config.resuming import response_settings
from ds_dflash.config.schema import RunConfig
from ds_dflash.data.template.chat_template import Template, check_template_args
from ds_dflash.decoding.engine import Engine
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.device import pick_device, share_cores
from ds_dflash.distributed.launch import Launch
from ds_dflash.errors import UserError
from ds_dflash.generation.backend import Backend, Question, Refusal
from ds_dflash.generation.dialogues import Turns
from ds_dflash.generation.endpoint import EndpointBackend
from ds_dflash.generation.journal_settings import TARGET_CONFIG, TEMPLATE, WEIGHTS
from ds_dflash.generation.local import LocalBackend
from ds_dflash.kernels.precision import has_fp8
from ds_dflash.target.architecture import decodable_tokens
from ds_dflash.target.model import Target
from ds_dflash.terminal import Terminal

_ENDPOINT_BATCH = 64


class Responder:
    """Making one checks the target without its weights. Unless given a ``device``, it takes its local rank's."""

    def __init__(
        self,
        config: RunConfig,
        launch: Launch,
        terminal: Terminal,
        device: torch.device | None = None,
    ) -> None:
        self.config, self.launch, self.terminal, self._device = config, launch, terminal, device
        self.target = Target(config.target)
        described, tokenizer = self.target.hf_config, self.target.tokenizer
        self._template = Template(tokenizer, config.data).source
        # With the template's text in place of its file, which would be read again for every turn.
        fixed = config.updated("data", chat_template=config.data.chat_template and self._template)
        self.turns = Turns(
            fixed,
            tokenizer,
            context_tokens(config, described),
            described.get_text_config().vocab_size,
        )
        for note in check_template_args(tokenizer, config.data):
            terminal.say(f"warning: {note}")
        if not config.generate.temperature and (config.generate.top_k or config.generate.top_p < 1):
            terminal.say(
                "warning: generate.top_p and generate.top_k have no effect while generate.temperature is 0."
            )
        if not config.generate.endpoint:
            self.target.require_decodable()
            self.target.require_weights()

    @cached_property
    def settings(self) -> dict[str, Any]:
        """All that must be the same on resuming, but the prompts."""
        config, turns = self.config, self.turns
        template = xxhash.xxh64_hexdigest(json.dumps(self._template).encode())
        resolved = {
            "generate.context_tokens": turns.context_tokens,
            "target.precision": _precision(config),
        }
        if config.generate.endpoint:
            target = {TARGET_CONFIG: self.target.config_hash()}
        else:
            target = {WEIGHTS: self.target.fingerprint(config.data.cache_root)}
        contents = {"the tokenizer": turns.tokenizer_id, TEMPLATE: template}
        return response_settings(config) | resolved | contents | target

    @property
    def template_has_changed(self) -> bool:
        return Template(self.turns.tokenizer, self.config.data).source != self._template

    def backend(self, prompts: int) -> tuple[Backend, int]:
        """For so many prompts, with the responses that it can have under way at once."""
        if self.config.generate.endpoint:
            batch_size = min(self.config.generate.batch_size or _ENDPOINT_BATCH, prompts)
            return self._connect(batch_size), batch_size
        return self._loaded

    def trial(self) -> Question:
        """One that any server should answer."""
        trial = self.turns.question([{"role": "user", "content": "Hi"}], None, "trial")
        if isinstance(trial, Refusal):
            raise UserError(f"Not even the prompt 'Hi' can be answered: {trial.reason}.")
        return replace(trial, max_new_tokens=1)

    def _stop_ids(self, listed: frozenset[int]) -> frozenset[int]:
        for note in self.turns.replies.stop_notes(listed):
            self.terminal.say(f"warning: {note}")
        return self.turns.replies.stop_ids(listed)

    def _connect(self, batch_size: int) -> Backend:
        listed, settings = (
            self.target.eos_token_ids,
            self.config.generate,
        )
        backend, say = (
            EndpointBackend(self.turns.config, batch_size, self._stop_ids(listed) - listed),
            self.terminal.say,
        )
        trial = self.trial()
        say(
            f"Generating through {settings.endpoint}, {batch_size} at a time, {_sampling_in_words(settings)}."
        )
        if not backend.probe(trial):
            say(
                "warning: the endpoint returns no token ids, or renders the prompt unlike the target's own template."
                " Only the text is kept, and tokenising it again may not give the ids that the target wrote."
            )
        if not backend.neutral:
            say(
                "warning: the endpoint refuses repetition_penalty or min_p, so they are left to its defaults."
            )
        return backend

    @cached_property
    def _loaded(self) -> tuple[Backend, int]:
        config, settings, say = self.config, self.config.generate, self.terminal.say
        device = self._device or _own_device(config, self.launch)
        precision = config.target_precision if has_fp8(device) else _precision(config)
        if precision != config.target_precision:
            say(
                "warning: target.precision is fp8, but this device has no FP8 units, so generate decodes in bf16."
            )
        say(f"Loading the target on {device.type} in {precision}.")
        model = self.target.load(device, precision)
        stop_ids = self._stop_ids(self.target.eos_token_ids)
        engine = response_engine(
            model, config, self.turns.context_tokens, device, self.launch, stop_ids
        )
        for note in engine.notes:
            say(f"warning: {note}")
        room = f"up to {engine.batch_size} at a time in a cache of {engine.cache_tokens:,} tokens"
        say(f"Generating on {device.type} in {precision}, {room}, {_sampling_in_words(settings)}.")
        return LocalBackend(engine, self.turns.replies, stop_ids), engine.batch_size


def response_engine(
    model: Any,
    config: RunConfig,
    context: int,
    device: torch.device,
    launch: Launch,
    stop_ids: frozenset[int] = frozenset(),
) -> Engine:
    """The one that writes the responses, and that ``plan`` times."""
    settings = config.generate
    return Engine(
        model,
        batch_size=settings.batch_size,
        context_tokens=context,
        sampling=Sampling(settings.temperature, settings.top_p, settings.top_k),
        stop_ids=stop_ids,
        **engine_options(config, device, launch),
    )


def engine_options(config: RunConfig, device: torch.device, launch: Launch) -> dict[str, Any]:
    """How one rank's engine is compiled, and its part of the device."""
    on_gpu = device.type == "cuda"
    return {
        "cuda_graphs": config.generate.cuda_graphs,
        "backend": config.compile.backend if on_gpu else "none",
        "memory_share": 1 if on_gpu and not config.topology.share_gpu else 1 / launch.local_ranks,
    }


def context_tokens(config: RunConfig, described: Any) -> int:
    """``generate.context_tokens``, or its default for the target that is ``described``."""
    asked = config.generate.context_tokens
    longest = decodable_tokens(described, served=bool(config.generate.endpoint))
    if asked and longest and asked > longest:
        raise UserError(
            f"generate.context_tokens: the target can decode only {longest} positions; set it to at most that."
        )
    return asked or min(config.data.row_tokens, longest or config.data.row_tokens)


def _precision(config: RunConfig) -> Precision:
    """A job may resume in FP8 what it began in bf16, as on another kind of GPU."""
    return "bf16" if config.target_precision == "fp8" else config.target_precision


def _own_device(config: RunConfig, launch: Launch) -> torch.device:
    if (device := pick_device()).type == "cpu":
        share_cores(launch.local_ranks)
        return device
    index = 0 if config.topology.share_gpu else launch.local_rank
    if index >= torch.cuda.device_count():
        raise UserError(
            f"Local rank {index} has no GPU; launch fewer ranks, or set topology.share_gpu=true."
        )
    torch.cuda.set_device(index)
    return pick_device(f"cuda:{index}")


def _sampling_in_words(settings: GenerateConfig) -> str:
    if settings.temperature == 0:
        return "greedy"
    return f"temperature {settings.temperature}, top_p {settings.top_p}, top_k {settings.top_k or 'off'}"
