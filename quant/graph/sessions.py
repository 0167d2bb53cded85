"""The one place where ONNX Runtime sessions are opened."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnxruntime as ort

from quant.errors import InputError

CPU = "CPUExecutionProvider"
_LEVELS = ort.GraphOptimizationLevel


@dataclass(frozen=True)
class Style:
    """How a session differs from ONNX Runtime's defaults."""

    options: Mapping[str, object] = field(default_factory=dict)  # attributes of SessionOptions
    entries: Mapping[str, str] = field(default_factory=dict)  # session config entries, without `session.`
    skipped_fusions: tuple[str, ...] = ()

    def plus(self, entries: Mapping[str, str] = {}, **options: object) -> "Style":
        return Style({**self.options, **options}, {**self.entries, **entries}, self.skipped_fusions)


# What a user gets, except that the threads stop spinning between runs, where they would slow NumPy down.
DEFAULT = Style(entries={"force_spinning_stop": "1"})
# For many sessions that are alive at once: no memory is kept between runs. The fusion is slow on a CPU.
LEAN = Style(
    {"enable_cpu_mem_arena": False, "enable_mem_pattern": False},
    {"intra_op.allow_spinning": "0"},
    ("SkipLayerNormFusion",),
)
# Q and DQ run as written, so the result does not depend on the host's integer kernels.
LITERAL = LEAN.plus({"disable_quant_qdq": "1", "disable_double_qdq_remover": "1"})
# Keeps no second copy of the weights, as prepacking and the highest level's blocked layout would.
LARGE = LEAN.plus({"disable_prepacking": "1"}, graph_optimization_level=_LEVELS.ORT_ENABLE_EXTENDED)
# Runs the graph as written, and is quick to open.
UNOPTIMIZED = LARGE.plus(graph_optimization_level=_LEVELS.ORT_DISABLE_ALL)


@dataclass(frozen=True)
class Sessions:
    """The user's settings for ONNX Runtime. They travel to a cluster's workers."""

    threads: int | None = None
    provider: str = CPU
    custom_ops: tuple[str, ...] = ()  # the paths of libraries

    def __post_init__(self) -> None:
        if self.provider not in (installed := ort.get_available_providers()):
            raise InputError(
                f"provider {self.provider} is not installed; ONNX Runtime has {', '.join(installed)}"
            )

    @property
    def cores(self) -> int:
        """How many threads may work at once."""
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return self.threads or usable or 1

    def shared_by(self, callers: int) -> "Sessions":
        """For calls that run side by side, which scales better than threads within a thin model's ops."""
        return replace(self, threads=max(self.cores // callers, 1)) if callers > 1 else self

    def open(self, source: Path | bytes, label: str = "it", style: Style = DEFAULT) -> ort.InferenceSession:
        """`label` names the model in the InputError that is raised if the runtime refuses it."""
        options = ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, self.threads or 0
        for name, value in style.options.items():
            setattr(options, name, value)
        for key, entry in style.entries.items():
            options.add_session_config_entry(f"session.{key}", entry)
        for library in self.custom_ops:
            with runtime_errors(f"--custom-ops {library}: ONNX Runtime cannot load it"):
                options.register_custom_ops_library(library)
        providers, skipped = list(dict.fromkeys([self.provider, CPU])), list(style.skipped_fusions)
        with runtime_errors(f"ONNX Runtime cannot load {label}"):
            return ort.InferenceSession(
                source, options, providers, enable_fallback=False, disabled_optimizers=skipped
            )


@contextmanager
def runtime_errors(context: str) -> Iterator[None]:
    """Turn a refusal by ONNX Runtime into an InputError. Its error classes share no base."""
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith("onnxruntime") and type(error) is not RuntimeError:
            raise
        noise = r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:|\S+\.(cc|h):\d+ .*?\) "
        cause = " ".join(re.sub(noise, "", str(error)).split())
        hint = "; if it is a custom op, give its library with --custom-ops" * ("not a registered" in cause)
        raise InputError(f"{context}: {cause}{hint}") from error
