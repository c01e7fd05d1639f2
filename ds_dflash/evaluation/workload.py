"""What ``eval`` asks of the target: the sets of requests, and the sampling of each request.

No weights are needed for any of it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ds_dflash.config.data import DataConfig
from ds_dflash.config.evaluation import CUTS_NEED_SAMPLING, EvalOptions
from ds_dflash.config.generation import SAMPLING_KEYS
from ds_dflash.config.load import IGNORE_TRAIN, load_config
from ds_dflash.config.models import Precision, TargetConfig
from ds_dflash.data.conversations.conversation import Message
from ds_dflash.data.files.permissions import ReadAccess
from ds_dflash.data.files.sources import resolve
from ds_dflash.data.template.chat_template import check_template_args
from ds_dflash.decoding.sampling import GREEDY, Sampling
from ds_dflash.decoding.served import request_sampling, unsupported_settings
from ds_dflash.errors import UserError
from ds_dflash.evaluation.comparison import Comparison
from ds_dflash.evaluation.deepening import Deepener, check_depths
from ds_dflash.evaluation.held_out import held_out_prompts, run_sampling_values
from ds_dflash.evaluation.prompts import Prompt, PromptReader, PromptSet
from ds_dflash.generation.backend import ResponseParser
from ds_dflash.kernels.paged import NO_WINDOW
from ds_dflash.target.location import GENERATION_CONFIG
from ds_dflash.target.model import Target
from ds_dflash.target.vision import Vision
from ds_dflash.terminal import plural

HELD_OUT = "held-out conversations"
"""The name of the prompt set that a run gives when no source is named."""
_SAMPLINGS_SHOWN = 4


@dataclass(frozen=True)
class SamplingSummary:
    """How a set of requests is sampled, for the report."""

    commonest: Sampling
    description: str
    """The requests' one sampling in words, or that they have several."""
    origin: str
    """Where the values come from, in words."""
    notes: list[str]

    def settings(self) -> dict[str, Any]:
        """Its part of a report's ``settings``."""
        values = {key: getattr(self.commonest, key) for key in SAMPLING_KEYS}
        return values | {"sampling": self.description, "sampling_from": self.origin}


class Workload:
    """The requests that the options name. Making one reads and checks them."""

    def __init__(self, options: EvalOptions, target: Target) -> None:
        self._options = options
        self.target = target
        tokenizer = self.target.tokenizer
        data_options = options.model_dump(include=DataConfig.model_fields.keys() - {"prompts"})
        self.data = DataConfig(**data_options)
        self._template_notes = check_template_args(tokenizer, self.data)
        self.parser = ResponseParser(tokenizer, self.data)
        vocab_size = self.target.hf_config.get_text_config().vocab_size
        self.reader = PromptReader(
            self.data, tokenizer, vocab_size, self._max_prompt_tokens(), target.image_processor
        )
        self._vision: Vision | None = None
        self._run_sampling: dict[str, Any] = {}
        self.prompt_sets = self._read()
        """By source. They are complete once ``reader.write_history`` has been through them."""
        self._check_cuts_have_effect()
        if options.depth:
            for source, prompt_set in self.prompt_sets.items():
                check_depths(options.depth, source, prompt_set.prompts, self.reader.max_tokens)

    def sampling_of(self, prompt: Prompt) -> Sampling:
        return request_sampling(self._stated(prompt) | self._options.given_sampling, self.target)

    def sampling_summary(self, prompts: Sequence[Prompt]) -> SamplingSummary:
        counts = Counter(map(self.sampling_of, prompts))
        commonest = counts.most_common(1)[0][0]
        origins = [self._origins(prompt) for prompt in prompts]
        description = commonest.describe()
        notes = []
        if len(counts) > 1:
            description = f"{len(counts):,} different samplings"
            notes.append(f"Each request was decoded with its own sampling: {_shares(counts)}.")
        unstated = origins.count([])
        if unstated:
            notes.append(
                f"For {unstated:,} of {plural(len(prompts), 'request')}, neither the request nor "
                f"{GENERATION_CONFIG} states a sampling, so decoding was greedy. A server samples "
                "such requests at temperature 1, and then accepts fewer draft tokens: give the "
                "--temperature that you will serve with."
            )
        given = self._options.given_sampling
        unsupported = dict.fromkeys(
            setting
            for prompt in prompts
            for setting in unsupported_settings({**prompt.sampling, **given}, self.target)
        )
        if unsupported:
            notes.append(
                f"The requests or {GENERATION_CONFIG} set {', '.join(list(unsupported)[:5])}, "
                "which our decoder does not apply. A server that does may accept fewer tokens."
            )
        names = dict.fromkeys(name for each in origins for name in each or ["the default"])
        return SamplingSummary(commonest, description, " and ".join(names), notes)

    def notes(self) -> list[str]:
        """The warnings about the chat template, which hold for all prompt sets."""
        return [*self._template_notes, *self.parser.stop_notes(self.target.eos_token_ids)]

    def comparison(self, model: Any, prompts: Sequence[Prompt]) -> Comparison:
        """Set up our own decoder for these requests, with the loaded target ``model``."""
        options = self._options
        samplings = [self.sampling_of(prompt) for prompt in prompts]
        return Comparison(
            model,
            [prompt.ids for prompt in prompts],
            options.max_new_tokens,
            self.parser.stop_ids(self.target.eos_token_ids),
            Counter(samplings).most_common(1)[0][0],
            options.seed,
            categories=[prompt.category for prompt in prompts],
            engine_options={"backend": "none"} if options.no_compile else {},
            conversations=[prompt.conversation for prompt in prompts],
            samplings=samplings,
            vision=self.vision(model) if any(prompt.images for prompt in prompts) else None,
        )

    def vision(self, model: Any) -> Vision:
        """What shows the requests' images to the loaded target ``model``."""
        if self._vision is None:
            precision: Precision = "fp32" if model.dtype == torch.float32 else "bf16"
            table = self.target.image_processor.table
            self._vision = self.target.load_vision(table, precision, model.device)
        return self._vision

    def write_history(self, model: Any) -> None:
        """Have ``model`` write the answers that later turns lack, once for all drafters.

        With ``--depth``, each set also gets its requests again behind earlier turns.
        """
        options = self._options

        def answer(prompts: list[Prompt]) -> list[Message]:
            comparison = self.comparison(model, prompts)
            messages = []
            for prompt, request in zip(prompts, comparison.plain, strict=True):
                response = self.parser.parse(request.tokens, prompt.ids, comparison.stop)
                messages.append(self.parser.trim(response, prompt.ids).message)
            return messages

        for source, prompt_set in self.prompt_sets.items():
            written = self.reader.write_history(prompt_set, answer)
            if options.depth:
                deepener = Deepener(written, self.reader, answer, options.seed)
                written = deepener.with_copies_at(options.depth)
            self.prompt_sets[source] = written

    def per_prompt_access(self) -> ReadAccess:
        """Who may read the file of ``--per-prompt``: only those who may read the prompts."""
        options = self._options
        if options.per_prompt is None or not options.prompts:
            return ReadAccess()
        parts = [part for source in options.prompts for part in resolve(source)]
        return ReadAccess.of(parts, self.data, options.per_prompt.parent)

    def _read(self) -> dict[str, PromptSet]:
        options = self._options
        if options.config is not None:
            config = load_config(options.config, [IGNORE_TRAIN] if options.prompts else [])
            if options.is_from_config("target") or options.is_from_config("prompts"):
                self._run_sampling = run_sampling_values(config)
            if not options.prompts:
                max_tokens = self.reader.max_tokens
                return {HELD_OUT: held_out_prompts(config, self.target, max_tokens, options.limit)}
        seed = options.seed if options.shuffle else None
        return {source: self.reader.read(source, options.limit, seed) for source in options.prompts}

    def _max_prompt_tokens(self) -> int:
        # NO_WINDOW is longer than any sequence, and stands in for a context without a limit.
        context = self.target.max_context_tokens() or NO_WINDOW
        if self._options.max_new_tokens >= context:
            raise UserError(f"--max-new-tokens must be below the target's context of {context:,}.")
        return context - self._options.max_new_tokens

    def _stated(self, prompt: Prompt) -> dict[str, Any]:
        """What a request states of sampling. The run speaks for those that state nothing."""
        return dict(prompt.sampling if _states_any(prompt.sampling) else self._run_sampling)

    def _origins(self, prompt: Prompt) -> list[str]:
        """Name all that has given a value to a request's sampling."""
        stated_by = "the requests" if _states_any(prompt.sampling) else "the run"
        file = f"the target's {GENERATION_CONFIG}"
        # Later entries take precedence.
        origins = dict.fromkeys(self.target.generation_settings, file)
        origins |= dict.fromkeys(self._stated(prompt), stated_by)
        origins |= {key: self._options.name(key) for key in self._options.given_sampling}
        is_greedy = self.sampling_of(prompt) == GREEDY
        keys = ["temperature"] if is_greedy else SAMPLING_KEYS
        names = list(dict.fromkeys(origins[key] for key in keys if key in origins))
        # `do_sample` alone turns sampling on.
        return names if names or is_greedy else [file]

    def _check_cuts_have_effect(self) -> None:
        options = self._options
        if not options.has_cut_flag or options.temperature is not None:
            return
        prompts = (prompt for each in self.prompt_sets.values() for prompt in each.prompts)
        if all(request_sampling(self._stated(each), self.target) == GREEDY for each in prompts):
            raise UserError(CUTS_NEED_SAMPLING)


def target_of(options: EvalOptions) -> Target:
    return Target(
        TargetConfig(
            model=options.target,
            revision=options.revision,
            trust_remote_code=options.trust_remote_code,
            image_args=options.image_args,
        )
    )


def _shares(counts: Counter[Sampling]) -> str:
    shown = counts.most_common(_SAMPLINGS_SHOWN)
    shares = [f"{sampling.describe()} for {count:,}" for sampling, count in shown]
    rest = counts.total() - sum(count for _, count in shown)
    if rest:
        shares.append(f"others for {rest:,}")
    return "; ".join(shares)


def _states_any(stated: Mapping[str, Any]) -> bool:
    return any(key in stated for key in SAMPLING_KEYS)
