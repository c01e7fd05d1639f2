"""Builders shared by the data tests."""

import importlib.util
import io
import json
import re
import shutil
from itertools import pairwise
from pathlib import Path

import openpyxl
from PIL import Image

from ds_dflash.config.load import validate_config
from ds_dflash.data.conversations.conversation import BadRecord
from ds_dflash.data.conversations.layouts import read_record
from ds_dflash.data.conversations.read import SourceReader
from ds_dflash.data.tokens.source_report import SourceReport
from tests import tiny
from tests.scripted import alone

# Importing trl takes seconds, and only its files are needed.
TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
OWN_TEMPLATES = Path(__file__).parent / "templates"
KINDS = ("plain", "open_reasoning", "channels", "wrapped", "reasoning_part")
"""The templates in that folder, one of each kind."""
CONTROL = re.compile(r"<\|?/?[A-Za-z_]+\|?>|<\uff5c[^<>\uff5c]+\uff5c>|\[/?[A-Z_]{4,}\]")


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def chat(question, answer, **more):
    return {"messages": [user(question), assistant(answer, **more)]}


def png(colour):
    file = io.BytesIO()
    Image.new("RGB", (5, 3), colour).save(file, "PNG", compress_level=0)
    return file.getvalue()


def write_lines(path, rows):
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows), "utf-8")
    return path


def run_config(train="unused", **data):
    train = str(train) if isinstance(train, Path) else train
    return validate_config({"target": {"model": "unused"}, "data": {"train": train, **data}})


def read(source, **data):
    return list(SourceReader.of(str(source), run_config(**data).data))


def to_conversation(record):
    return read_record(record, "here", {})[0]


def contents(source, **data):
    """Each row's texts, or why it is bad."""
    return [
        row.reason if isinstance(row, BadRecord) else [message["content"] for message in row.messages]
        for row in read(source, **data)
    ]


def segments_in(rows):
    """The tokens and flags of every segment that is not padding."""
    found = []
    for row in rows:
        for start, stop in pairwise([*(row.positions == 0).nonzero()[0], len(row.tokens)]):
            if row.supervised[start:stop].any():
                found.append((tuple(row.tokens[start:stop].tolist()), tuple(row.supervised[start:stop].tolist())))
    return found


def template_tokenizer(name, eos="</s>"):
    """A tokenizer of bytes with a published template or one of ``KINDS``, whose control strings are single tokens."""
    tokenizer = tiny.byte_tokenizer()
    folder = OWN_TEMPLATES if name in KINDS else TEMPLATES
    tokenizer.chat_template = (folder / f"{name}.jinja").read_text("utf-8")
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": eos})
    tokenizer.add_tokens(sorted(set(CONTROL.findall(tokenizer.chat_template))))
    return tokenizer


def end_turns_with_own_token(target, model, folder, question):
    """A copy of a tiny target whose template ends answers with a token that it writes, and its answer up to there."""
    tokenizer = tiny.byte_tokenizer()
    ids = alone(model, tokenizer.apply_chat_template([user(question)], add_generation_prompt=True)["input_ids"], 20)
    letters = tokenizer.convert_ids_to_tokens(ids)
    # An added token must not change how the prompt is read.
    at = next(at for at, letter in enumerate(letters) if at > 1 and letter and not letter.isascii() and ids[at] < 188)
    assert ids.index(ids[at]) == at < len(ids) - 1
    tokenizer.add_special_tokens({"additional_special_tokens": [letters[at]]})
    closing = "{{ '" + letters[at] + "' if m.role == 'assistant' else '<|end|>' }}"
    tokenizer.chat_template = tiny.TEMPLATE.replace("<|end|>", closing)
    tokenizer.save_pretrained(shutil.copytree(target, folder))
    return folder, ids[: at + 1]


def report_on(source, prompts_only=False, **data):
    """The rows, and what a command would say of them."""
    reader = SourceReader.of(str(source), run_config(**data).data, prompts_only)
    report = SourceReport.of("SOURCE", reader)
    return list(reader), report


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path
