"""The `quantize` command. The numerical stack is imported only once there is work for it."""

import difflib
import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from quant.checks import usable_threads
from quant.cli.parsers import SUBCOMMANDS, main_parser
from quant.cli.streams import GuardedStream, guarded_streams
from quant.commands import requests
from quant.errors import InputError, as_input_errors
from quant.printable import printable
from quant.result import InspectResult, Listing, Result
from quant.signals import stopping_on_signals

DONE, LIMIT_MISSED, BAD_INPUT = 0, 1, 2
BROKEN_PIPE = 128 + 13  # as if by SIGPIPE, which Windows lacks
_OBJECTS_PER_COLLECTION = 20_000  # at Python's default, walking the graphs' objects takes 5% of a run

_REQUESTS = {
    "quantize": requests.QuantizeRequest,
    "validate": requests.ValidateRequest,
    "inspect": requests.InspectRequest,
    "devices": requests.DevicesRequest,
}


def main(argv: Sequence[str] | None = None) -> int:
    with guarded_streams() as output:
        try:
            with stopping_on_signals(owns_process=True):
                return _command(list(sys.argv[1:] if argv is None else argv), output)
        except InputError as error:
            print(f"quantize: error: {error}", file=sys.stderr)
            return BAD_INPUT
        except KeyboardInterrupt:
            print("\n" * sys.stderr.isatty() + "quantize: interrupted", file=sys.stderr)
            return 128 + signal.SIGINT


def _command(words: list[str], output: GuardedStream) -> int:
    name = words[0] if words and words[0] in SUBCOMMANDS else None
    if words and not name and (meant := _mistyped_command(words[0])):
        main_parser().error(f"{words[0]!r} is no file or command; did you mean `quantize {meant}`?")
    try:
        arguments = SUBCOMMANDS[name]().parse_args(words[1:]) if name else main_parser().parse_args(words)
    except SystemExit:  # after --help, or a usage error
        if code := _printing_code(output, wrote_files=False):
            return code
        raise
    if name == "record":
        return _record(arguments.output, arguments.command)
    _prepare_process(getattr(arguments, "threads", None))
    with as_input_errors():
        result = _run(name or "quantize", vars(arguments))
    print(printable(result.summary))
    code = _printing_code(output, wrote_files=isinstance(result, Result))
    return code if result.passed else LIMIT_MISSED


def _record(folder: str, command: list[str]) -> int:
    """Standard output and the exit code are the script's own."""
    from quant.commands.record import run

    code, summary = run(folder, command[1:] if command[0] == "--" else command)
    print(printable(summary), file=sys.stderr)
    return code


def _printing_code(output: GuardedStream, wrote_files: bool) -> int:
    """The exit code for how printing went. Lost text is an error only where it was the whole result."""
    output.flush()
    if output.error is None:
        return DONE
    if isinstance(output.error, BrokenPipeError):  # a reader such as `head` has seen enough
        return BROKEN_PIPE
    fault = f"cannot write to standard output: {output.error.strerror}"
    if not wrote_files:
        raise InputError(fault)
    print(f"quantize: warning: {fault}; the files were written", file=sys.stderr)
    return DONE


def _mistyped_command(word: str) -> str | None:
    if not word.isalpha() or os.path.lexists(word):
        return None
    return next(iter(difflib.get_close_matches(word, [*SUBCOMMANDS, "--help"], cutoff=0.75)), None)


def _prepare_process(threads: int | None) -> None:
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    # NumPy, SciPy and ONNX Runtime take turns, so none may keep its threads spinning.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    if threads is not None:
        os.environ["OPENBLAS_NUM_THREADS"] = str(usable_threads(threads))


def _run(name: str, flags: dict[str, Any]) -> Result | InspectResult | Listing:
    if flags.get("input_shape"):
        flags["input_shape"] = dict(flags["input_shape"])
    request = _REQUESTS[name](**flags)
    result: Result | InspectResult | Listing = importlib.import_module(f"quant.commands.{name}").run(request)
    return result
