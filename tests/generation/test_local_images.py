"""An engine for images, after one for text."""

import weakref

import torch

from ds_dflash.config.load import IGNORE_TRAIN, load_config
from ds_dflash.decoding.sampling import GREEDY
from ds_dflash.distributed.launch import Launch
from ds_dflash.generation.generator import Generator
from ds_dflash.target.model import Target
from ds_dflash.terminal import Terminal
from tests import tiny_vision


def test_the_gpu_has_the_first_engines_memory_back_before_the_target_loads_again(job, tmp_path, monkeypatch):
    folder = tiny_vision.save_target(tmp_path / "target", "idefics3", num_hidden_layers=2)
    config = load_config(job.config, [f"target.model={folder}", "generate.context_tokens=64", IGNORE_TRAIN])
    target = Target(config.target)
    generator = Generator(config, target, GREEDY, Launch.from_environment(), Terminal(False))
    for_text = weakref.ref(generator.backend(1)[0]._engine._runner.cache)
    events = []
    load = target.load
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append(("released", for_text())))
    monkeypatch.setattr(target, "load", lambda *arguments: events.append("loaded") or load(*arguments))
    for has_images in (True, False, True):
        generator.backend(1, has_images)
    assert events == [("released", None), "loaded"]
