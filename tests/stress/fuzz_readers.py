"""Coverage-guided fuzzing of the data readers. Any error but a ``UserError``, or a slow input, is a fault.

pip install atheris; python -m tests.stress.fuzz_readers {files,records} -max_total_time=300

`files` mutates the bytes of JSON, CSV and text files. `records` builds records from the words that the layouts know,
which reaches deeper than mutated JSON does. Further arguments are libFuzzer's.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import atheris

from ds_dflash.config.data import Column, DataConfig

with atheris.instrument_imports(include=["ds_dflash"]):
    from ds_dflash.data.conversations.conversation import BadRecord
    from ds_dflash.data.conversations.read import SourceReader
    from ds_dflash.errors import UserError

_CHAT = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A", "train": False}]
_CALL = {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}
_REPLY = {"choices": [{"message": _CHAT[1], "finish_reason": "stop"}]}
_RECORDS: list[dict[str, Any]] = [
    {"messages": _CHAT, "tools": [{"name": "f", "input_schema": {}}], "chat_template_kwargs": {"a": 1}},
    {"system": "S", "history": [["q", "a"]], "instruction": "Q", "input": "I", "output": "A", "reasoning": "R"},
    {"request": {"messages": _CHAT[:1]}, "response": {"status_code": 200, "body": _REPLY}},
    {"messages": [_CHAT[0], {"role": "assistant", "content": [_CALL]}, {"role": "tool", "content": {"b": 2}}]},
    {"input_ids": [1, 2], "labels": [-100, 2], "attention_mask": [1, 1]},
    {"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "B"},
    {"custom_id": "a", "body": {"model": "m", "input": [{"type": "reasoning"}, _CHAT[0]], "instructions": "S"}},
    {"custom_id": "a", "response": _REPLY, "error": None},
    {"text": "T", "ask": {"it": ["Q"]}},
]
_WORDS = (
    "messages conversations turns tools system instructions history prompt question input context response output "
    "answer chosen reply choices result error reasoning text input_ids loss_mask labels attention_mask tokenizer "
    "category template_args enable_thinking reasoning_effort extra_body request body model custom_id role from content "
    "value type user assistant tool function_call function_call_output tool_calls function name arguments id "
    "tool_call_id token_ids weight train mask loss tool_use tool_result tool_use_id tool_call thinking message delta "
    "finish_reason status_code status object abort refusal input_schema ask it "
    "contents parts candidates functionCall functionResponse functionDeclarations toolUse toolResult toolSpec json "
    "channel analysis final recipient prefix loss_scale developer previous_response_id prompt_token_ids images label"
)
_LEAVES = [*_WORDS.split(), "", " ", "\ud800", "{", 0, 1, -100, 0.5, float("nan"), 10**30, True, False, None]
_ENDINGS = (".jsonl", ".csv", ".tsv", ".txt")
_COLUMNS: list[dict[Column, str | None]] = [
    {},
    {"prompt": "ask.it.0"},
    {"messages": "request.messages", "response": "response"},
    {"response": None},
]


def _seed_files() -> list[bytes]:
    cell = json.dumps(_CHAT).replace('"', '""')
    tables = [f'Title\nprompt,messages\n"a\nb","{cell}"\nc,"{_CHAT!r}"\n', "sep=;\nquestion;answer\nQ;A\n"]
    texts = [
        "\n".join(map(json.dumps, _RECORDS)),
        json.dumps(_RECORDS, indent=1),
        json.dumps({"data": _RECORDS, "more": []}),
    ]
    return [b"\0" + text.encode() for text in texts] + [b"\1" + table.encode() for table in tables]


def _value(choices: Any, depth: int) -> Any:
    kind = choices.ConsumeIntInRange(0, 6 if depth else 0)
    if kind == 1:
        return [_value(choices, depth - 1) for _ in range(choices.ConsumeIntInRange(0, 3))]
    if kind == 2:
        keys = [choices.PickValueInList(_WORDS.split()) for _ in range(choices.ConsumeIntInRange(0, 3))]
        return {key: _value(choices, depth - 1) for key in keys}
    if kind == 3:
        return choices.PickValueInList([json.dumps, repr])(_value(choices, depth - 1))
    return choices.PickValueInList([_CHAT, _CHAT[1], _REPLY, _CALL] if kind == 4 else _LEAVES)


def _changed(value: Any, choices: Any) -> Any:
    """With something put in, or in the place of, one of its parts."""
    step = choices.ConsumeIntInRange(0, 3)
    if step and value and isinstance(value, list):
        at = choices.ConsumeIntInRange(0, len(value) - 1)
        return [*value[:at], _changed(value[at], choices), *value[at + 1 :]]
    if step and isinstance(value, dict):
        key = choices.PickValueInList(list(value) if step > 1 and value else _WORDS.split())
        return {**value, key: _changed(value.get(key), choices)}
    return _value(choices, 4)


def _records_file(data: bytes) -> bytes:
    choices = atheris.FuzzedDataProvider(data)
    record = choices.PickValueInList(_RECORDS)
    for _ in range(choices.ConsumeIntInRange(1, 4)):
        record = _changed(record, choices)
    return json.dumps(record).encode()


def _check(source: Path, setting: int) -> None:
    config = DataConfig(train=str(source), columns=_COLUMNS[setting % 4], encoding="cp1252" if setting & 8 else None)
    try:
        reader = SourceReader.of(str(source), config, prompts_only=bool(setting & 4))
        for record in reader:
            assert record.location.startswith(str(source))
            if not isinstance(record, BadRecord):
                # What is accepted must be fit for a template, a tokenizer and a JSON file.
                json.dumps(
                    [record.messages, record.tools, record.text, record.template_args], ensure_ascii=False
                ).encode()
                assert all(isinstance(message["content"], str) for message in record.messages)
                assert not record.messages or any(message["role"] == "user" for message in record.messages)
        "".join([reader.report.describe(""), *reader.report.warnings("")]).encode()
    except UserError as error:
        # Opening a file turns every error into this one, our own included.
        assert "damaged" not in str(error) or not isinstance(error.__context__, TypeError | LookupError | NameError)


def main() -> None:
    mode, *options = sys.argv[1:]
    with TemporaryDirectory() as scratch:
        corpus = Path(scratch, "corpus")
        batch = Path(scratch, "batch")
        for folder in (corpus, batch):
            folder.mkdir()
        (batch / "replies.jsonl").write_text(json.dumps(_RECORDS[7]))
        for number, content in enumerate(_seed_files() if mode == "files" else []):
            (corpus / str(number)).write_bytes(content)

        def run(data: bytes) -> None:
            setting = data[0] if data else 0
            rest = data[1:]
            if mode == "files":
                path = Path(scratch, f"a{_ENDINGS[setting % 4]}")
                path.write_bytes(rest)
                _check(path, setting >> 2)
            else:
                path = batch / "a.jsonl"
                path.write_bytes(_records_file(rest))
                _check(batch if setting & 16 else path, setting)

        atheris.Setup([sys.argv[0], str(corpus), "-timeout=5", "-max_len=4096", *options], run)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
