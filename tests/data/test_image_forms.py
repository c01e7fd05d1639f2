"""The forms in which records hold images."""

import base64

import pyarrow
import pyarrow.parquet
import pytest

from ds_dflash.data.conversations.conversation import image_part, images_in, text_part, with_parts_as_content
from ds_dflash.errors import UserError
from ds_dflash.images.urls import to_url
from tests.data.helpers import assistant, chat, png, read, report_on, user, write_lines

RED, BLUE = png("red"), png("blue")
RED_64 = base64.b64encode(RED).decode()
RED_URL = to_url(RED)
IMAGE, OTHER = image_part(RED_URL), image_part(to_url(BLUE))
ANTHROPIC = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": RED_64}}
BEDROCK = {"image": {"format": "png", "source": {"bytes": RED_64}}}
GEMINI = {"inlineData": {"mimeType": "image/png", "data": base64.urlsafe_b64encode(RED).decode()}}
Q = text_part("Q")


@pytest.fixture
def one(tmp_path):
    (tmp_path / "red.png").write_bytes(RED)
    (tmp_path / "blue.png").write_bytes(BLUE)

    def read_one(record, **data):
        (found,) = read(write_lines(tmp_path / "a.jsonl", [record]), **data)
        return found

    return read_one


def asked(*parts):
    return {"messages": [user(list(parts)), assistant("A")]}


@pytest.mark.parametrize(
    "record",
    [
        asked(IMAGE, Q),
        asked({"type": "image_url", "image_url": f"data:image/jpg;base64,{RED_64.rstrip('=')}"}, Q),
        asked({"type": "image_url", "image_url": {"url": "red.png", "detail": "low"}}, Q),
        {"input": [user([{"type": "input_image", "image_url": RED_URL, "file_id": None}, Q])], "output": "A"},
        asked(ANTHROPIC, Q),
        asked({"type": "image", "source": {"type": "url", "url": RED_URL}}, Q),
        *(asked({"type": "image", key: "red.png"}, Q) for key in ("url", "path", "image")),
        asked({"type": "image", "base64": base64.encodebytes(RED).decode()}, Q),
        asked(BEDROCK, {"text": "Q"}),
        {"contents": [{"parts": [GEMINI, {"text": "Q"}]}, {"role": "model", "parts": [{"text": "A"}]}]},
        {"messages": [{**user("Q"), "images": [RED_64]}, assistant("A")]},
        asked({"type": "image", "text": None}, Q) | {"images": ["red.png"]},
        chat("<image>\nQ", "A") | {"image": "red.png"},
        chat("<image>Q", "A") | {"images": '["red.png"]'},
        chat("Q", "A") | {"Image Path": ".\\red.png "},
        chat("Q", "A") | {"image_url": "https://example.invalid/a.png", "image": {"bytes": RED_64, "path": "a.png"}},
        {"question": "Q", "answer": "A", "image": "red.png"},
        {"request": {"model": "m", "prompt": "Q", "images": [RED_64]}, "response": "A"},
    ],
)
def test_every_form_gives_the_same_messages(one, record):
    assert one(record).messages == [user("Q") | {"parts": [IMAGE, Q]}, assistant("A")]


def test_placeholders_are_filled_in_order_and_the_result_reads_back(one):
    turns = [user("Is\n<image>\nred?"), assistant("An <image> tag"), user("And<image>"), assistant("A")]
    messages = one({"messages": turns, "images": ["red.png", "blue.png"]}).messages
    assert messages == [
        user("Is\nred?") | {"parts": [text_part("Is"), IMAGE, text_part("red?")]},
        turns[1],
        user("And") | {"parts": [text_part("And"), OTHER]},
        turns[3],
    ]
    assert one({"messages": list(map(with_parts_as_content, messages))}).messages == messages


def test_a_placeholder_may_name_its_image_by_index(one):
    record = asked({"type": "image", "index": 1}, {"type": "image", "index": 0}) | {"images": ["red.png", "blue.png"]}
    assert one(record).messages[0] == user("") | {"parts": [OTHER, IMAGE]}


@pytest.mark.parametrize(
    "text", ["<image> is which tag?", "Explain <image>", "Fix:\n<image>\nhere", "<image>\n<url/></image>"]
)
def test_text_without_images_keeps_its_tags(one, text):
    assert one(chat(text, "A") | {"images": []}).messages == [user(text), assistant("A")]


@pytest.mark.parametrize("text", ["<image>\nQ", "<image>Q", "Q\r\n<image>\r\n", "Q?<image>", "<image>"])
@pytest.mark.parametrize("cells", [{}, {"images": []}, {"chart": "red.png", "options": ["a", "b"]}])
def test_a_placeholder_without_an_image_is_bad_unless_the_text_is_meant(one, text, cells):
    record = chat(text, "A") | cells
    assert "an <image> placeholder and no image" in one(record).reason
    assert one(record, columns={"images": None}).messages[0] == user(text)
    for as_sent in ({"sampling_params": {"temperature": 0.0}}, {"top_p": 0.9}, {"model": "m"}):
        assert one(record | as_sent).messages[0] == user(text)


@pytest.mark.parametrize(("column", "named"), [("chart", "chrt"), ("image", "picture")])
@pytest.mark.parametrize("image", ["red.png", {"bytes": RED, "path": None}])
def test_a_misspelt_column_of_images_is_refused(tmp_path, column, named, image):
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["Q"], "response": ["A"], column: [image]}), path)
    with pytest.raises(UserError, match=rf"a\.parquet: .* '{named}' for the images, .* Did you mean '{column}'"):
        report_on(path, columns={"images": named})


def test_a_source_of_text_may_lack_the_named_column_of_images(one):
    assert one(chat("Q", "A") | {"avatar": "red.png"}, columns={"images": "scans"}).messages[0] == user("Q")


@pytest.mark.parametrize(
    "result",
    [
        {"role": "tool", "content": [Q, IMAGE]},
        user([{"type": "tool_result", "content": [Q, ANTHROPIC]}]),
        user([{"toolResult": {"content": [{"text": "Q"}, BEDROCK]}}]),
        {"parts": [{"functionResponse": {"response": "Q", "parts": [GEMINI]}}]},
        {"type": "function_call_output", "call_id": "c", "output": [Q, {"type": "input_image", "image_url": RED_URL}]},
    ],
)
def test_a_tools_result_may_have_a_screenshot(one, result):
    call = assistant("", tool_calls=[{"id": "c", "name": "look"}])
    messages = one({"messages": [user("Look"), call, result, assistant("A")]}).messages
    assert [message["role"] for message in messages] == ["user", "assistant", "tool", "assistant"]
    assert (messages[2]["content"], messages[2]["parts"]) == ("Q", [Q, IMAGE])


def test_the_column_can_be_named_or_turned_off(one):
    record = chat("Q", "A") | {"image": "blue.png", "scan": {"pages": ["red.png"]}}
    assert images_in(one(record, columns={"images": "scan.pages"}).messages) == [RED_URL]
    assert one(record, columns={"images": None}).messages == [user("Q"), assistant("A")]
    assert one(chat("Q", "A"), columns={"images": "scan"}).messages == [user("Q"), assistant("A")]


def test_a_continued_response_has_its_images_from_its_own_folder(tmp_path):
    for name, content in (("a", RED), ("b", BLUE)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "it.png").write_bytes(content)
    turn = {"input": "Q", "image": "it.png", "output": "A"}
    write_lines(tmp_path / "a/log.jsonl", [turn | {"id": "r1"}])
    write_lines(tmp_path / "b/log.jsonl", [turn | {"previous_response_id": "r1"}])
    assert images_in(read(tmp_path)[1].messages) == [RED_URL, to_url(BLUE)]


@pytest.mark.parametrize("form", ["parquet", "saved"])
def test_the_image_type_of_datasets(tmp_path, form):
    (tmp_path / "blue.png").write_bytes(BLUE)
    images = [{"bytes": RED, "path": "gone.png"}, {"bytes": None, "path": str(tmp_path / "blue.png")}, None]
    columns = {"prompt": ["Q"] * 3, "response": ["A"] * 3, "image": images}
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    else:
        import datasets

        datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image()).save_to_disk(tmp_path / "saved")
    records, report = report_on(tmp_path)
    assert [images_in(record.messages) for record in records] == [[RED_URL], [to_url(BLUE)], []]
    assert report.read_report.used["image"] == 2 and not report.warnings()


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (chat("<image><image>", "A") | {"images": ["red.png"]}, "1 image in 'images', and 2 placeholders"),
        (chat("<image>", "A") | {"images": ["red.png", "blue.png"]}, "2 images in 'images', and 1 placeholder"),
        (asked(IMAGE) | {"images": ["blue.png"]}, "and 0 placeholders"),
        (asked({"type": "image"}), "no column of images"),
        (chat("Q", "A") | {"images": ["red.png", None]}, "an entry of 'images' holds no image"),
        (chat("Q", "A") | {"images": 2}, "not int"),
        (chat("Q", [IMAGE]), "from the assistant has an image"),
        (chat("Q", "A") | {"system": [IMAGE]}, "from the system has an image"),
        (asked({"type": "input_image", "file_id": "file-1"}), "provider's file id"),
        (asked({"type": "image", "source": {"type": "file", "file_id": "file-1"}}), "provider's file id"),
        (asked({"fileData": {"mimeType": "image/png", "fileUri": "gs://a/b"}}), "provider's file id"),
        (asked({"type": "input_audio", "input_audio": {"data": RED_64}}), "has audio"),
        (asked({"inline_data": {"mime_type": "audio/wav", "data": RED_64}}), "has audio"),
        (asked({"type": "video_url", "video_url": {"url": "a.mp4"}}), "has video"),
        (asked(image_part(f"data:video/mp4;base64,{RED_64}")), "is video"),
        (chat("Q", "A") | {"videos": ["a.mp4"], "images": ["red.png"]}, "has video in 'videos'"),
        (asked({"type": "input_file", "file_data": RED_64}), "has a document"),
        (asked({"inlineData": {"mimeType": "application/pdf", "data": RED_64}}), "has a document"),
        (asked(image_part(RED_URL[:60] + "... [truncated]")), "not valid base64"),
        (asked(image_part(base64.b64encode(b"no image" * 50).decode())), "an inline image is not a PNG"),
        (asked(IMAGE) | {"input_ids": [5, 6, 7], "loss_mask": [0, 0, 1]}, "token ids beside images"),
        ({"prompt": [user([IMAGE])], "prompt_ids": [5], "output_ids": [6]}, "token ids beside images"),
        ({"input_ids": [5, 6], "image": "red.png"}, "token ids beside images"),
        ({"text": "A caption", "image": "red.png"}, "plain text with images"),
    ],
)
def test_what_cannot_be_used_is_named(one, record, reason):
    found = one(record).reason
    assert reason in found and len(found) < 200 and RED_64[:20] not in found


def test_a_link_beside_a_document_is_only_its_metadata(one):
    assert one({"text": "News", "image_url": "https://example.invalid/a.png"}).text == "News"


def test_a_record_without_images_leaves_no_column_out(tmp_path):
    records = [{"prompt": "Q", "response": "A", "images": images, "note": "N"} for images in ([RED_URL], [])]
    _, report = report_on(write_lines(tmp_path / "a.jsonl", records))
    assert (report.read_report.used["images"], report.read_report.left) == (1, {"note": 2})


@pytest.mark.parametrize(
    ("cells", "columns", "is_named"),
    [
        ({"screenshot": "shots/a b.PNG"}, {}, True),
        ({"screenshot": [RED_URL]}, {}, True),
        ({"screenshot": "a.txt"}, {}, False),
        ({"screenshot": "a.png", "images": [RED_URL]}, {}, False),
        ({"screenshot": "a.png"}, {"images": None}, False),
    ],
)
def test_images_in_a_column_of_another_name_are_pointed_out(tmp_path, cells, columns, is_named):
    path = write_lines(tmp_path / "a.jsonl", [{"prompt": "Q", "response": "A", **cells}])
    _, report = report_on(path, columns=columns)
    assert any("{images: screenshot}" in warning for warning in report.warnings()) == is_named


def test_many_missing_images_are_one_reason_and_hide_no_other(tmp_path):
    records = [{"prompt": "Q", "response": "A", "images": [f"it's {number}.png"]} for number in range(9)]
    found, report = report_on(write_lines(tmp_path / "a.jsonl", [*records, {"prompt": "Q", "audio": "a.wav"}]))
    for record in found:
        report.count(record)
    missing, audio = report.warnings()
    assert missing.startswith("Skipped 9 records") and "like the first one's: the image" in missing
    assert "0.png" in missing and "it has audio" in audio
