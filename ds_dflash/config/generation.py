"""The ``generate`` section of the run config."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, NonNegativeFloat, NonNegativeInt, field_validator

from ds_dflash.config.section import MayBeUrl, Resume, Seconds, Section, Size, Tokens
from ds_dflash.redaction import is_http_url, split_secrets, without_value

SAMPLING_KEYS = ("temperature", "top_p", "top_k")


class GenerateConfig(Section):
    """How the target writes responses, in a launch or in `ds-dflash generate`. The sampling also
    governs the choice of the best step, the proof and the model card."""

    temperature: NonNegativeFloat | None = None
    """Sampling temperature; 0 is greedy. Default: [as served](generate.md#sampling), that is, as
    the data's requests say, else as the target's `generation_config.json` does, else 0."""
    top_p: float | None = Field(default=None, gt=0, le=1)
    """Sample from the fewest tokens that hold this much probability, after `top_k`; 1 keeps all.
    Default: as served."""
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    """Sample from this many of the likeliest tokens; 0 or -1 keeps all. Default: as served."""
    max_new_tokens: Tokens = 32768
    """Most tokens in a response, if the context has room for them."""
    context_tokens: int | None = Field(default=None, ge=2, lt=2**31)
    """Most tokens in a prompt and its response. Default: `data.context_tokens` if you set it, else
    the target's own limit, or `data.row_tokens` with `drafter.sliding_window: null`."""
    stop_loops: bool = True
    """Stop a response that [repeats itself](generate.md#loops), and leave out the repeats."""
    batch_size: Annotated[Size | None, Resume.FREE] = None
    """Most responses that each rank has under way at once. Default: as many as a GPU's free memory
    holds, up to 1,024, or 512 with a drafter; 16 on a CPU; 64 at an endpoint."""
    drafter: Annotated[Annotated[str, MayBeUrl] | None, Resume.FREE] = Field(
        default="auto", min_length=1
    )
    """A drafter that [speeds up the writing](generate.md#writing-with-a-drafter), and changes no
    response: a folder, URL or Hub name, or null for none. With `auto`, a launch trains one on its
    first responses, if that saves time."""
    first_prompts: Annotated[Size | None, Resume.FREE] = None
    """With `drafter: auto`, train that drafter once so many prompts are answered, whether or not it
    saves time. Default: as `plan` advises."""
    fp8_cache: Annotated[bool | Literal["always"], Resume.FREE] = True
    """Keep the [KV cache in FP8](generate.md#the-fp8-cache): if `true`, with
    `target.precision: fp8`; if `always`, with weights of any precision."""
    cuda_graphs: Annotated[bool, Resume.FREE] = True
    """On a GPU, replay each round of decoding as a CUDA graph, if the target allows it. Off, it is
    slower."""
    endpoint: Annotated[str | None, Resume.FREE] = None
    """Base URL of an OpenAI-compatible server that runs the target, such as `http://host:8000/v1`.
    Default: the target is loaded here."""
    served_model: str | None = None
    """The target's name at the endpoint. Default: `target.model`."""
    api_key_env: Annotated[str | None, Resume.FREE] = None
    """Name of the environment variable that holds the endpoint's key. Default: no key is sent."""
    extra_body: dict[str, JsonValue] = Field(default_factory=dict, repr=False)
    """Fields to add to each request to the endpoint. A null removes a field that the server
    refuses."""
    retries: Annotated[NonNegativeInt, Resume.FREE] = 5
    """Further tries of a request after a lost connection, a timeout, HTTP status 408, 409, 429 or
    5xx, or an answer that the server broke off."""
    timeout_s: Annotated[Seconds, Resume.FREE] = 3600
    """Seconds to wait for one response from the endpoint, or for its next piece if it is
    streamed."""

    @property
    def given_drafter(self) -> str | None:
        """``drafter``, if it names one."""
        return None if self.drafter == "auto" else self.drafter

    @property
    def given_sampling(self) -> dict[str, float]:
        """Those of the sampling keys that the user has set."""
        return self.model_dump(include=set(SAMPLING_KEYS), exclude_none=True)

    @field_validator("endpoint")
    @classmethod
    def _is_a_plain_url(cls, endpoint: str | None) -> str | None:
        if endpoint is None:
            return None
        if split_secrets(endpoint)[1] or "?" in endpoint.rstrip("?"):
            # The config is saved and logged, so it must not hold a secret.
            raise ValueError(
                "must have no user, password or query; "
                "name the key's variable in generate.api_key_env"
            )
        if not is_http_url(endpoint):
            raise ValueError("must be a URL such as http://host:8000/v1")
        return endpoint.rstrip("/").removesuffix("/chat/completions")

    @field_validator("extra_body")
    @classmethod
    def _keys_have_values(cls, body: dict[str, JsonValue]) -> dict[str, JsonValue]:
        """YAML reads ``{min_p:0.1}`` as one key with a null, which the request would omit."""
        for key, value in body.items():
            shown = without_value(key)
            if value is None and shown != key:
                raise ValueError(
                    f"{shown!r:.60} is one key with no value; "
                    "write a colon and a space after the name"
                )
            if isinstance(value, dict):
                cls._keys_have_values(value)
        return body

    @field_validator("api_key_env")
    @classmethod
    def _names_a_variable(cls, name: str | None) -> str | None:
        if name is not None and not name.isidentifier():
            raise ValueError("must be the name of an environment variable, not the key itself")
        return name
