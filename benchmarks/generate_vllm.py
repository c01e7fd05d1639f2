"""vLLM's side of `benchmarks.generate`, which runs this with the Python of vLLM's environment.

It uses the offline engine with dummy weights and no detokenising, and has no drafter.
"""

import argparse
from importlib.metadata import version
from itertools import count

from benchmarks.response_stream import CONTEXT_TOKENS, WORKLOADS, Request, Stream

_BATCH_SIZE = 1024
_GRAPH_SIZES = [*range(32, 512, 32), *range(512, 1537, 128)]
"""By default, no step of over 512 tokens is a CUDA graph."""


class Vllm:
    def __init__(self, model: str, fp8: bool, memory_share: float) -> None:
        from vllm import EngineArgs, LLMEngine

        arguments = EngineArgs(
            model=model,
            load_format="dummy",
            skip_tokenizer_init=True,
            dtype="bfloat16",
            quantization="fp8" if fp8 else None,
            kv_cache_dtype="fp8" if fp8 else "auto",
            max_model_len=CONTEXT_TOKENS,
            max_num_seqs=_BATCH_SIZE,
            max_num_batched_tokens=16384,
            gpu_memory_utilization=memory_share,
            enable_prefix_caching=False,
            disable_log_stats=True,
            compilation_config={"cudagraph_capture_sizes": _GRAPH_SIZES},
        )
        self._engine = LLMEngine.from_engine_args(arguments, enable_multiprocessing=True)
        config = self._engine.vllm_config
        self.vocab = config.model_config.get_vocab_size()
        self.batch_size = _BATCH_SIZE
        self.cache_tokens = config.cache_config.num_gpu_blocks * config.cache_config.block_size
        self.written = 0
        self.last_batch = 0
        self._keys = count()
        self._unfinished: set[str] = set()
        self._not_begun: set[str] = set()

    def start(self, under_way: list[Request]) -> None:
        for request in under_way:
            self.submit(request)
        self._not_begun = set(self._unfinished)
        while self._not_begun:
            self.step()

    def submit(self, request: Request) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        prompt, limit = request
        sampling = SamplingParams(
            temperature=0,
            max_tokens=limit,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        key = str(next(self._keys))
        self._engine.add_request(key, {"prompt_token_ids": prompt}, sampling)
        self._unfinished.add(key)

    def step(self) -> int:
        outputs = self._engine.step()
        self.last_batch = len(outputs)
        self.written += sum(len(output.outputs[0].token_ids) for output in outputs)
        self._not_begun.difference_update(output.request_id for output in outputs)
        ended = [output.request_id for output in outputs if output.finished]
        self._unfinished.difference_update(ended)
        return len(ended)

    def clear(self) -> None:
        self._engine.abort_request(list(self._unfinished))
        self._unfinished.clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder with the target's config")
    parser.add_argument("--fp8", action="store_true", help="for the weights and the cache")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, required=True)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--memory-share", type=float, default=0.95)
    args = parser.parse_args()
    engine = Vllm(args.model, args.fp8, args.memory_share)
    name = f"vLLM {version('vllm')}, {'fp8' if args.fp8 else 'bf16'}"
    for workload in args.workloads:
        rate = Stream(engine, engine.vocab, WORKLOADS[workload]).run(args.seconds)
        remark = f"{engine.last_batch} at a time, {engine.cache_tokens:,} tokens of KV cache"
        print(f"{name}, {workload}: {rate:,.0f} tokens/s; {remark}", flush=True)
        engine.clear()


if __name__ == "__main__":
    main()
