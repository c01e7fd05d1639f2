"""What a run gives ``eval``: the conversations that it held out, and its sampling."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ds_dflash.config.data import DataConfig
from ds_dflash.config.schema import RunConfig
from ds_dflash.data.conversations.conversation import Conversation
from ds_dflash.data.files.records import RecordError
from ds_dflash.data.rows.held_out import HeldOut, prompts_in
from ds_dflash.data.template.chat_template import prompt_ids
from ds_dflash.data.template.templated_text import TemplatedTextParser
from ds_dflash.decoding.served import as_request, stored_sampling
from ds_dflash.errors import UserError, explained
from ds_dflash.evaluation.image_chats import ImageChatFinder
from ds_dflash.evaluation.prompts import Prompt, PromptSet, sample
from ds_dflash.evaluation.traffic import find_requests, number_conversations
from ds_dflash.images.table import ImageTable, PromptImages, has_images, image_ids
from ds_dflash.target.model import Target
from ds_dflash.terminal import plural
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.dataset import divides_held_out, open_rows
from ds_dflash.training.resolved import resolve_data

_REMEDY = "Give --prompts."


def run_sampling_values(config: RunConfig) -> dict[str, Any]:
    """Return the run's sampling as a request would state it. It is empty before the run begins."""
    settings = Checkpoints(config.folder).settings()
    return as_request(stored_sampling(settings)) if settings else {}


def held_out_prompts(
    config: RunConfig, target: Target, max_tokens: int, limit: int | None
) -> PromptSet:
    """Return the requests on which the run's proof draws, or a sample of ``limit`` of them."""
    held_out, stored_images = _open_held_out(config, target)
    requests = proof_requests(held_out, target.tokenizer, config.data)
    prompts = [prompt for prompt in requests if len(prompt.ids) <= max_tokens]
    too_long = len(requests) - len(prompts)
    notes = []
    if too_long:
        notes.append(
            f"Left out {plural(too_long, 'held-out request')} whose tokens leave no room for "
            "--max-new-tokens in the target's context."
        )
    if not prompts:
        problem = "The run holds out no request that it has not been trained on."
        raise UserError(" ".join([*(notes or [problem]), _REMEDY]))
    share = ", which had no part in choosing its best step" if held_out.divided else ""
    description = f"the conversations that the run in {config.folder.root} held out{share}"
    prompts = sample(prompts, limit, config.data.split_seed)
    if stored_images:
        table = target.image_processor.table
        chats = ImageChatFinder(target.tokenizer, config.data, target.image_processor)
        prompts = [_with_images(prompt, stored_images, table) for prompt in prompts]
        prompts = [chats.with_messages(prompt) if prompt.images else prompt for prompt in prompts]
    return PromptSet(prompts, notes, description)


def _with_images(prompt: Prompt, stored: ImageTable, table: PromptImages) -> Prompt:
    """Move a prompt's images from the rows' table to ``eval``'s, where they have other ids."""
    images = {key: table.add(stored.url(key), stored.layout(key)) for key in image_ids(prompt.ids)}
    ids = [images[token].id if token in images else token for token in prompt.ids]
    return replace(prompt, ids=ids, images=list(images.values()))


def proof_requests(
    held_out: HeldOut, tokenizer: Any, data: DataConfig, only: Sequence[list[int]] | None = None
) -> list[Prompt]:
    """Return the distinct requests of the proof's share, each with its conversation.

    Each is rendered again, which is slow for a long log. ``only`` names the prompts that matter.
    """
    # A segment holds a conversation's requests, as far as each prompt extends the last.
    segments: dict[tuple[int, int], list[list[int]]] = {}
    seen = set()
    for number, row in enumerate(held_out.proof_rows()):
        for segment, ids in prompts_in(row):
            if ids.tobytes() not in seen and (only is None or ids.tolist() in only):
                seen.add(ids.tobytes())
                segments.setdefault((number, segment), []).append(ids.tolist())

    chats = _ChatFinder(tokenizer, data)
    found = [
        [
            chats.prompt(ids, f"held-out row {number + 1}, segment {segment + 1}, request {turn}")
            for turn, ids in enumerate(requests, 1)
        ]
        for (number, segment), requests in segments.items()
    ]
    conversations = number_conversations([_chain(requests[-1]) for requests in found])
    return [
        replace(prompt, conversation=conversation)
        for conversation, requests in zip(conversations, found, strict=True)
        for prompt in requests
    ]


def _open_held_out(config: RunConfig, target: Target) -> tuple[HeldOut, ImageTable | None]:
    """Open the very rows that the run had. Of other rows, the held-out ones may be trained on."""
    settings = Checkpoints(config.folder).settings()
    if not settings:
        raise UserError(
            f"{config.folder.root} has no checkpoint, so what the run held out is not known. "
            "Train first, set data.eval, or give --prompts."
        )
    with explained(
        "Cannot read the conversations that the run held out", UserError, remedy=_REMEDY
    ):
        config.data.require()
        prepared = open_rows(config, resolve_data(config, target), target)
    if prepared.fingerprint != settings["data_fingerprint"]:
        raise UserError(
            "The data, its settings or the tokenizer are not those that the run was trained with, "
            "so its held-out conversations cannot be told from the others. Restore them; the "
            f"run's settings are in {config.folder.config}. Or give --prompts."
        )
    periods = (settings["train.eval_every_steps"], settings["checkpoint.every_steps"])
    has_proof = settings["proof.max_prompts"] != 0
    divided = divides_held_out(periods, settings["steps"], has_proof)
    return prepared.held_out(divided), prepared.images


def _chain(prompt: Prompt) -> list[int]:
    if prompt.messages:
        return find_requests(Conversation(prompt.messages)).chain
    return find_requests(Conversation(input_ids=prompt.ids)).chain


class _ChatFinder:
    """Recovers the messages of a prompt, of which rows keep only the ids."""

    def __init__(self, tokenizer: Any, data: DataConfig) -> None:
        self._tokenizer = tokenizer
        self._data = data
        self._parser = TemplatedTextParser(tokenizer, data)

    def prompt(self, ids: list[int], location: str) -> Prompt:
        """Return the request, with messages only if the template makes exactly ``ids`` of them."""
        if has_images(ids):
            return Prompt(ids, location)
        text = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        chat = self._parser.as_chat(Conversation(text=text))
        if isinstance(chat, Conversation) and chat.messages and self._gives(chat, ids):
            arguments = self._data.template_args
            return Prompt(ids, location, messages=chat.messages, template_args=arguments)
        return Prompt(ids, location)

    def _gives(self, chat: Conversation, ids: list[int]) -> bool:
        try:
            return prompt_ids(self._tokenizer, chat.messages, None, self._data) == ids
        except RecordError:
            return False
