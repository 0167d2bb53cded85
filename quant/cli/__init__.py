"""The `quantize` command. The numerical stack is imported only once there is work for it."""

import argparse
import difflib
import os
import shlex
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from quant.api import quantize
from quant.checks import check_arguments, usable_threads
from quant.cli.parsers import SUBCOMMANDS, main_parser
from quant.errors import InputError, as_input_errors
from quant.options import Options

DONE, LIMIT_MISSED, BAD_INPUT = 0, 1, 2


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    name = words[0] if words and words[0] in SUBCOMMANDS else None
    if words and not name and (meant := _mistyped_command(words[0])):
        main_parser().error(f"{words[0]!r} is no file or command; did you mean `quantize {meant}`?")
    arguments = SUBCOMMANDS[name]().parse_args(words[1:]) if name else main_parser().parse_args(words)
    _prepare_process(getattr(arguments, "threads", None))
    try:
        with as_input_errors():
            if name == "validate":
                text, passed = _validate(arguments, shlex.join(["quantize", *words]))
            else:
                text, passed = {None: _quantize, "inspect": _inspect, "devices": _devices}[name](arguments)
        print(text, flush=True)
    except InputError as error:
        print(f"quantize: error: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        print("\n" * sys.stderr.isatty() + "quantize: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # a reader such as `head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + 13
    return DONE if passed else LIMIT_MISSED


def _mistyped_command(word: str) -> str | None:
    if not word.isalpha() or os.path.lexists(word):
        return None
    return next(iter(difflib.get_close_matches(word, [*SUBCOMMANDS, "--help"], cutoff=0.75)), None)


def _prepare_process(threads: int | None) -> None:
    # Leave through the `with` blocks, which remove the scratch files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    # NumPy, SciPy and ONNX Runtime take turns, so none may keep its threads spinning.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    if threads is not None:
        os.environ["OPENBLAS_NUM_THREADS"] = str(usable_threads(threads))


def _quantize(arguments: argparse.Namespace) -> tuple[str, bool]:
    given = vars(arguments)
    if arguments.input_shape is not None:
        given["input_shape"] = dict(arguments.input_shape)
    result = quantize(**given)
    return result.summary, result.passed


def _validate(arguments: argparse.Namespace, command: str) -> tuple[str, bool]:
    from quant.arguments import data_options
    from quant.report.files import report_paths
    from quant.validation.command import validate
    from quant.validation.goal import Goal

    given = {name: value for name, value in vars(arguments).items() if value is not None}
    check_arguments(given)
    sampling = {name: given[name] for name in ("samples", "sampling", "batch_size", "seed") if name in given}
    report = validate(
        arguments.model,
        arguments.reference,
        arguments.data,
        devices=arguments.device,
        goal=Goal(arguments.max_drop, arguments.min_snr, arguments.metric),
        data_options=data_options(given, Options(**sampling)),
        report=arguments.report,
        save_vectors=arguments.save_vectors,
        threads=usable_threads(arguments.threads),
        provider=arguments.provider,
        scheduler=arguments.scheduler,
        command=command,
    )
    return (
        f"{report.summary()}\nReport: {report_paths(Path(arguments.model), arguments.report)[1]}",
        report.passed,
    )


def _inspect(arguments: argparse.Namespace) -> tuple[str, bool]:
    from quant.devices.inspection import inspect

    inspection = inspect(arguments.model, arguments.device)
    return inspection.text(arguments.every_node), inspection.passed


def _devices(arguments: argparse.Namespace) -> tuple[str, bool]:
    from quant.devices.listing import describe

    return describe(arguments.name), True
