"""Reading tensors as safetensors does, but with the GIL free, so that slow storage stops no heartbeat."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from ds_dflash import tensor_file
from ds_dflash.tensor_file import TensorFile
from tests.jobs import REPOSITORY

READ_EVERY_KIND = """
from pathlib import Path
import torch
from safetensors.torch import load_file
from ds_dflash.config.models import TargetConfig
from ds_dflash.exports.files import check_export_folder
from ds_dflash.exports.files import load_drafter
from ds_dflash.training.checkpoints.storage import Reader
from ds_dflash.training.checkpoints.storage import verify
from ds_dflash.target.model import Target

Target(TargetConfig(model="target")).fingerprint(None)
Target(TargetConfig(model="target")).load(torch.device("cpu"), "fp32")
verify(Path("stopped/checkpoints/step-2"))
Reader(Path("stopped/checkpoints/step-2")).weights()
check_export_folder(Path("exports/dflash"))
load_drafter("exports/dflash", torch.device("cpu"), torch.float32)
load_file("exports/dspark/model.safetensors")
"""


def test_no_weights_are_opened_or_read_with_the_gil_held(tmp_path):
    watch = tmp_path / "watch.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", watch, Path(__file__).with_name("gil_watch.c")], check=True)
    result = subprocess.run(
        [sys.executable, "-c", READ_EVERY_KIND],
        cwd=REPOSITORY / "tests/fixtures/released",
        env=os.environ | {"LD_PRELOAD": str(watch), "PYTHONPATH": os.pathsep.join([str(REPOSITORY), *sys.path])},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-2000:]
    found = re.findall(r"GIL (held|free) (\S+)", result.stderr)
    assert {Path(path).parent.name for gil, path in found if gil == "free"} >= {"target", "step-2", "dflash"}
    # The library's own reading, which shows that the watch sees it.
    assert {Path(path).parent.name for gil, path in found if gil == "held"} == {"dspark"}


def test_every_type_and_shape_is_read_as_it_was_saved(tmp_path):
    noise = torch.randint(2, (3, 16), dtype=torch.uint8)
    saved = {name: noise.clone().view(dtype) for name, dtype in tensor_file._DTYPES.items()}
    saved |= {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 3)}
    save_file(saved, tmp_path / "file", {"key": "value"})
    file = TensorFile(tmp_path / "file")
    assert file.metadata == {"key": "value"}
    assert file.tensors.keys() == saved.keys()
    for name, tensor in saved.items():
        read = file.read(name)
        assert (read.dtype, read.shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(read.flatten().view(torch.uint8), tensor.flatten().view(torch.uint8))
    assert torch.equal(file.read_flat("I16", 5, 19), saved["I16"].flatten()[5:19])


def test_short_reads_are_continued(tmp_path, monkeypatch):
    save_file({"a": torch.arange(100)}, tmp_path / "file")
    real = os.preadv
    monkeypatch.setattr(os, "preadv", lambda descriptor, buffers, offset: real(descriptor, [buffers[0][:7]], offset))
    assert TensorFile(tmp_path / "file").read("a").tolist() == list(range(100))


def content(data=bytes(8), **changes):
    header = json.dumps({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | changes}).encode()
    return len(header).to_bytes(8, "little") + header + data


@pytest.mark.parametrize(
    ("damaged", "message"),
    [
        (b"", "cut short"),
        (content()[:20], "cut short"),
        (b"<html>Not found</html>", "does not start with a safetensors header"),
        (b"\x01" + bytes(7) + b"1", "header is damaged"),
        (content(shape=[-2, -1]), "header is damaged"),
        (content(data_offsets=None), "header is damaged"),
        (content(shape=[2**40]), "wrong place or size"),
        (content(data_offsets=[4, 12]), "wrong place or size"),
        (content(bytes(7)), "its header describes"),
        (content(bytes(9)), "its header describes"),
        (content(dtype="F4", shape=[16]), "the type F4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(tmp_path, damaged, message):
    (tmp_path / "file").write_bytes(damaged)
    with pytest.raises(SafetensorError, match=message):
        TensorFile(tmp_path / "file").read("a")
