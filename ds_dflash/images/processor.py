"""What the target's own processor makes of an image: the text in its place, and the pixels."""

import json
import threading
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple, cast

import xxhash
from PIL.Image import Image as Picture

from ds_dflash.errors import reason
from ds_dflash.images.table import Image, Layout, PromptImages, with_image_ids
from ds_dflash.images.urls import ImageError, decode, digest

_OFFSETS = "text_replacement_offsets"


class ProcessorFacts(NamedTuple):
    """A target's processor, and what its model does with an image's tokens."""

    processor: Any
    token_id: int
    """The token in whose place the model puts an image's features."""
    has_grid: bool
    """Whether those tokens get positions on a grid (M-RoPE)."""
    looks_ahead: bool
    """Whether they attend to the later tokens of their image, which one pass must then hold."""
    arguments: Mapping[str, Any]
    """What the processor is given with each image."""


class _Expansion(NamedTuple):
    text: str
    layout: Layout


class ImageProcessor:
    """Prepares images for one target. Any thread may use it.

    ``load`` is called when the first image comes, so text costs nothing. It returns the reason, as
    the end of a sentence, if the target takes no images.
    """

    def __init__(self, load: Callable[[], ProcessorFacts | str]) -> None:
        self.table = PromptImages()
        """The images that ``label`` has given ids."""
        self._load = load
        self._loaded: ProcessorFacts | str | None = None
        self._lock = threading.Lock()
        self._by_image: dict[bytes, _Expansion] = {}
        self._by_size: dict[tuple[int, int], _Expansion] = {}

    @property
    def takes_images(self) -> bool:
        with self._lock:
            self._loaded = self._loaded or self._load()
        return isinstance(self._loaded, ProcessorFacts)

    @property
    def facts(self) -> ProcessorFacts:
        """Raises ``ImageError`` if the target takes no images."""
        if not self.takes_images:
            raise ImageError(f"cannot be shown to the target: {self._loaded}")
        return cast(ProcessorFacts, self._loaded)

    def fingerprint(self) -> str:
        """A hash of the settings that decide an image's tokens and pixels."""
        if not self.takes_images:
            return ""
        processor = self.facts.processor
        sizes = {name: value for name, value in vars(processor).items() if isinstance(value, int)}
        settings = [processor.image_processor.to_dict(), sizes, self.facts.arguments]
        return xxhash.xxh3_64_hexdigest(json.dumps(settings, sort_keys=True, default=str).encode())

    def layout(self, url: str) -> Layout:
        """Raises ``ImageError`` if the image cannot be used. Only a first call decodes it."""
        return self._expansion(url).layout

    def expand(self, text: str, urls: Sequence[str]) -> str:
        """Put each image's own text in place of the mark that a chat template has left for it."""
        mark = self.facts.processor.image_token
        between = text.split(mark)
        if len(between) != len(urls) + 1:
            raise ImageError(
                f"has no place of its own in the prompt, which has {mark} {len(between) - 1} times "
                f"for {len(urls)}; a text may not hold that, and the chat template must write it"
            )
        # Gemma 3's mark is another token than the one that gets the features.
        placeholder = self.facts.processor.tokenizer.convert_ids_to_tokens(self.facts.token_id)
        if any(placeholder in part for part in between):
            raise ImageError(f"would lose its place to the {placeholder} in one of the texts")
        expansions = [self._expansion(url).text for url in urls]
        return "".join(chain.from_iterable(zip(between, [*expansions, ""], strict=True)))

    def label(self, tokens: list[int], urls: Sequence[str]) -> tuple[list[int], list[Image]]:
        """Give an expanded prompt its images' ids. Those hold while the caller keeps the images."""
        if not urls:
            return tokens, []
        images = [self.table.add(url, self.layout(url)) for url in urls]
        return with_image_ids(tokens, self.facts.token_id, images), images

    def inputs(self, url: str) -> dict[str, Any]:
        """The model's inputs for a prompt that is this image alone."""
        return self.process([decode(url)])[0]

    def process(
        self, pictures: Sequence[Picture], around: str = ""
    ) -> tuple[dict[str, Any], list[str]]:
        """The model's inputs for these pictures, with text ``around`` each, and their own texts."""
        processor = self.facts.processor
        text = around.join(["", *[processor.image_token] * len(pictures), ""])
        try:
            inputs = processor(
                text=[text],
                images=[list(pictures)],
                images_kwargs=dict(self.facts.arguments),
                add_special_tokens=False,
                return_mm_token_type_ids=self.facts.has_grid or self.facts.looks_ahead,
                return_text_replacement_offsets=True,
            )
        except ValueError as error:
            raise ImageError(f"is refused by the target's processor ({reason(error)})") from None
        texts = [each["replacement"] for each in inputs.pop(_OFFSETS)[0]]
        return dict(inputs.convert_to_tensors("pt")), texts

    def layout_of(self, inputs: Mapping[str, Any]) -> Layout:
        """The layout of the one image in these inputs."""
        facts = self.facts
        tokens = int((inputs["input_ids"] == facts.token_id).sum())
        if not facts.has_grid:
            return Layout(tokens)
        _, _, patch_columns = inputs["image_grid_thw"][0].tolist()
        return Layout(tokens, patch_columns // facts.processor.image_processor.merge_size)

    def _expansion(self, url: str) -> _Expansion:
        key = digest(url)
        if key not in self._by_image:
            picture = decode(url)
            # Resizing takes far longer than decoding, and only the size decides the tokens.
            if picture.size not in self._by_size:
                inputs, (text,) = self.process([picture])
                self._by_size[picture.size] = _Expansion(text, self.layout_of(inputs))
            self._by_image[key] = self._by_size[picture.size]
        return self._by_image[key]


TEXT_ONLY = ImageProcessor(lambda: "only text is read here")
