"""``generate`` on prompts with images, through a server."""

import json

import pytest

from tests import tiny_vision
from tests.image_server import SMALL, UNTRUSTED, Renderer, urls_in, write_prompts


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny_vision.save_target(tmp_path_factory.mktemp("target"), "qwen3_vl", num_hidden_layers=2)


@pytest.mark.parametrize(("trusts", "own_args"), [(True, None), (False, SMALL), (False, None)])
def test_the_server_sees_the_images_at_the_sizes_of_training(job, server, target, capsys, trusts, own_args):
    render = Renderer(target, own_args)

    def reply(body):
        if "mm_processor_kwargs" in body and not trusts:
            return 400, {"error": {"message": UNTRUSTED}}
        choice = {"message": {"content": "a"}, "finish_reason": "stop", "token_ids": [64, 257]}
        return 200, {"choices": [choice], "prompt_token_ids": render(body)}

    server.reply = reply
    write_prompts(job.prompts, 3)
    status = job.run(*server.settings, f"target.model={target}", f"target.image_args={json.dumps(SMALL)}")
    if not (trusts or own_args):
        assert status and "gives a prompt's images 16 tokens, and training would give them 4" in capsys.readouterr().err
        return
    assert status == 0
    assert [row["messages"][1]["token_ids"] for row in job.rows()] == [[64, 257]] * 3
    urls = [tiny_vision.picture(32, 32, number) for number in (2, 1)]
    assert [url for row in job.rows() for url in urls_in(row)] == urls
    assert {url for _, _, body in server.requests for url in urls_in(body)} == set(urls)
