"""The ``ds-dflash`` command: each subcommand's flags, and its call of the Python API.

Modules that import torch are imported only inside the ``_run`` functions, so that ``--help``,
shell completion and the error for a mistake in the config come at once.
"""

import argparse
import errno
import json
import os
import select
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import ds_dflash
from ds_dflash import api
from ds_dflash.completion import add_completion
from ds_dflash.config.arguments import (
    LINK_GB_PER_S,
    add_config_arguments,
    add_machine_arguments,
    refuse_secrets,
)
from ds_dflash.config.evaluation import (
    BelowThreshold,
    EvalOptions,
    flag,
    override_remedy,
    validate_options,
)
from ds_dflash.config.load import IGNORE_TRAIN, load_config
from ds_dflash.config.places import is_url
from ds_dflash.errors import UserError
from ds_dflash.garbage import avoid_full_collections
from ds_dflash.planning.gpus import GPUS
from ds_dflash.redaction import redact, without_values
from ds_dflash.terminal import printable_lines, quiet_libraries, show, write_error

_EVAL_LISTS = ("drafter", "prompts", "draft_tokens", "batch_size", "depth", "image_folders")
"""The options of ``eval`` that take several words."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return the exit status."""
    avoid_full_collections()
    args = _parse(sys.argv[1:] if argv is None else argv)
    try:
        # DeepSpeed's launcher sets this variable, and prints the command line that it starts.
        if "LOCAL_RANK" in os.environ:
            refuse_secrets(getattr(args, "overrides", ()))
        status = args.run(args)
        sys.stdout.flush()
    except BelowThreshold as shortfall:
        write_error(sys.stderr, shortfall)
        return 1
    except UserError as error:
        write_error(sys.stderr, error)
        return 2
    except BrokenPipeError:
        if not _output_has_no_reader():
            raise
        # Python flushes the output once more as it exits, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        write_error(sys.stderr, f"The disk is full: {error}. Make room, then run the same command.")
        return 2
    except KeyboardInterrupt:
        return 130
    return status or 0


def _output_has_no_reader() -> bool:
    """As after ``| head``. Any other broken pipe, such as a socket's, is a failure."""
    poll = select.poll()
    poll.register(sys.stdout, select.POLLERR)
    return bool(poll.poll(0))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # The message quotes the user's words, which may hold secrets or terminal escapes.
        super().error(printable_lines(redact(message)))


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="ds-dflash",
        description="Train a DFlash drafter, and measure it.",
        epilog="A launcher can start the job too: "
        "deepspeed --module ds_dflash.train --config RUN.yaml",
    )
    parser.add_argument("--version", action="version", version=f"ds-dflash {ds_dflash.__version__}")
    # DeepSpeed's launcher passes this to every rank.
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.summary, description=command.summary)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    add_completion(parser, subparsers.choices.values())

    args, rest = parser.parse_known_args(argv)
    if args.run is _run_eval:
        # A flag that takes several words would take an override for one more.
        listed = [word for name in _EVAL_LISTS for word in getattr(args, name) or ()]
        remedy = override_remedy(rest + listed)
        if remedy:
            parser.error(remedy)
    if not rest:
        return args
    # argparse takes only the first run of positional arguments, but overrides may stand on both
    # sides of a flag.
    unrecognized = f"unrecognized arguments: {without_values(rest)}"
    if not hasattr(args, "overrides"):
        parser.error(unrecognized)
    if any(word.startswith("-") for word in rest):
        parser.error(f"{unrecognized}; write a setting as section.key=value, without dashes")
    args.overrides += rest
    return args


def _add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _init_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", required=True, metavar="NAME", help="the target's Hub name or folder"
    )
    parser.add_argument(
        "--prompts",
        metavar="FILE",
        help="prompts for the target to answer: a file, folder, glob or Hub data set",
    )
    parser.add_argument(
        "--train",
        metavar="FILE",
        help="chats or a server's log that the target has answered; "
        "in place of --prompts, or beside it",
    )
    parser.add_argument(
        "--synthetic-prompts",
        type=_parse_count,
        metavar="N",
        help="prompts for the target to write itself; 0 for none "
        "(default: some, if there is no data or little)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default="run.yaml",
        metavar="RUN.yaml",
        help="the file to write, which must be new (default: %(default)s)",
    )
    parser.add_argument(
        "--for",
        dest="hardware",
        choices=("cpu", "gpu"),
        help="what the run will train on (default: gpu if this machine has one)",
    )
    parser.add_argument(
        "overrides", nargs="*", metavar="section.key=value", help="settings to put in the file"
    )


def _run_init(args: argparse.Namespace) -> None:
    api.init(
        args.model,
        args.prompts,
        args.out,
        args.overrides,
        args.hardware,
        args.train,
        args.synthetic_prompts,
    )


def _check_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add_machine_arguments(parser)


def _run_check(args: argparse.Namespace) -> None:
    config = load_config(args.config, args.overrides)
    refuse_secrets(args.overrides)
    show(api.check(config, args.ranks, args.gpu_gib))


def _train_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--ranks",
        type=_parse_count,
        metavar="N",
        help="ranks on all hosts together (default: one for each GPU, or one on a CPU)",
    )
    parser.add_argument(
        "--nodes",
        type=_parse_count,
        metavar="N",
        help="hosts, each of which runs this command (default: 1, or srun's)",
    )
    parser.add_argument(
        "--node-rank", type=_parse_count, metavar="N", help="this host's number, from 0"
    )
    parser.add_argument("--master-addr", metavar="HOST", help="the name or address of host 0")
    parser.add_argument(
        "--master-port",
        type=_parse_count,
        metavar="PORT",
        help="where host 0 listens (default: 29500, or a free one on a single host)",
    )


def _run_train(args: argparse.Namespace) -> int:
    from ds_dflash.run.supervisor import find_nodes, ranks_per_node, supervise

    nodes = find_nodes(args.nodes, args.node_rank, args.master_addr, args.master_port)
    # On several hosts the ranks report a mistake, as they can tell the other hosts not to wait.
    if nodes.count == 1:
        load_config(args.config, args.overrides).data.require()
        refuse_secrets(args.overrides)
    ranks = ranks_per_node(args.ranks, nodes)
    return supervise([f"--config={args.config}", *args.overrides], ranks, nodes)


def _prepare_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--show",
        type=_parse_count,
        default=0,
        metavar="N",
        help="print N conversations as they are trained",
    )
    _add_json_flag(parser)


def _parse_count(text: str) -> int:
    if not text.isdecimal() or len(text) > 9:
        raise argparse.ArgumentTypeError(f"'{text}' is not a count")
    return int(text)


def _run_prepare(args: argparse.Namespace) -> None:
    config = load_config(args.config, args.overrides)
    from ds_dflash.data.preview import show_prepared
    from ds_dflash.target.model import Target

    prepared = api.prepare(config)
    tokenizer = Target(config.target).tokenizer if args.show else None
    show_prepared(prepared, tokenizer, config.data.row_tokens, args.show, args.json)


def _generate_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--prompts",
        metavar="FILE",
        help="anything that data.train can name (default: data.prompts)",
    )
    parser.add_argument(
        "--out", metavar="FILE", help="the JSONL file to write; it goes with --prompts"
    )


def _run_generate(args: argparse.Namespace) -> None:
    overrides = args.overrides if args.prompts is None else [IGNORE_TRAIN, *args.overrides]
    api.generate(load_config(args.config, overrides), args.prompts, args.out)


def _plan_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add_machine_arguments(parser)
    parser.add_argument(
        "--link-gb-per-s",
        type=float,
        default=LINK_GB_PER_S,
        metavar="GB",
        help="gigabytes a second from one GPU to another, over the slowest link "
        "(default: %(default)g)",
    )
    parser.add_argument(
        "--gpu",
        metavar="NAME",
        help=f"time nothing, and estimate for one of {', '.join(sorted(GPUS))}",
    )
    sizes = {
        "--conversations": "conversations that are yet to be answered",
        "--prompt-tokens": "mean tokens of a conversation's prompts",
        "--response-tokens": "mean tokens of a conversation's responses",
    }
    for name, meaning in sizes.items():
        parser.add_argument(
            name, type=int, metavar="N", help=f"{meaning} (default: from the data, else assumed)"
        )
    parser.add_argument(
        "--on-cpu", action="store_true", help="time even a target of over 1B parameters on a CPU"
    )
    _add_json_flag(parser)


def _run_plan(args: argparse.Namespace) -> None:
    config = load_config(args.config, args.overrides)
    if args.gpu is None:
        print("Timing the work here, after any compiling...", file=sys.stderr)
    with quiet_libraries():
        result = api.plan(
            config,
            args.ranks,
            args.gpu_gib,
            args.link_gb_per_s,
            gpu=args.gpu,
            conversations=args.conversations,
            prompt_tokens=args.prompt_tokens,
            response_tokens=args.response_tokens,
            on_cpu=args.on_cpu,
        )
    if args.json:
        print(json.dumps(result))
    else:
        from ds_dflash.planning.report import show_plan

        show_plan(result, config)


def _eval_arguments(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each field of ``EvalOptions``, which converts and validates the values."""
    for name, field in EvalOptions.model_fields.items():
        explanation = field.description
        if type(field.default) in (int, float, str):
            explanation = f"{explanation} (default: {field.default})"
        parser.add_argument(flag(name), help=explanation, **_eval_flag_options(name))
    _add_json_flag(parser)


def _eval_flag_options(name: str) -> dict[str, Any]:
    """How argparse reads the flag, if it takes anything but a single word."""
    if name in ("template_args", "columns", "image_args"):
        return {"type": _parse_json, "metavar": "JSON"}
    if name in ("trust_remote_code", "no_compile", "shuffle", "fetch_images"):
        return {"action": "store_true", "default": None}
    if name in _EVAL_LISTS:
        return {"action": "extend", "nargs": "+"}
    if name == "mlflow":
        return {"nargs": "?", "const": "", "metavar": "URI"}
    return {}


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"invalid JSON: {error}") from None


def _run_eval(args: argparse.Namespace) -> None:
    options = validate_options({name: getattr(args, name) for name in EvalOptions.model_fields})
    from ds_dflash.evaluation.report_table import show_json, show_tables
    from ds_dflash.evaluation.runner import run_eval
    from ds_dflash.evaluation.server.table import show_server_tables

    tables = show_server_tables if options.endpoint else show_tables
    run_eval(options, show_json if args.json else tables)


def _export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="a folder OUTPUT_DIR/checkpoints/step-N"
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="where the drafter goes")


def _run_export(args: argparse.Namespace) -> None:
    api.export(args.checkpoint, args.out)


def _push_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="an export, such as OUTPUT_DIR/drafter")
    parser.add_argument("repo", metavar="REPO", help="OWNER/NAME, or a NAME under your own account")
    parser.add_argument("--public", action="store_true", help="let anyone download it")


def _run_push(args: argparse.Namespace) -> None:
    address = api.push(args.folder, args.repo, args.public)
    show(f"The drafter is at {address}, which is {'public' if args.public else 'private'}.")


def _sync_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output_dir", metavar="OUTPUT_DIR", help="the run's folder or URL")
    parser.add_argument(
        "overrides", nargs="*", metavar="mlflow.key=value", help="another store or experiment"
    )


def _run_sync(args: argparse.Namespace) -> None:
    store = api.sync(args.output_dir, *args.overrides)
    if is_url(args.output_dir):
        show(f"{args.output_dir} has all that this machine had yet to upload.")
    show(f"MLflow at {store} has all of the run's metrics.")


class Command(NamedTuple):
    """A subcommand: its line in ``--help``, and the functions that add its flags and run it."""

    summary: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], int | None]
    """It may return an exit status."""


COMMANDS = {
    "init": Command(
        "Write a commented starter config for a model, with or without prompts, chats or logs.",
        _init_arguments,
        _run_init,
    ),
    "check": Command(
        "Validate a config and its data; print the split, the memory and the warm-up order.",
        _check_arguments,
        _run_check,
    ),
    "train": Command(
        "Run or resume the whole job. It saves on SIGTERM, and can be a container's first process.",
        _train_arguments,
        _run_train,
    ),
    "prepare": Command(
        "Tokenise and pack the data, and show which tokens are supervised.",
        _prepare_arguments,
        _run_prepare,
    ),
    "generate": Command(
        "Have the target write the responses to a file of prompts or chats.",
        _generate_arguments,
        _run_generate,
    ),
    "plan": Command(
        "Give the hours and memory of the whole job, timed here or estimated for a GPU, "
        "and the best split of the ranks.",
        _plan_arguments,
        _run_plan,
    ),
    "eval": Command(
        "Measure a drafter's accepted length and speed-up, here or on a running server.",
        _eval_arguments,
        _run_eval,
    ),
    "export": Command(
        "Turn a checkpoint into a drafter that engines can serve.", _export_arguments, _run_export
    ),
    "push": Command(
        "Upload a drafter to the Hugging Face Hub, privately unless asked.",
        _push_arguments,
        _run_push,
    ),
    "sync": Command(
        "Send MLflow the metrics of a run that ended while MLflow was out of reach.",
        _sync_arguments,
        _run_sync,
    ),
}


if __name__ == "__main__":
    sys.exit(main())
