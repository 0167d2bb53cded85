"""A scratch folder for weights and trial models, and the ONNX Runtime sessions that run them."""

import itertools
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from quant.errors import InputError
from quant.files import Scratch

# A tensor of this many bytes or more lives in a file of its own.
LARGE_TENSOR = 16 << 10
# Past this many bytes of weights, a session must not keep a second, repacked copy of them.
_LARGE_MODEL = 1 << 30
_SLOW_FUSIONS = ["SkipLayerNormFusion"]  # slower on a CPU than the two ops that it replaces


@contextmanager
def runtime_errors(context: str) -> Iterator[None]:
    """Turn a refusal by ONNX Runtime into an InputError. Its error classes share no base."""
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith("onnxruntime") and type(error) is not RuntimeError:
            raise
        noise = r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:|\S+\.(cc|h):\d+ .*?\) "
        raise InputError(f"{context}: {' '.join(re.sub(noise, '', str(error)).split())}") from error


def source_of(model: ir.Model) -> str:
    """What to call a model in a message: the file it came from."""
    return str(model.graph.meta.get("source", "the model"))


class Workspace(Scratch):
    """The scratch folder, threads and provider of one run."""

    def __init__(self, threads: int | None = None, provider: str | None = None) -> None:
        if provider is not None and provider not in ort.get_available_providers():
            installed = ", ".join(ort.get_available_providers())
            raise InputError(f"provider {provider} is not installed; ONNX Runtime has {installed}")
        self.threads = threads
        self.provider = provider
        self._serial = itertools.count()
        super().__init__()

    def new_file(self, suffix: str) -> Path:
        """An unused path in the scratch folder."""
        return self.folder / f"{next(self._serial)}{suffix}"

    def store(self, array: np.ndarray, name: str) -> ir.TensorProtocol:
        """A tensor for an initializer. A large one is written to the scratch folder."""
        return self._adopt(ir.tensor(np.asarray(array, order="C"), name=name))

    def write(self, model: ir.Model, extra_outputs: Iterable[str] = ()) -> Path:
        """Save the graph beside its weights, with the named tensors as further outputs."""
        for graph in model.graphs():
            for value in graph.initializers.values():
                if value.const_value is not None:
                    value.const_value = self._adopt(value.const_value)
        path = self.new_file(".onnx")
        path.write_bytes(_with_outputs(ir.to_proto(model), extra_outputs))
        return path

    def session(
        self,
        model: ir.Model | Path,
        extra_outputs: Iterable[str] = (),
        *,
        optimize: bool = True,
        config: Mapping[str, str] = {},
    ) -> ort.InferenceSession:
        """A session on this workspace's provider and threads. `config` holds session entries.

        Without `optimize` the graph runs as written, and the session is quick to make.
        """
        source: Path | bytes
        extra_outputs = list(extra_outputs)
        if isinstance(model, ir.Model):
            label, source = source_of(model), self.write(model, extra_outputs)
            size = _weight_bytes(model)
        else:
            label, source, size = str(model), model, _file_bytes(model)
            if extra_outputs:
                source = _with_outputs(onnx.load(model, "protobuf", load_external_data=False), extra_outputs)
                config = {"session.model_external_initializers_file_folder_path": str(model.parent), **config}
        options = self._options(optimize, size > _LARGE_MODEL, config)
        providers = dict.fromkeys([self.provider or "CPUExecutionProvider", "CPUExecutionProvider"])
        with runtime_errors(f"ONNX Runtime cannot load {label}"):
            return ort.InferenceSession(
                source, options, list(providers), enable_fallback=False, disabled_optimizers=_SLOW_FUSIONS
            )

    def _options(self, optimize: bool, large: bool, config: Mapping[str, str]) -> ort.SessionOptions:
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = self.threads or 0
        options.enable_cpu_mem_arena = False
        options.enable_mem_pattern = False
        entries = {"session.intra_op.allow_spinning": "0"}
        if large or not optimize:
            levels = ort.GraphOptimizationLevel
            # The highest level copies convolution weights into a blocked layout.
            options.graph_optimization_level = (
                levels.ORT_ENABLE_EXTENDED if optimize else levels.ORT_DISABLE_ALL
            )
            entries["session.disable_prepacking"] = "1"
        for key, entry in {**entries, **config}.items():
            options.add_session_config_entry(key, entry)
        return options

    def _adopt(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """The same tensor, moved to the scratch folder if it is large or lies in another folder."""
        if isinstance(tensor, ir.ExternalTensor):
            if Path(tensor.base_dir) == self.folder:
                return tensor
        elif tensor.dtype.is_string() or tensor.nbytes < LARGE_TENSOR:
            return tensor
        path = self.new_file(".weight")
        if shutil.disk_usage(self.folder).free < tensor.nbytes:
            raise InputError(f"no space left for scratch files in {self.folder.parent}; set TMPDIR")
        with path.open("wb") as file:
            tensor.tofile(file)  # type: ignore[attr-defined]
        shape = ir.Shape(tensor.shape.numpy())
        return ir.ExternalTensor(
            path.name,
            0,
            tensor.nbytes,
            tensor.dtype,
            shape=shape,
            name=tensor.name or "",
            base_dir=self.folder,
        )


def _with_outputs(proto: onnx.ModelProto, names: Iterable[str]) -> bytes:
    present = {output.name for output in proto.graph.output}
    described = {info.name: info for info in (*proto.graph.value_info, *proto.graph.input)}
    for name in dict.fromkeys(names):
        if name not in present:
            proto.graph.output.append(described.get(name) or onnx.ValueInfoProto(name=name))
    return proto.SerializeToString()


def _weight_bytes(model: ir.Model) -> int:
    weights = (tensor for graph in model.graphs() for tensor in graph.initializers.tensors())
    return sum(tensor.nbytes for tensor in weights if not tensor.dtype.is_string())


def _file_bytes(path: Path) -> int:
    """The size of a model file with its external weights. Only a small file can be mostly external."""
    size = path.stat().st_size
    return size if size > 32 << 20 else max(size, _weight_bytes(ir.load(path, "protobuf")))
