"""Recovering the messages of a prompt with images, of which rows keep only the ids."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.conversation import Conversation, Message, image_part, text_part
from ds_dflash.data.files.records import RecordError
from ds_dflash.data.template.chat_template import INPUT, TEXT, Template, encode
from ds_dflash.data.template.templated_text import TemplatedTextParser
from ds_dflash.evaluation.prompts import Prompt
from ds_dflash.images.processor import ImageProcessor
from ds_dflash.images.table import find_images, without_image_ids

_MARK = "ProbeImage7f3a"
"""Stands for an image while the prompt is parsed as text."""


class ImageChatFinder:
    """Reads prompts whose images are in the ``processor``'s table."""

    def __init__(self, tokenizer: Any, data: DataConfig, processor: ImageProcessor) -> None:
        self._tokenizer = tokenizer
        self._template_args = data.template_args
        self._processor = processor
        self._template = Template(tokenizer, data, processor)
        self._parser = TemplatedTextParser(tokenizer, data)

    def with_messages(self, prompt: Prompt) -> Prompt:
        """Return the request, with messages only if the template makes exactly its ids of them."""
        processor = self._processor
        table = processor.table
        urls = [table.url(image_id) for image_id, _ in find_images(prompt.ids, table)]
        served_ids = without_image_ids(prompt.ids, processor.facts.token_id).tolist()
        text = self._tokenizer.decode(served_ids, clean_up_tokenization_spaces=False)
        with suppress(RecordError):
            for messages in self._readings(text, urls):
                rendered = self._template.render(messages, None, prompt=True)
                if encode(self._tokenizer, [rendered]) == [served_ids]:
                    _, images = processor.label(served_ids, urls)
                    arguments = self._template_args
                    return replace(
                        prompt, messages=messages, template_args=arguments, images=images
                    )
        return prompt

    def _readings(self, text: str, urls: Sequence[str]) -> Iterator[list[Message]]:
        """Yield the chats that a prompt's text may have been made of."""
        for url in urls:
            text = text.replace(self._text_of(url), _MARK, 1)
        # SmolVLM's template leaves out the space after a role if an image follows.
        for marked in (text, text.replace(f":{_MARK}", f": {_MARK}")):
            chat = self._parser.as_chat(Conversation(text=marked))
            if not isinstance(chat, Conversation):
                continue
            if sum(message["content"].count(_MARK) for message in chat.messages) == len(urls):
                remaining = iter(urls)
                yield [_with_parts(message, remaining) for message in chat.messages]

    def _text_of(self, url: str) -> str:
        """All that the template and the processor write for an image."""
        parts = [text_part(INPUT), image_part(url), text_part(TEXT)]
        probe = {"role": "user", "content": "", "parts": parts}
        rendered = self._template.render([probe], None, prompt=True)
        return rendered.partition(INPUT)[2].partition(TEXT)[0]


def _with_parts(message: Message, urls: Iterator[str]) -> Message:
    """Put the next of the ``urls`` in place of each mark."""
    texts = message["content"].split(_MARK)
    if len(texts) == 1:
        return message
    images = [image_part(next(urls)) for _ in texts[1:]]
    parts = []
    for text, image in zip_longest(texts, images):
        if text:
            parts.append(text_part(text))
        if image:
            parts.append(image)
    return message | {"content": "\n".join(filter(None, texts)), "parts": parts}
