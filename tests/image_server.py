"""How a server treats the images of a tiny Qwen target, and prompts that have some."""

import io
import json

from PIL import Image
from transformers import AutoTokenizer, Qwen2VLImageProcessorPil

from ds_dflash.images.urls import content_of
from tests.tiny_vision import picture

SMALL = {"size": {"shortest_edge": 64, "longest_edge": 256}}
"""With these arguments each of ``write_prompts``'s images has 4 tokens, and without them 16."""
UNTRUSTED = "Per-request mm_processor_kwargs are disabled by default."
_PAD = "<|image_pad|>"


class Renderer:
    """Makes a request's prompt ids with transformers alone. ``own_args`` are those that the server was started with."""

    def __init__(self, target, own_args=None):
        self._tokenizer = AutoTokenizer.from_pretrained(target)
        self._pixels = Qwen2VLImageProcessorPil.from_pretrained(target)
        self._own_args = own_args or {}

    def __call__(self, body):
        text = self._tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True, tokenize=False)
        first, *others = text.split(_PAD)
        for url, after in zip(urls_in(body), others, strict=True):
            arguments = body.get("mm_processor_kwargs", self._own_args)
            grid = self._pixels(Image.open(io.BytesIO(content_of(url))), **arguments)["image_grid_thw"]
            first += _PAD * (int(grid.prod()) // 4) + after
        return self._tokenizer.encode(first)


def urls_in(body):
    contents = [message["content"] for message in body.get("messages", ())]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]


def write_prompts(path, count=6, answer=None, side=32):
    """Every third has no image, counted from the last."""
    records = []
    for number in range(count):
        image = {"type": "image_url", "image_url": {"url": picture(side, side, number)}}
        content = [{"type": "text", "text": "Look: "}, image] if number % 3 else f"What is {number}?"
        answers = [{"role": "assistant", "content": answer}] if answer else []
        records.append({"messages": [{"role": "user", "content": content}, *answers]})
    path.write_text("".join(f"{json.dumps(record)}\n" for record in reversed(records)))
    return path
