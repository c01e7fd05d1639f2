import pytest
from transformers import AutoConfig

from ds_dflash.config.load import validate_config
from tests.planning.shapes import DRAFTERS, SHAPES


@pytest.fixture(scope="session")
def configured(tmp_path_factory):
    """Gives a run config for a folder that has only the named shape's config.json."""
    root = tmp_path_factory.mktemp("shapes")
    for name, sizes in (SHAPES | {"capped": SHAPES["qwen3-8b"] | {"attn_logit_softcapping": 50.0}}).items():
        AutoConfig.for_model(**sizes, max_position_embeddings=8192).save_pretrained(root / name)

    def config(name, *overrides):
        tree = {"target": {"model": root / name}, "data": {"prompts": "none"}, "drafter": DRAFTERS.get(name, {})}
        return validate_config(tree | {"output_dir": root / "out", "recipe": "paper"}, overrides)

    return config
