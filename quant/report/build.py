"""Measure a saved file against its FP32 model, and put together the report."""

import hashlib
import platform
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import onnxruntime

import kernels_int8
from calib import Batch, Dataset
from quant.devices.profile import Device
from quant.errors import InputError
from quant.export.targets import target_of
from quant.graph.inputs import input_specs
from quant.graph.workspace import Workspace
from quant.inspection.verdict import inspect
from quant.report import cautions, deployment, record, rows, wording
from quant.report.advice import advise
from quant.report.record import Report
from quant.report.rows import LayerNote
from quant.validation import host
from quant.validation.goal import COLLAPSE_DB, Goal
from quant.validation.ranking import study_layers
from quant.validation.samples import run_reference
from quant.validation.sharding import Job, run_devices
from quant.validation.subject import Subject
from quant.validation.tasks import find_task
from quant.validation.tasks.task import Task
from quant.validation.toolchain import run_toolchain
from quant.validation.verdict import conclude
from quant.validation.work import activation_products


@dataclass(frozen=True)
class RunNotes:
    """What only the run that made the file knows."""

    command: str = ""
    recipe: str = ""
    layers: Mapping[str, LayerNote] = field(default_factory=dict)  # by node name
    lines: Sequence[str] = ()  # said in the summary and on the page
    warnings: Sequence[str] = ()
    calibration_range: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # by input
    held_out: bool | None = None  # None where it is not known what the file was calibrated on
    compile_command: str = ""
    delivered: Sequence[str] = ()  # notes on the toolchain's files
    toolchain_python: str | None = None  # given to run the vendor's tool too
    upstream: Mapping[str, Path] = field(default_factory=dict)  # a pipeline's earlier quantized models
    effort: Literal["fast", "brief", "full", "thorough"] = "full"


@dataclass(frozen=True)
class _Effort:
    layer_batches: int
    layer_input_values: int  # in all; one large image says as much about a layer as several small inputs
    damage_passes: float  # of the FP32 model
    timed_batches: int
    timed_seconds: float


_EFFORTS = {
    "fast": _Effort(1, 0, 0, 1, 0.3),
    "brief": _Effort(1, 0, 6, 1, 0.5),
    "full": _Effort(2, 250_000, 24, 1, 0.5),
    "thorough": _Effort(4, 2_000_000, 150, 4, 3.0),
}
_ABOUT_QONNX = (
    "ONNX Runtime has no QONNX ops, so its figures are for a copy with those written out in float. "
    "Run this file in quant.Simulator, or convert it with `quantize`."
)
_BRIEFLY_PROBED_BYTES = 64 << 20  # to measure damage, a larger FP32 model takes longer to load than to run
_SIDE_BY_SIDE_BYTES = 1 << 30  # a larger FP32 model is timed before the quantized one, not in turn with it


@dataclass(frozen=True)
class _OnHost:
    task: Task | None = None
    timing: host.Timing | None = None
    optimized: host.Optimized = host.Optimized((), None)  # noqa: RUF009 (frozen)
    error: str | None = None
    on_prompt: bool = False


def build_report(
    subject: Subject,
    dataset: Dataset | None,
    devices: Sequence[Device],
    goal: Goal,
    workspace: Workspace,
    notes: RunNotes,
    shown_as: Path,
    scheduler: str | None,
) -> Report:
    """Judge the quantized file under each device. `shown_as` is its name once it is in place."""
    if dataset is None and (goal.max_drop is not None or goal.min_snr is not None):
        raise InputError("--max-drop and --min-snr need data to measure accuracy on")
    quantized = subject.ready_for(dataset, workspace)
    effort, fp32 = _EFFORTS[notes.effort], workspace.write(subject.reference)
    files = _file(subject.files[0], shown_as), _file(subject.files[1], subject.reference_path)
    inspections = [inspect(subject.quantized, device, workspace.sessions) for device in devices]
    on_host = _try_on_host(subject, fp32, files[1].bytes, dataset, goal, effort, workspace)

    judged: list[rows.Judged | None] = [None] * len(devices)
    warnings: list[str] = []
    closed_loop = None
    worst, batches, parts, data_is_suspect = 0, [], None, False
    if dataset is not None and on_host.task is not None:
        job = Job(subject.outputs, subject.node_names, devices, goal, on_host.task, notes.upstream)
        runs = run_devices(quantized, fp32, dataset.to_judge, job, workspace, scheduler)
        if growth := runs.devices[0].errors.growth:
            upstream = tuple(path.name for path in notes.upstream.values())
            closed_loop = record.ClosedLoop(growth.steps, growth.state, upstream)
        comparisons = [conclude(runs.baseline, run.errors, goal) for run in runs.devices]
        judged = list(map(rows.Judged, comparisons, runs.devices))
        badness = [(not found.passed, round(found.shortfall, 1)) for found in comparisons]
        worst = badness.index(max(badness))
        warnings += cautions.about_inputs(runs.baseline, notes.calibration_range or subject.input_ranges)
        data_is_suspect = bool(warnings)
        warnings += cautions.about_outputs(comparisons[worst], runs.baseline)
        if not comparisons[worst].passed and notes.effort in ("fast", "brief"):
            effort = _EFFORTS["full"]
        elif notes.effort == "brief" and files[1].bytes > _BRIEFLY_PROBED_BYTES:
            effort = _EFFORTS["fast"]
        batches = _layer_samples(dataset, effort)
        parts = [(part.output, part.slice) for part in comparisons[worst].parts]

    layers = study_layers(
        subject.quantized, subject.reference, batches, devices[worst], workspace, effort.damage_passes, parts
    )
    other_work = activation_products(subject.quantized, batches, workspace)
    results = tuple(
        rows.device_result(inspection, layers, judged[place], other_work, with_blame=place == worst)
        for place, inspection in enumerate(inspections)
    )
    layer_rows = rows.layer_results(layers, inspections[worst], judged[worst], notes.layers)
    if target_of(devices[worst]).is_host_runtime and not on_host.error and not subject.is_qonnx:
        warnings += cautions.about_kernels(layer_rows, on_host.optimized.kernels)
    limits = record.Limits(goal.max_drop, goal.min_snr, COLLAPSE_DB)
    warnings += [
        *cautions.about_losses(results, limits),
        *cautions.about_layers(layer_rows, devices[worst].name),
    ]
    real = None
    if notes.toolchain_python and dataset is not None:
        real = run_toolchain(
            notes.toolchain_python, subject, (quantized, fp32), dataset, devices[0], workspace
        )
        warnings += cautions.about_toolchain(real)
    is_ruined = real is not None and real.snr_db is not None and real.snr_db < COLLAPSE_DB
    passed = not on_host.error and not is_ruined and all(result.passed for result in results)
    report = Report(
        format_version=record.FORMAT_VERSION,
        passed=passed,
        status="fail" if not passed else "unmeasured" if dataset is None else "pass",
        verdict="",
        limits=limits,
        model=files[0],
        reference=files[1],
        size_ratio=files[1].bytes / files[0].bytes,
        data=_data(dataset.to_judge, notes.held_out) if dataset else None,
        host=replace(_host(on_host, workspace), is_target=any(target_of(d).is_host_runtime for d in devices)),
        devices=results,
        layers=record.Layers(devices[worst].name, len(batches), layer_rows, subject.is_qonnx),
        float_ops=rows.float_ops(layer_rows, inspections[worst], notes.layers),
        advice=(),
        warnings=(*warnings, *notes.warnings, *cautions.about_devices(results)),
        notes=(*notes.delivered, *notes.lines, *[_ABOUT_QONNX] * subject.is_qonnx),
        provenance=record.Provenance(notes.command, _versions(), kernels_int8.backend(), notes.recipe),
        interface=tuple(deployment.ports(subject)),
        oldest_onnxruntime=None if subject.is_qonnx else deployment.oldest_onnxruntime(subject.quantized),
        compile_command=notes.compile_command or None,
        toolchain=real,
        task=rows.task_result(shown.comparison) if (shown := judged[worst]) else None,
        closed_loop=closed_loop,
        deployment_notes=tuple(notes.delivered),
        drawn=shown.comparison.changed if shown else (),
    )
    advice = advise(report, {device.name: device for device in devices}, subject.original_names)
    return replace(report, verdict=wording.verdict(report), advice=() if data_is_suspect else tuple(advice))


def _try_on_host(
    subject: Subject,
    fp32: Path,
    fp32_bytes: int,
    dataset: Dataset | None,
    goal: Goal,
    effort: _Effort,
    workspace: Workspace,
) -> _OnHost:
    """Load, run and time both files in plain ONNX Runtime. FP32's outputs also show what it predicts."""
    batches = [_made_up(subject)] if dataset is None else list(islice(dataset, effort.timed_batches))
    session, task = _reference_session(subject, fp32, workspace), None
    try:
        for batch in batches:
            run_reference(session, batch)
    except InputError:
        if dataset is not None:
            raise
        batches = []  # the model does not take the made-up input, so the file is only loaded
    if dataset is not None:
        task = find_task(session, fp32, dataset.to_judge, goal)
    feeds, alone = [batch.feed for batch in batches], None
    if feeds and fp32_bytes > _SIDE_BY_SIDE_BYTES:
        alone, session = host.time_rounds([session], feeds, effort.timed_seconds / 2), None
    try:
        path = subject.for_onnxruntime(workspace)
        quantized, optimized = host.read_back(path, feeds[0] if feeds else None, workspace)
        if not feeds:
            return _OnHost(task, None, optimized)
        rounds = host.time_rounds(
            [session, quantized] if session else [quantized], feeds, effort.timed_seconds
        )
    except InputError as error:
        return _OnHost(task, error=str(error))
    timing = host.timing((rounds if alone is None else alone)[:, 0], rounds[:, -1])
    has_empty_cache = any(not array.size and array.ndim >= 3 for array in feeds[0].values())
    return _OnHost(task, timing, optimized, on_prompt=has_empty_cache)


def _reference_session(subject: Subject, adapted: Path, workspace: Workspace) -> Any:
    """The user's own file, where it loads and takes the same feeds, since that is what the new one replaces.

    Our copy can be much faster: ONNX Runtime neither folds nor prepacks weights that are listed as inputs.
    """
    if subject.interface.frame is None:
        with suppress(InputError):
            return host.plain_session(subject.reference_path, workspace)
    return host.plain_session(adapted, workspace)


def _layer_samples(dataset: Dataset, effort: _Effort) -> list[Batch]:
    batches = list(islice(dataset.unbatched(), effort.layer_batches))
    values = sum(array.size for array in batches[0].feed.values())
    return batches[: max(1, effort.layer_input_values // max(values, 1))]


def _made_up(subject: Subject) -> Batch:
    """An input of ones to run a model on when there is no data. Free lengths are 16, and an empty cache."""
    feed = {}
    for spec in input_specs(subject.quantized):
        free = 0 if re.match("past|cache", spec.name) else 16
        shape = [n if isinstance(n, int) else free if axis else 1 for axis, n in enumerate(spec.shape or ())]
        feed[spec.name] = np.ones(shape, spec.dtype)
    return Batch(feed, ("a made-up input",))


def _data(dataset: Dataset, held_out: bool | None) -> record.Data:
    return record.Data(dataset.source, len(dataset), held_out, dataset.digest())


def _host(found: _OnHost, workspace: Workspace) -> record.Host:
    timing, kernels = found.timing, found.optimized.kernels
    weighted = [(kernel.integer, kernel.weights, kernel.multiply_adds) for kernel in kernels]
    return record.Host(
        processor=host.processor_name(),
        threads=workspace.sessions.cores,
        error=found.error,
        fp32_ms=timing.reference_ms if timing else None,
        quantized_ms=timing.quantized_ms if timing else None,
        speedup=timing.speedup if timing else None,
        timed_on_prompt=found.on_prompt,
        integer_share=rows.integer_share(
            [*weighted, *((integer, 0, work) for integer, work in found.optimized.products)]
        ),
        conversion_time_share=found.optimized.conversion_share,
        float_kernels=tuple(kernel.name for kernel in kernels if not kernel.integer),
    )


def _file(parts: Sequence[Path], shown_as: Path) -> record.ModelFile:
    digest = hashlib.sha256()
    for part in parts:
        with part.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return record.ModelFile(str(shown_as), sum(part.stat().st_size for part in parts), digest.hexdigest())


def _versions() -> dict[str, str]:
    versions = {"quantize-onnx": "not installed"}
    with suppress(metadata.PackageNotFoundError):
        versions["quantize-onnx"] = metadata.version("quantize-onnx")
    libraries = {library.__name__: library.__version__ for library in (onnxruntime, onnx, np)}
    return versions | libraries | {"python": platform.python_version(), "system": platform.platform()}
