"""The drafter's pass in NeMo Automodel, SpecForge and speculators (the peers), with random weights.

Only a few modules of each are needed, so none needs its dependencies: see ``INSTALL``. Run each
peer in a process of its own: their packages are imported in part, and compiled code keeps memory.
"""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask
from transformers import Qwen3Config

from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.variants.dflash2 import DFlash2

PEERS: tuple[str, ...] = (
    "specforge",
    "specforge-unchunked",
    "nemo",
    "nemo-eager",
    "speculators",
    "speculators-dflash2",
    "speculators-dspark",
)
INSTALL = (
    "pip install --no-deps nemo-automodel==0.7.0 specforge==0.2.0 speculators==0.9.0 "
    "hs-connectors==0.9.0 loguru"
)
CONVERSATIONS = 2
GAMMA = 7.0
# Each variant's class, loss and sizes. speculators calls DSpark's L1 term "tv".
_SPECULATORS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "dflash": ("DFlash", "ce", {}),
    "dflash2": ("DFlash2", "ce", DFlash2.default_sizes),
    "dspark": (
        "DSpark",
        '{"ce": 0.1, "tv": 0.9}',
        {"markov_rank": 256, "enable_confidence_head": True},
    ),
}

Peer = tuple[nn.Module, Callable[[], Tensor]]
"""A training module, and a function that samples new anchors and returns its loss on them."""


def peer_step(
    name: str, shape: DrafterShape, tokens: int, anchors: int, device: torch.device
) -> Callable[[], None]:
    """Return a function that runs one row's forward and backward pass, and drops the gradients.

    The row has ``tokens`` supervised tokens in two equal conversations, and ``anchors`` anchors.
    ``name`` decides the variant; ``shape`` gives only the sizes that all variants share.
    """
    if tokens % CONVERSATIONS or anchors % CONVERSATIONS:
        raise ValueError(
            f"{tokens} tokens and {anchors} anchors do not split into {CONVERSATIONS} equal parts."
        )
    # Past this, one peer would quietly run fewer blocks and the other would pad.
    most = tokens - shape.block_size
    if not 0 < anchors <= most:
        raise ValueError(f"A row of {tokens} tokens takes 1 to {most} anchors, not {anchors}.")
    package, _, setting = name.partition("-")
    if package == "nemo":
        module, loss = _nemo(shape, tokens, anchors, device, compiled=setting != "eager")
    elif package == "specforge":
        module, loss = _specforge(shape, tokens, anchors, device, chunked=setting != "unchunked")
    else:
        module, loss = _speculators(shape, tokens, anchors, device, variant=setting or "dflash")

    def step() -> None:
        loss().backward()
        module.zero_grad(set_to_none=True)

    return step


def _nemo(
    shape: DrafterShape, tokens: int, anchors: int, device: torch.device, compiled: bool
) -> Peer:
    _find("nemo_automodel")
    core = importlib.import_module("nemo_automodel.components.speculative.dflash.core")
    with _bf16_on(device):
        drafter = core.Qwen3DFlashDraftModel(_dflash_config(shape, device))
        module = core.DFlashTrainerModule(drafter, **_trainer_options(shape, anchors, device))
        inputs = _random_inputs(shape, (CONVERSATIONS, tokens // CONVERSATIONS))
    if compiled:
        drafter.compile()
    return module, lambda: module(**inputs).loss


def _specforge(
    shape: DrafterShape, tokens: int, anchors: int, device: torch.device, chunked: bool
) -> Peer:
    # These packages' __init__ files import the whole trainer, so they are registered unexecuted.
    suffixes = ("", ".core", ".modeling", ".modeling.draft", ".algorithms", ".algorithms.common")
    for suffix in suffixes:
        package = f"specforge{suffix}"
        if package not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(_find(package))
    drafts = importlib.import_module("specforge.modeling.draft.dflash")
    training = importlib.import_module("specforge.algorithms.common.dflash_family_model")
    chunking = {} if chunked else {"objective_chunk_blocks": 0}
    with _bf16_on(device):
        module = training.OnlineDFlashModel(
            draft_model=drafts.DFlashDraftModel(_dflash_config(shape, device)),
            **_trainer_options(shape, anchors, device),
            **chunking,
        )
        inputs = _random_inputs(shape, (CONVERSATIONS, tokens // CONVERSATIONS))
    return module, lambda: module(**inputs)[0]


def _dflash_config(shape: DrafterShape, device: torch.device) -> Qwen3Config:
    config = _layer_config(shape, "flex_attention" if device.type == "cuda" else "sdpa")
    config.block_size = shape.block_size
    config.num_target_layers = shape.num_target_layers or max(shape.target_layer_ids) + 1
    config.dflash_config = {
        "target_layer_ids": list(shape.target_layer_ids),
        "mask_token_id": shape.mask_token_id,
    }
    return config


def _trainer_options(shape: DrafterShape, anchors: int, device: torch.device) -> dict[str, Any]:
    """The options of NeMo and SpecForge, which batch conversations and count anchors in each."""
    return {
        "target_lm_head": _freeze_random(
            nn.Linear(shape.hidden_size, shape.vocab_size, bias=False)
        ),
        "target_embed_tokens": _freeze_random(nn.Embedding(shape.vocab_size, shape.hidden_size)),
        "mask_token_id": shape.mask_token_id,
        "block_size": shape.block_size,
        "attention_backend": "flex_attention" if device.type == "cuda" else "sdpa",
        "num_anchors": anchors // CONVERSATIONS,
        "loss_decay_gamma": GAMMA,
    }


def speculators_module(shape: DrafterShape, variant: str, device: torch.device) -> Any:
    """speculators' module at a variant's published sizes, with random weights for the target's."""
    _find("speculators")
    # Its data loader needs a server client and more, but is imported only for one type alias.
    loader = ModuleType("speculators.train.data")
    vars(loader)["BatchType"] = dict
    sys.modules.setdefault(loader.__name__, loader)
    speculators = importlib.import_module("speculators")
    flex = device.type == "cuda"
    family, _, sizes = _SPECULATORS[variant]
    config = getattr(speculators, f"{family}SpeculatorConfig")(
        transformer_layer_config=_layer_config(shape, "simple_flex_attention" if flex else "sdpa"),
        draft_vocab_size=shape.vocab_size,
        block_size=shape.block_size,
        aux_hidden_state_layer_ids=list(shape.target_layer_ids),
        mask_token_id=shape.mask_token_id,
        **sizes,
    )
    with device:
        module = getattr(speculators, f"{family}DraftModel")(config)
    # These are NaN until the target's weights are loaded. speculators itself keeps the head twice.
    for frozen in (module.embed_tokens, module.lm_head, module.verifier_lm_head):
        _freeze_random(frozen)
    if flex:
        # On torch 2.11 the compiled builder does not finish compiling at the benchmark's shape.
        module._create_mask_fn = create_block_mask
    return module


def _speculators(
    shape: DrafterShape, tokens: int, anchors: int, device: torch.device, variant: str
) -> Peer:
    _, loss, _ = _SPECULATORS[variant]
    with _bf16_on(device):
        module = speculators_module(shape, variant, device)
        inputs = _random_inputs(shape, (1, tokens))
        inputs["verifier_last_hidden_states"] = torch.randn(1, tokens, shape.hidden_size)
    indices = torch.arange(tokens, device=device)[None]
    length = tokens // CONVERSATIONS
    inputs |= {"document_ids": indices // length, "position_ids": indices % length}
    # The fused loss fails on torch 2.11. The "eager" one is compiled with the rest of the forward.
    options, _ = module.get_trainer_kwargs(
        loss_fn=loss, loss_implementation="eager", dflash_decay_gamma=GAMMA, max_anchors=anchors
    )
    return module, lambda: module(**inputs, **options)[1]


def _find(module: str) -> ModuleSpec:
    spec = importlib.util.find_spec(module)
    if spec is None:
        raise ModuleNotFoundError(
            f"This benchmark needs {module}. Install the peers with: {INSTALL}", name=module
        )
    return spec


def _layer_config(shape: DrafterShape, attention: str) -> Qwen3Config:
    return Qwen3Config(
        vocab_size=shape.vocab_size,
        hidden_size=shape.hidden_size,
        intermediate_size=shape.intermediate_size,
        num_hidden_layers=shape.num_layers,
        num_attention_heads=shape.num_heads,
        num_key_value_heads=shape.num_kv_heads,
        head_dim=shape.head_dim,
        rms_norm_eps=shape.rms_norm_eps,
        rope_parameters=dict(shape.rope_parameters),
        max_position_embeddings=shape.max_positions,
        layer_types=["full_attention"] * shape.num_layers,
        attn_implementation=attention,
    )


@contextmanager
def _bf16_on(device: torch.device) -> Iterator[None]:
    """Create tensors in bf16 on the device, as an fp32 copy would be slow and raise the peak."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with device:
            yield
    finally:
        torch.set_default_dtype(before)


def _freeze_random(layer: nn.Linear | nn.Embedding) -> nn.Module:
    nn.init.normal_(layer.weight, std=0.02)
    return layer.requires_grad_(False)


def _random_inputs(shape: DrafterShape, batch: tuple[int, int]) -> dict[str, Tensor]:
    return {
        "input_ids": torch.randint(shape.vocab_size, batch),
        "hidden_states": torch.randn(*batch, len(shape.target_layer_ids) * shape.hidden_size),
        "loss_mask": torch.ones(batch, dtype=torch.bool),
    }
