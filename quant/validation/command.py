"""`quantize validate`: judge any tool's quantized file against its FP32 model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from calib import DataError, DataOptions, open_dataset
from quant.devices.loading import DEFAULT_DEVICE, device_names, load_device
from quant.devices.profile import Device
from quant.errors import InputError
from quant.files import Staging
from quant.graph.load import input_specs, is_quantized, load
from quant.graph.workspace import Workspace
from quant.report.build import RunNotes, report_on
from quant.report.files import report_paths
from quant.report.record import Report
from quant.shipped import CONFIGS
from quant.validation.goal import Goal
from quant.validation.subject import Subject
from quant.validation.vectors import check_folder
from quant.validation.vectors import save_vectors as write_vectors

DeviceChoice = str | Path | Device


def validate(
    model: str | Path,
    reference: str | Path,
    data: Any = None,
    *,
    devices: DeviceChoice | Sequence[DeviceChoice] = DEFAULT_DEVICE,
    goal: Goal | None = None,
    data_options: DataOptions | None = None,
    report: str | Path | None = None,
    save_vectors: str | Path | None = None,
    threads: int | None = None,
    provider: str | None = None,
    scheduler: str | None = None,
    command: str = "",
) -> Report:
    """Run `model` with each device's arithmetic, compare it with `reference`, and write the report.

    `devices` holds names, TOML files or "all", in a list or joined by commas. `report` is the prefix of the
    JSON and HTML files, which otherwise go beside `model`.
    """
    model, reference, chosen = Path(model), Path(reference), _devices(devices)
    options = data_options or DataOptions()
    if save_vectors is not None:
        if data is None:
            raise InputError("--save-vectors needs --data to take its inputs from")
        check_folder(Path(save_vectors), chosen, data)
    paths = report_paths(model, report)
    inputs = [Path(p) for p in (model, reference, data, options.labels) if isinstance(p, str | Path)]
    with Staging(paths, inputs) as staging, Workspace(threads, provider) as workspace:
        subject = Subject(model, load(model, workspace), reference, load(reference, workspace))
        if is_quantized(subject.reference) and not is_quantized(subject.quantized):
            raise InputError(f"the reference {reference} is quantized and {model} is not: swap them")
        try:
            options = replace(options, presets=options.presets or CONFIGS / "preprocess")
            dataset = None if data is None else open_dataset(data, input_specs(subject.quantized), options)
            notes = RunNotes(command=command, held_out=None, effort="thorough")
            result = report_on(subject, dataset, chosen, goal or Goal(), workspace, notes, model, scheduler)
            if dataset is not None and save_vectors is not None:
                write_vectors(model, dataset, chosen, Path(save_vectors), threads)
        except DataError as error:
            raise InputError(str(error)) from error
        for path, text in zip(paths, (result.to_json(), result.to_html()), strict=True):
            staging.path(path).write_text(text, encoding="utf-8")
        staging.publish()
    return result


def _devices(choice: DeviceChoice | Sequence[DeviceChoice]) -> list[Device]:
    entries: list[DeviceChoice] = []
    for entry in [choice] if isinstance(choice, str | Path | Device) else choice:
        if not isinstance(entry, str) or (entry.endswith(".toml") and Path(entry).is_file()):
            entries.append(entry)
            continue
        for name in filter(None, map(str.strip, entry.split(","))):
            entries += device_names() if name.lower() == "all" else [name]
    devices: list[Device] = []
    for device in map(load_device, entries):
        if device in devices:
            continue
        if device.name in [earlier.name for earlier in devices]:
            raise InputError(f"two different devices are called {device.name}; rename one")
        devices.append(device)
    if not devices:
        raise InputError("--device names no device; `quantize devices` lists them")
    return devices
