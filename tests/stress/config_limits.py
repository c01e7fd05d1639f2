"""What it costs to refuse a config that is past a limit, under a cap on memory."""

import contextlib
import io
import resource
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ds_dflash import cli

_CAP = 2**30
_VALID = "target: {model: unused}\ndata: {train: unused}\n"


class Case(NamedTuple):
    refusal: str
    yaml: str = ""
    words: tuple[str, ...] = ()
    json: str = "{}"

    def arguments(self, folder: Path) -> list[str]:
        (folder / "zero.json").write_text(self.json)
        (folder / "run.yaml").write_text(f"{_VALID}deepspeed: zero.json\n{self.yaml}")
        return ["check", "--config", str(folder / "run.yaml"), "deepspeed.steps_per_print=9", *self.words]


def _aliases(form: str) -> str:
    levels = (f"k{n + 1}: &a{n + 1} {form.format(', '.join([f'*a{n}'] * 9))}" for n in range(12))
    return "{" + ", ".join(["k0: &a0 {x: 1}", *levels]) + "}"


CASES = {
    "nested aliases": Case("10,000 keys and values", f"generate: {{extra_body: {_aliases('[{}]')}}}"),
    "nested merges": Case("10,000 keys and values", f"generate: {{extra_body: {_aliases('{{<<: [{}]}}')}}}"),
    "aliases in an override": Case("10,000 keys and values", words=(f"generate.extra_body={_aliases('[{}]')}",)),
    "an alias inside itself": Case("32 deep", "generate: &a {extra_body: *a}"),
    "a long text, many times": Case("256 KiB", f"seed: [&a {'x' * 200_000}{', *a' * 5000}]"),
    "a long list": Case("10,000 keys and values", f"seed: [{'1,' * 100_000}]"),
    "deep lists": Case("32 deep", f"seed: {'[' * 100_000}"),
    "a deep override": Case("32 deep", words=(f"generate.extra_body{'.a' * 5000}=1",)),
    "a large file": Case("256 KiB", "#" * 2**24),
    "a long number": Case("100 digits", f"seed: {'1:' * 100_000}1"),
    "many unknown keys": Case("unknown key", "".join(f"setting_number_{n}: 1\n" for n in range(4900))),
    "a large JSON": Case("256 KiB", json=" " * 2**24),
    "a deep JSON": Case("cannot read", json="[" * 100_000),
    "a long list in the JSON": Case("10,000 keys and values", json=f'{{"comms_logger": [{"1," * 100_000}1]}}'),
    "--ranks": Case("at most 4,096 ranks", words=("--ranks", "1000000000")),
    "topology": Case("at most 4,096 ranks", "topology: {target_ranks: 1000000000, drafter_ranks: 1}"),
    **{
        override: Case(f"{override.partition('=')[0]}: must be less than", words=(override,))
        for override in ("drafter.num_layers=100000000", "data.row_tokens=1000000000", "train.epochs=1e308")
    },
}


def main() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (_CAP, _CAP))
    for name, case in CASES.items():
        with TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()) as said:
            arguments = case.arguments(Path(folder))
            started = time.process_time()
            status = cli.main(arguments)
            seconds = time.process_time() - started
        assert status == 2 and case.refusal in said.getvalue(), said.getvalue()
        print(f"{name:<32}{seconds:5.2f} CPU s")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    main()
