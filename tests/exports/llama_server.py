"""Converting and serving an export with llama.cpp, by the commands on its model card."""

import os
import re
import shlex
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
from markdown_it import MarkdownIt

from ds_dflash.run.through_launcher import free_port

CHECKOUT = os.environ.get("DS_DFLASH_LLAMA_CPP")
_START_S = 300


def card_commands(export):
    """The target's conversion, the drafter's, and the server, each as the arguments after its program."""
    blocks = [token.content for token in MarkdownIt().parse((export / "README.md").read_text()) if token.info == "sh"]
    (block,) = (block for block in blocks if "llama-server" in block)
    *_, target, drafter, server = map(shlex.split, block.replace("\\\n", " ").splitlines())
    assert target[:2] == drafter[:2] == ["python", "convert_hf_to_gguf.py"] and server[0] == "llama-server"
    return target[2:], [str(export), *drafter[3:]], server[1:]


def convert(arguments, folder):
    converter = Path(CHECKOUT, "convert_hf_to_gguf.py").absolute()
    subprocess.run([sys.executable, converter, *arguments], cwd=folder, check=True)


@contextmanager
def llama_server(arguments, folder):
    """Gives a client of it."""
    port, program = free_port(), Path(CHECKOUT, "build/bin/llama-server").absolute()
    own = ["--host", "127.0.0.1", "--port", str(port), "--threads", "1", "--metrics"]
    with (
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False) as client,
        subprocess.Popen([program, *arguments, *own], cwd=folder) as process,
    ):
        try:
            deadline = time.monotonic() + _START_S
            while not _is_ready(client):
                assert process.poll() is None and time.monotonic() < deadline, "llama-server did not start"
                time.sleep(0.2)
            yield client
        finally:
            process.kill()


def complete(client, prompt_ids, max_new_tokens):
    """The greedy response's tokens, and its rounds: the target's passes after the one over the prompt."""
    request = {"prompt": prompt_ids, "n_predict": max_new_tokens, "temperature": 0}
    before = _passes(client)
    reply = client.post("/completion", json=request | {"cache_prompt": False, "return_tokens": True})
    return reply.raise_for_status().json()["tokens"], _passes(client) - before - 1


def _is_ready(client):
    with suppress(httpx2.ConnectError):
        return client.get("/health").is_success
    return False


def _passes(client):
    """Its count of drafts would miss the last round, which has none if one token is left."""
    return int(re.search(r"^llamacpp:n_decode_total (\d+)$", client.get("/metrics").text, re.MULTILINE)[1])
