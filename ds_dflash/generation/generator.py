"""One rank's means of having the target write responses: an engine in this process, or a server."""

import gc
import json
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import xxhash

from ds_dflash.config.resuming import response_settings
from ds_dflash.config.schema import RunConfig
from ds_dflash.data.template.chat_template import Template, check_template_args
from ds_dflash.decoding.drafting import check_fit
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.decoding.served import sampling_settings
from ds_dflash.device import has_fp8, pick_device, share_cores
from ds_dflash.distributed.launch import Launch
from ds_dflash.errors import UserError, explained
from ds_dflash.exports.files import load_drafter_for, read_shape
from ds_dflash.generation.backend import Backend, Refusal, Request, ResponseParser
from ds_dflash.generation.conversations import RequestBuilder
from ds_dflash.generation.endpoint import EndpointBackend
from ds_dflash.generation.engine_settings import context_tokens, has_fp8_cache, response_engine
from ds_dflash.generation.job_settings import (
    IMAGE_PROCESSOR,
    TARGET_CONFIG,
    TEMPLATE,
    WEIGHTS,
    recorded_precision,
)
from ds_dflash.generation.local import LocalBackend
from ds_dflash.generation.repeats import LoopCutter
from ds_dflash.target.model import Target
from ds_dflash.terminal import Terminal

_ENDPOINT_BATCH_SIZE = 64
_MAX_UNWATCHED_TOKENS = 2048
"""A stream costs both ends more than one reply, and with this limit a loop wastes little."""


class Generator:
    """Provides the backend, and the means to build its requests and to parse its responses.

    Making one checks the target. Its weights load only once a backend is asked for, onto
    ``device``, or by default onto the local rank's.
    """

    def __init__(
        self,
        config: RunConfig,
        target: Target,
        sampling: Sampling,
        launch: Launch,
        terminal: Terminal,
        device: torch.device | None = None,
    ) -> None:
        self.config = config
        self.sampling = sampling
        self.launch = launch
        self.terminal = terminal
        self._target = target
        self._device = device
        self._loaded: tuple[LocalBackend, int] | None = None
        self._shows_images = False
        settings = config.generate
        context = context_tokens(config, target)
        vocab_size = target.hf_config.get_text_config().vocab_size
        processor = target.image_processor
        self.requests = RequestBuilder(config, target.tokenizer, context, vocab_size, processor)
        self.parser = ResponseParser(target.tokenizer, config.data)
        self.cutter = LoopCutter(target.tokenizer, self.parser) if settings.stop_loops else None
        for note in check_template_args(target.tokenizer, config.data):
            self.terminal.warn(note)
        if not settings.endpoint:
            target.require_decodable()
            target.require_weights()

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The settings that must be the same when generation resumes, apart from the prompts."""
        config = self.config
        settings = response_settings(config) | {
            **sampling_settings(self.sampling),
            "generate.context_tokens": self.requests.context_tokens,
            "target.precision": recorded_precision(config.target_precision),
            "the tokenizer": self.requests.tokenizer_id,
            TEMPLATE: xxhash.xxh64_hexdigest(json.dumps(self.requests.template.source).encode()),
        }
        if config.generate.endpoint:
            # A server's weights cannot be seen.
            settings[TARGET_CONFIG] = self._target.config_hash()
        else:
            settings[WEIGHTS] = self._target.fingerprint(config.data.cache_root)
        return settings

    def image_settings(self) -> dict[str, Any]:
        """What must be the same too, if the prompts have images."""
        return {IMAGE_PROCESSOR: self._target.processor_hash()}

    def describe_limits(self) -> str:
        """A sentence on where responses are cut."""
        loops = "stopped" if self.cutter else "not stopped"
        return (
            f"Limits: {self.config.generate.max_new_tokens:,} tokens in a response and "
            f"{self.requests.context_tokens:,} with its prompt; loops are {loops}."
        )

    def template_has_changed(self) -> bool:
        """Whether the file in ``data.chat_template`` now differs from the template in use."""
        on_disk = Template(self._target.tokenizer, self.config.data)
        return on_disk.source != self.requests.template.source

    def backend(self, prompts: int, has_images: bool = False) -> tuple[Backend, int]:
        """Return a backend for this number of ``prompts``, and its batch size.

        A local backend is made once, so a second call does not load the target again.
        """
        check_given_drafter(self.config, self._target)
        if self.config.generate.endpoint:
            batch_size = min(self.config.generate.batch_size or _ENDPOINT_BATCH_SIZE, prompts)
            return self._connect(batch_size), batch_size
        if has_images and not self._shows_images and self._target.image_processor.takes_images:
            # The KV cache of an engine for text has left no room for the vision encoder.
            self._shows_images = True
            self.unload()
            gc.collect()
            # Until then, the GPU reports that cache's memory as taken, and the target is refused.
            torch.cuda.empty_cache()
        if self._loaded is None:
            self._loaded = self._load()
        return self._loaded

    def unload(self) -> None:
        """Let go of the engine and the target's weights."""
        self._loaded = None

    def describe_drafts(self) -> str | None:
        """A sentence on what the loaded engine's drafter has done, if it has one."""
        return self._loaded[0].describe_drafts() if self._loaded else None

    def trial_request(self) -> Request:
        """A request that any working server should answer."""
        request = self.requests.build([{"role": "user", "content": "Hi"}], name="trial")
        if isinstance(request, Refusal):
            raise UserError(f"Not even the prompt 'Hi' can be answered: {request.reason}.")
        return replace(request, max_new_tokens=1)

    def _stop_ids(self) -> frozenset[int]:
        """The tokens that end a response. Warns of those at which a server would not stop."""
        for note in self.parser.stop_notes(self._target.eos_token_ids):
            self.terminal.warn(note)
        return self.parser.stop_ids(self._target.eos_token_ids)

    def _connect(self, batch_size: int) -> Backend:
        settings = self.config.generate
        extra_stop_ids = self._stop_ids() - self._target.eos_token_ids
        longest = min(settings.max_new_tokens, self.requests.context_tokens)
        has_loop = self.cutter.has_loop if self.cutter and longest > _MAX_UNWATCHED_TOKENS else None
        target = self._target.config
        backend = EndpointBackend(
            settings,
            self.sampling,
            target.model,
            batch_size,
            extra_stop_ids,
            has_loop,
            target.image_args,
        )
        trial = self.trial_request()
        self.terminal.say(f"Generating through {settings.endpoint}, {batch_size} at a time.")
        if not backend.probe(trial):
            self.terminal.warn(
                "the endpoint returns no token ids, or renders the prompt unlike the target's own "
                "template. Only the text is kept, and tokenising it again may not give the ids "
                "that the target wrote."
            )
        if not backend.neutral_fields:
            self.terminal.warn(
                "the endpoint refuses repetition_penalty or min_p, "
                "so they are left to its defaults."
            )
        if has_loop and not backend.streams:
            self.terminal.warn(
                "the endpoint cannot stream its responses with their token ids, so a loop is cut "
                "only once the server has written it to the limit. A lower "
                "generate.max_new_tokens bounds that work."
            )
        if backend.context_tokens and backend.context_tokens < self.requests.context_tokens:
            self.terminal.warn(
                f"the endpoint's context is {backend.context_tokens:,} tokens, "
                "so responses end there."
            )
        return backend

    def _load(self) -> tuple[LocalBackend, int]:
        return self._load_with(self.config.generate.given_drafter)

    def _load_with(self, drafter_name: str | None) -> tuple[LocalBackend, int]:
        config = self.config
        device = self._device or _rank_device(self.launch, config.topology.share_gpu)
        if device.type == "cpu":
            self._target.refuse_cpu_fallback()
        precision = config.target_precision
        if precision == "fp8" and not has_fp8(device):
            precision = "bf16"
            self.terminal.warn(
                "target.precision is fp8, but this device has no FP8 units, "
                "so generate decodes in bf16."
            )
        elif config.wants_fp8_cache and not has_fp8(device):
            self.terminal.warn(
                "generate.fp8_cache is always, but this device has no FP8 units, "
                f"so the KV cache is in {precision}."
            )
        self.terminal.say(f"Loading the target on {device.type} in {precision}.")
        model = self._target.load(device, precision)
        vision = None
        if self._shows_images:
            vision = self._target.load_vision(self.requests.processor.table, precision, device)
        stop_ids = self._stop_ids()
        drafter = None
        if drafter_name:
            with explained("generate.drafter", UserError):
                drafter = load_drafter_for(drafter_name, model)
        engine = response_engine(
            model,
            config,
            self.requests.context_tokens,
            device,
            self.launch,
            stop_ids,
            self.sampling,
            config.generate.stop_loops,
            drafter=drafter,
            vision=vision,
        )
        for note in engine.notes:
            self.terminal.warn(note)
        cache = "an FP8 cache" if has_fp8_cache(config, device) else "a cache"
        helped = f", with the drafter {drafter_name}" if drafter else ""
        self.terminal.say(
            f"Generating on {device.type} in {precision}, up to {engine.batch_size} at a time in "
            f"{cache} of {engine.cache_tokens:,} tokens{helped}."
        )
        cache_limit = None
        if engine.max_sequence_tokens < self.requests.context_tokens:
            cache_limit = engine.max_sequence_tokens
            self.terminal.warn(
                f"the memory holds no sequence of more than {cache_limit:,} tokens. A response "
                "that gets so far is cut there, and a longer prompt is not answered."
            )
        return LocalBackend(engine, self.parser, stop_ids, cache_limit), engine.batch_size


def check_given_drafter(config: RunConfig, target: Target) -> None:
    """Refuse a ``generate.drafter`` that cannot write this target's responses."""
    name = config.generate.given_drafter
    if name is None:
        return
    if config.generate.endpoint:
        raise UserError(
            "generate.drafter is for responses that are written here. With generate.endpoint, "
            "leave it out, and give the drafter to the server."
        )
    with explained("generate.drafter", UserError, remedy="For no drafter, set it to null."):
        check_fit(read_shape(name), target.hf_config)


def _rank_device(launch: Launch, share_gpu: bool) -> torch.device:
    """Claim this local rank's GPU, or its share of the CPU's cores."""
    device = pick_device()
    if device.type == "cpu":
        share_cores(launch.local_ranks)
        return device
    index = 0 if share_gpu or launch.sees_only_own_gpu else launch.local_rank
    if index >= torch.cuda.device_count():
        raise UserError(
            f"Local rank {index} has no GPU; launch fewer ranks, or set topology.share_gpu=true."
        )
    torch.cuda.set_device(index)
    return pick_device(f"cuda:{index}")
