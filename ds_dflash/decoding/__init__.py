"""One cache, one sampler and one engine: plain or speculative, for one sequence or hundreds."""
