"""No changed target passes for the same, and telling so does not cost every rank a read of all the weights."""

import hashlib
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

import ds_dflash
from ds_dflash.errors import UserError
from ds_dflash.migrations import is_same_target
from ds_dflash.run_folder import RunFolder
from ds_dflash.target import file_hashes
from ds_dflash.tensor_file import TensorFile
from ds_dflash.training.checkpoints.folder import Checkpoints
from tests.jobs import REPOSITORY, rewind
from tests.target.checkpoints import edit_json, target_at

RELEASED = REPOSITORY / "tests/fixtures/released"


def of(folder, cache=None, **settings):
    return target_at(folder, **settings).fingerprint(cache)


def save_large(path):
    """Samples at even distances miss the small tensor, which lies between two large ones."""
    save_file({"a": torch.zeros(300_000), "b.norm": torch.ones(8), "c": torch.zeros(700_000)}, path)


def change_norm(path):
    """In place, and with the file's size and time as they were."""
    before = path.stat()
    content = bytearray(path.read_bytes())
    content[content.index(torch.ones(8).numpy().tobytes()) + 1] += 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def target(tmp_path):
    folder = shutil.copytree(RELEASED / "target", tmp_path / "target")
    save_large(folder / "model.safetensors")
    return folder


@pytest.fixture
def adapter(target, tmp_path):
    folder = tmp_path / "adapter"
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(target), "lora_alpha": 8}))
    save_large(folder / "adapter_model.safetensors")
    return folder


@pytest.fixture
def reads(monkeypatch):
    """The weight files that were read whole. Their hashes are kept, although they are small and new."""
    monkeypatch.setattr(file_hashes, "_WORTH_KEEPING_BYTES", 1 << 20)
    monkeypatch.setattr(file_hashes, "_COARSEST_FILE_TIME_S", -1)
    names = []
    real = file_hashes._sha256

    def noting(path):
        if path.suffix == ".safetensors":
            names.append(path.name)
        return real(path)

    monkeypatch.setattr(file_hashes, "_sha256", noting)
    return names


CHANGES = {
    "a norm": lambda folder: change_norm(folder / "model.safetensors"),
    "the EOS list": lambda folder: edit_json(folder / "generation_config.json", eos_token_id=[257, 7]),
    "no generation config": lambda folder: (folder / "generation_config.json").unlink(),
    "the tokenizer's EOS": lambda folder: edit_json(folder / "tokenizer_config.json", eos_token="<|start|>"),
    "the quantisation": lambda folder: (folder / "hf_quant_config.json").write_text('{"quantization": {}}'),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("adapted", [False, True])
def test_a_change_that_samples_miss_is_noticed(target, adapter, change, adapted):
    named = adapter if adapted else target
    before = of(named)
    CHANGES[change](target)
    after = of(named)
    assert before.partition("-")[0] == after.partition("-")[0]
    assert not is_same_target(before, after)


def test_every_change_of_an_adapter_is_noticed(adapter):
    found = [of(adapter)]
    change_norm(adapter / "adapter_model.safetensors")
    found.append(of(adapter))
    edit_json(adapter / "adapter_config.json", lora_alpha=16)
    found.append(of(adapter))
    (adapter / "generation_config.json").write_text('{"eos_token_id": 7}')
    found.append(of(adapter))
    assert len(set(found)) == 4


def test_a_shard_of_any_name_counts(target):
    (target / "model.safetensors").rename(target / "model-1.safetensors")
    save_large(target / "experts.safetensors")
    files = {"x": "model-1.safetensors", "y": "experts.safetensors"}
    (target / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    before = of(target)
    change_norm(target / "experts.safetensors")
    assert of(target) != before


def test_a_models_own_code_counts_and_other_files_do_not(target):
    edit_json(target / "config.json", auto_map={"AutoModelForCausalLM": "modeling.Model"})
    (target / "modeling.py").write_text("from .layers import SCALE\n")
    (target / "layers.py").write_text("SCALE = 1\n")
    before = of(target, trust_remote_code=True)
    for name in ("serve.py", "README.md"):
        (target / name).write_text("new")
    assert of(target, trust_remote_code=True) == before
    (target / "layers.py").write_text("SCALE = 2\n")
    assert of(target, trust_remote_code=True) != before


def test_ranks_and_launches_share_one_read_until_the_file_is_written(target, tmp_path, reads):
    with ThreadPoolExecutor(8) as ranks:
        (before,) = set(ranks.map(lambda _: of(target, tmp_path / "cache"), range(8)))
    assert of(target, tmp_path / "cache") == before
    assert reads == ["model.safetensors"]
    change_norm(target / "model.safetensors")
    assert of(target, tmp_path / "cache") == of(target) != before


def test_the_hash_of_a_file_that_was_just_written_is_not_kept(target, tmp_path, reads, monkeypatch):
    monkeypatch.setattr(file_hashes, "_COARSEST_FILE_TIME_S", 3600)
    assert of(target, tmp_path / "cache") == of(target, tmp_path / "cache")
    assert len(reads) == 2


def test_a_cache_that_cannot_be_written_changes_nothing(target, tmp_path, reads):
    (tmp_path / "file").touch()
    assert of(target, tmp_path / "file") == of(target)


def test_a_download_is_known_by_its_name_until_it_is_written(target, tmp_path, reads):
    as_a_copy = of(target)
    weights = target / "model.safetensors"
    (tmp_path / "blobs").mkdir()
    blob = weights.rename(tmp_path / "blobs" / hashlib.sha256(weights.read_bytes()).hexdigest())
    weights.symlink_to(f"../blobs/{blob.name}")
    reads.clear()
    assert of(target) == as_a_copy
    assert reads == []
    change_norm(weights)
    os.utime(blob, ns=(0, weights.lstat().st_mtime_ns + 1))
    assert of(target) != as_a_copy


def test_an_earlier_releases_fingerprint_stands_for_its_own_target_only(target):
    recorded = Checkpoints(RunFolder(RELEASED / "stopped")).newest().settings["target_fingerprint"]
    assert is_same_target(recorded, of(RELEASED / "target"))
    assert not is_same_target(recorded, of(target))


def change_final_norm(folder):
    (shard,) = (path for path in folder.glob("*.safetensors") if "model.norm.weight" in TensorFile(path).tensors)
    weights = load_file(shard)
    save_file(weights | {"model.norm.weight": 2 * weights["model.norm.weight"]}, shard, {"format": "pt"})


@pytest.mark.parametrize("change", [change_final_norm, CHANGES["the EOS list"]], ids=["norm", "EOS list"])
def test_a_run_does_not_resume_on_a_changed_target(train, run_config, tiny_target, tmp_path, change):
    moved = shutil.copytree(tiny_target(), tmp_path / "target")
    output = rewind(train(1).folder, tmp_path / "out", 6)
    config = ds_dflash.load_config(run_config, [f"target.model={moved}", f"output_dir={output}"])
    ds_dflash.check(config, ranks=1)
    change(moved)
    with pytest.raises(UserError, match="the target's config, EOS tokens or weights changed"):
        ds_dflash.check(config, ranks=1)
