"""Which serving engines can hand a target's hidden states to a drafter. Each has its own class for each family."""

VLLM, SGLANG = "vLLM 0.35", "SGLang 1.0.1"
LLAMA_CPP = "llama.cpp 1.0.0-dev (commit f5e6915)"  # the build that tests/exports/test_llama_cpp.py last ran with
# By the ``model_type`` at the top of the target's config: whether vLLM can, and whether SGLang can. vLLM's class
# must implement ``SupportsEagle3``, and SGLang's ``set_dflash_layers_to_capture``, down to the decoder.
_FAMILIES: dict[tuple[bool | None, bool | None], str] = {
    (
        True,
        True,
    ): "llama llama4_text mistral ministral3 phi3 qwen3 qwen3_moe qwen3_next qwen3_5 qwen3_5_text"
    " qwen3_5_moe qwen3_5_moe_text qwen3_vl_moe gemma4 gemma4_text gpt_oss deepseek_v2 deepseek_v3 deepseek_v32"
    " glm_moe_dsa",
    (
        True,
        False,
    ): "llama4 mistral3 qwen2 qwen2_moe qwen3_vl gemma granite granitemoe glm olmo2 olmo3 smollm3"
    " seed_oss minimax_m2",
    (False, True): "glm4_moe_lite",
    (None, False): "qwen2_5_vl",
    (
        False,
        False,
    ): "mixtral qwen2_vl gemma2 gemma3 gemma3_text glm4 glm4_moe cohere cohere2 exaone4",
}
_WORDS = {True: "yes", False: "no", None: "not known"}


def can_serve(family: str | None) -> dict[str, bool | None]:
    """For each engine. None where it is not known."""
    verdicts = next(
        (key for key, names in _FAMILIES.items() if family in names.split()), (None, None)
    )
    return dict(zip((VLLM, SGLANG), verdicts, strict=True))


def verdict(family: str | None) -> str:
    """One line for the user."""
    answers = "; ".join(f"{engine}: {_WORDS[can]}" for engine, can in can_serve(family).items())
    target = f"a {family} target" if family else "a target whose family was not recorded"
    return f"{answers} (for {target}; from their source, not from a run)"


def family_table() -> str:
    """The whole table, as docs/serving.md shows it."""
    rows = [
        (", ".join(f"`{name}`" for name in names.split()), *key) for key, names in _FAMILIES.items()
    ]
    lines = [
        f"| {names} | {_WORDS[vllm]} | {_WORDS[sglang]} |"
        for names, vllm, sglang in [*rows, ("Others", None, None)]
    ]
    return "\n".join(
        [f"| The target's `model_type` | {VLLM} | {SGLANG} |", "|---|---|---|", *lines]
    )
