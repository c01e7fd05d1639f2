"""Decoding images, and their ids among tokens."""

import io
import random

import pytest
from PIL import Image

from ds_dflash.images import urls
from ds_dflash.images.table import (
    FIRST_IMAGE_ID,
    Layout,
    PromptImages,
    find_images,
    with_image_ids,
    without_image_ids,
)
from tests.tiny_vision import picture, png

PLACEHOLDER = 7


def url_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return urls.to_url(file.getvalue())


def test_a_picture_is_upright_and_on_white():
    exif = Image.Exif()
    exif[0x0112] = 6  # taken with the camera on its side
    assert urls.decode(url_of(Image.new("RGB", (8, 4)), "JPEG", exif=exif)).size == (4, 8)
    assert urls.decode(url_of(Image.new("RGBA", (2, 2), (0, 0, 0, 0)))).getpixel((0, 0)) == (255, 255, 255)
    assert urls.decode(url_of(Image.new("L", (2, 2), 9))).getpixel((0, 0)) == (9, 9, 9)


def test_what_cannot_be_used_says_why(monkeypatch):
    with pytest.raises(urls.ImageError, match="is broken"):
        urls.decode(urls.to_url(png(64, 64)[:200]))
    with pytest.raises(urls.ImageError, match="is not a PNG"):
        url_of(Image.new("RGB", (2, 2)), "TIFF")
    monkeypatch.setattr(urls, "MAX_PIXELS", 63)
    with pytest.raises(urls.ImageError, match="more than the limit of 63 pixels"):
        urls.to_url(png(8, 8))


@pytest.mark.parametrize("seed", range(20))
def test_images_are_found_where_they_were_put(seed):
    rng = random.Random(seed)
    table = PromptImages()
    choices = [table.add(picture(2, 2, number), Layout(number + 1)) for number in range(3)]
    images = rng.choices(choices, k=rng.randint(1, 5))
    tokens, expected = [], []
    for image in images:
        places = []
        for _ in range(image.layout.tokens):
            tokens += [1] * rng.randint(0, 1)
            places.append(len(tokens))
            tokens.append(PLACEHOLDER)
        expected.append((image.id, places))
    tokens.append(PLACEHOLDER)  # The target itself has written this one.
    ids = with_image_ids(tokens, PLACEHOLDER, images)
    assert [(key, places.tolist()) for key, places in find_images(ids, table)] == expected
    assert without_image_ids(ids, PLACEHOLDER).tolist() == tokens and ids[-1] == PLACEHOLDER


def test_a_table_keeps_an_images_id_but_not_the_image():
    table = PromptImages()
    held = table.add(picture(2, 2), Layout(1))
    dropped = table.add(picture(2, 2, 1), Layout(1)).id
    assert table.url(FIRST_IMAGE_ID) == held.url
    with pytest.raises(KeyError):
        table.url(dropped)
    assert table.add(picture(2, 2, 1), Layout(1)).id == dropped
