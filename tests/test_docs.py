"""The docs agree with the program: their links, their example records, and the reference of the commands."""

import dataclasses
import functools
import json
import re
import subprocess
import sys
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml
from markdown_it import MarkdownIt

from ds_dflash import cli
from ds_dflash.evaluation.verdicts import EvalReport
from tests import tiny
from tests.data.helpers import template_tokenizer
from tests.jobs import REPOSITORY

PATTERNS = ("*.md", "docs/*.md", "demo/README.md", "benchmarks/README.md")
PAGES = [page for pattern in PATTERNS for page in sorted(REPOSITORY.glob(pattern))]
COMMANDS_PAGE = (REPOSITORY / "docs/commands.md").read_text()
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z_-]*")
RECORD_FORMATS = ("json", "jsonl", "csv")
DEEPSPEED_FLAGS = {"--module", "--num_gpus", "--quiet", "--master_port", "--hostfile"}


@functools.cache
def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links(page):
    for block in parse(page):
        for token in block.children or ():
            target = token.attrs.get("href") or token.attrs.get("src")
            if target and not target.startswith(("http://", "https://")):
                yield target


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens = parse(page)
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    found = [(page, link) for page in PAGES for link in links(page)]
    assert (REPOSITORY / "benchmarks/README.md", "../docs/commands.md#plan") in found
    broken = []
    for page, link in found:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.relative_to(REPOSITORY)}: {link}")
    assert broken == []


def test_every_path_and_module_of_this_repository_that_a_page_names_exists():
    folders = "benchmarks|demo|docs|ds_configs|ds_dflash|launch|tests"
    named = set()
    for page in PAGES:
        text = page.read_text()
        paths = re.findall(rf"(?<![\w./-])(?:{folders})/[\w./*-]*", text)
        modules = re.findall(rf"(?:-m|--module) ((?:{folders})(?:\.\w+)*)", text)
        named |= {(page, path.rstrip("./")) for path in paths}
        named |= {(page, program_file(module)) for module in modules if not module.endswith(".NAME")}
    assert {"launch/test.sh", "benchmarks/race.py"} <= {path for _, path in named}
    # The reader of this page is told to make that file.
    named.remove((REPOSITORY / "docs/variants.md", "ds_dflash/drafter/variants/echo.py"))
    assert sorted((page.name, path) for page, path in named if not any(REPOSITORY.glob(path))) == []


def program_file(module):
    """The file that `python -m` runs."""
    path = module.replace(".", "/")
    return f"{path}/__main__.py" if (REPOSITORY / path).is_dir() else f"{path}.py"


def test_the_readme_links_every_page_of_the_docs():
    linked = {REPOSITORY / link.partition("#")[0] for link in links(REPOSITORY / "README.md")}
    assert set(REPOSITORY.glob("docs/*.md")) - linked == set()


class Example(NamedTuple):
    location: str
    files: dict[str, str]
    """Blocks that directly follow one another are the files of one folder."""
    trained_on: str | None
    """The sentence after the block that starts with "Trained on:". Prompts have none."""
    data_settings: dict
    """From a YAML block just before it."""


def examples_in(page):
    tokens = parse(page)
    runs = groupby(enumerate(tokens), key=lambda entry: entry[1].info in RECORD_FORMATS)
    for is_records, entries in runs:
        if not is_records:
            continue
        blocks = dict(entries)
        before = tokens[min(blocks) - 1]
        after = "".join(token.content for token in tokens[max(blocks) + 1 : max(blocks) + 3])
        yield Example(
            location=f"{page.name}:{tokens[min(blocks)].map[0] + 1}",
            files={f"{index}.{block.info}": block.content for index, block in blocks.items()},
            trained_on=after if after.startswith("Trained on:") else None,
            data_settings=yaml.safe_load(before.content)["data"] if before.info == "yaml" else {},
        )


EXAMPLES = [example for page in PAGES for example in examples_in(page)]
ANSWERED = [example for example in EXAMPLES if example.trained_on]
UNANSWERED = [example for example in EXAMPLES if not example.trained_on]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """A tiny model with Qwen3's chat template, which has reasoning and tools."""
    folder = tiny.save_target(tmp_path_factory.mktemp("target"), num_hidden_layers=10, max_position_embeddings=8192)
    template_tokenizer("qwen3", eos="<|im_end|>").save_pretrained(folder)
    return folder


@pytest.fixture
def run(target, tmp_path, monkeypatch, capsys):
    """Runs a command on an example as `data.KEY`, and returns what it prints."""
    monkeypatch.chdir(tmp_path)

    def run_command(command, example, key, *flags):
        Path("data").mkdir(exist_ok=True)
        for name, content in example.files.items():
            Path("data", name).write_text(content)
        data = {key: "data", "eval_share": 0, "max_bad_share": 0, **example.data_settings}
        Path("run.yaml").write_text(yaml.safe_dump({"target": {"model": str(target)}, "data": data}))
        capsys.readouterr()
        status = cli.main([command, "--config", "run.yaml", *flags])
        output = capsys.readouterr()
        assert status == 0, output.err
        return output.out

    return run_command


def test_the_example_records_are_found():
    assert len(ANSWERED) >= 20
    assert len(UNANSWERED) >= 2


@pytest.mark.parametrize("example", ANSWERED, ids=lambda example: example.location)
def test_an_example_record_trains_on_what_the_docs_say(run, example):
    result = json.loads(run("prepare", example, "train", "--json", "--show", "10"))
    assert (result["skipped"], result["truncated"], result["duplicates"]) == (0, 0, 0)
    # The one expected warning is that this template rewrites earlier turns.
    is_rewritten = result["segments"] > result["conversations"]
    assert len(result["notes"]) == (1 if is_rewritten else 0), result["notes"]
    supervised = [piece["text"] for pieces in result["examples"] for piece in pieces if piece["supervised"]]
    quoted = re.findall(r"`([^`]+)`", example.trained_on)
    if not quoted:
        counts = re.findall(r"\d+", example.trained_on)
        assert result["supervised_tokens"] == sum(map(int, counts))
        return
    assert [text for text in quoted if not any(text in piece for piece in supervised)] == []
    assert [piece for piece in supervised if not any(text in piece for text in quoted)] == []


@pytest.mark.parametrize("example", UNANSWERED, ids=lambda example: example.location)
def test_every_example_prompt_is_usable(run, example):
    (content,) = example.files.values()
    records = len(content.splitlines())
    assert f" {records} conversations " in run("check", example, "prompts", "--ranks", "1")


def help_text(capsys, *words):
    with pytest.raises(SystemExit):
        cli.main([*words, "--help"])
    return capsys.readouterr().out


def flags_in_usage(text):
    usage = text.partition("\n\n")[0]
    return set(FLAG.findall(usage))


def sections():
    """Of the commands' page, by heading."""
    parts = re.split(r"^## (.+)\n", COMMANDS_PAGE, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def flags_in_tables(section):
    first_cells = re.findall(r"^\| ([^|]+) \|", section, re.MULTILINE)
    return set(FLAG.findall(" ".join(first_cells)))


def test_the_reference_has_every_command_and_flag_and_no_other(capsys):
    overview = help_text(capsys)
    commands = re.findall(r"^ {4}(\w+)\b", overview, re.MULTILINE)
    assert "prepare" in commands
    accepted = {command: flags_in_usage(help_text(capsys, command)) for command in commands}
    accepted["General flags"] = flags_in_usage(overview) | {"--help"}
    launch = subprocess.check_output([sys.executable, "-m", "ds_dflash.train", "--help"], cwd=REPOSITORY, text=True)
    accepted["The launch"] = flags_in_usage(launch)
    accepted["Exit status"] = set()

    assert {heading: flags_in_tables(section) for heading, section in sections().items()} == accepted
    assert set(re.findall(r"ds-dflash (\w+)", COMMANDS_PAGE)) == set(commands)
    assert set(FLAG.findall(COMMANDS_PAGE)) - DEEPSPEED_FLAGS == set().union(*accepted.values())


def test_every_command_line_in_the_docs_has_only_its_commands_flags():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", "")
    lines = re.findall(r"^ds-dflash (\w+)([^#\n]*)", text, re.MULTILINE)
    assert lines
    for command, arguments in lines:
        assert set(FLAG.findall(arguments)) <= flags_in_tables(sections()[command]), (command, arguments)


def json_keys(value):
    """At every depth. The keys of a source's counts are the user's column names."""
    if isinstance(value, list):
        return {key for item in value for key in json_keys(item)}
    if isinstance(value, dict):
        return set(value) | json_keys([item for key, item in value.items() if key not in ("layouts", "used", "left")])
    return set()


def test_the_reference_has_every_json_key(run):
    example = ANSWERED[0]
    printed = {
        "prepare": json_keys(json.loads(run("prepare", example, "train", "--json", "--show", "1"))),
        "plan": json_keys(json.loads(run("plan", example, "prompts", "--json", "--gpu", "h100"))),
        "eval": {field.name for field in dataclasses.fields(EvalReport)},
    }
    for command, keys in printed.items():
        table = sections()[command].partition("| JSON key |")[2].partition("\n\n")[0]
        assert keys - set(re.findall(r"`(\w+)`", table)) == set(), command
