"""A scratch folder for weights and trial models, and the ONNX Runtime sessions that run them."""

import copy
import itertools
import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from quant.errors import InputError
from quant.files import Scratch
from quant.graph.map_types import restore_map_types
from quant.graph.randomness import fix_draws, has_noise
from quant.graph.sessions import LARGE, LEAN, LITERAL, UNOPTIMIZED, Sessions, Style

# A tensor of this many bytes or more lives in a file of its own.
LARGE_TENSOR = 16 << 10
# Past this many bytes of weights, a session must not keep a second, repacked copy of them.
_LARGE_MODEL = 1 << 30


def source_of(model: ir.Model) -> str:
    """What to call a model in a message: the file it came from."""
    return str(model.graph.meta.get("source", "the model"))


class Workspace(Scratch):
    """The scratch folder and the ONNX Runtime settings of one run."""

    def __init__(self, sessions: Sessions | None = None) -> None:
        self.sessions = sessions or Sessions()
        self._serial = itertools.count()
        super().__init__()

    def new_file(self, suffix: str) -> Path:
        """An unused path in the scratch folder."""
        return self.folder / f"{next(self._serial)}{suffix}"

    def store(self, array: np.ndarray, name: str) -> ir.TensorProtocol:
        """A tensor for an initializer. A large one is written to the scratch folder."""
        return self._adopt(ir.tensor(np.asarray(array, order="C"), name=name))

    def write(self, model: ir.Model, extra_outputs: Iterable[str] = ()) -> Path:
        """Save the graph beside its weights, with the named tensors as further outputs and no randomness."""
        for graph in model.graphs():
            for value in graph.initializers.values():
                if value.const_value is not None:
                    value.const_value = self._adopt(value.const_value)
        path = self.new_file(".onnx")
        proto = ir.to_proto(model)
        restore_map_types(proto)
        if has_noise(model):
            fix_draws(proto.graph)
        path.write_bytes(_with_outputs(proto, extra_outputs))
        return path

    @property
    def threads(self) -> int | None:
        return self.sessions.threads

    def shared_by(self, callers: int) -> "Workspace":
        """The same folder, with sessions that each take a share of the cores."""
        other = copy.copy(self)
        other.sessions = self.sessions.shared_by(callers)
        return other

    def session(
        self, model: ir.Model, extra_outputs: Iterable[str] = (), style: Style = LEAN
    ) -> ort.InferenceSession:
        """A session for a model in memory, with the named tensors as further outputs."""
        style = _for_size(style, weight_bytes(model))
        return self.sessions.open(self.write(model, extra_outputs), source_of(model), style)

    def open(self, path: Path) -> ort.InferenceSession:
        """A session for a saved reference model, which may have been trained with Q and DQ nodes."""
        return self.sessions.open(path, str(path), _for_size(LITERAL, _file_bytes(path)))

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
        extent = path.name, 0, tensor.nbytes
        return ir.ExternalTensor(
            *extent, tensor.dtype, shape=shape, name=tensor.name or "", base_dir=self.folder
        )


def _for_size(style: Style, size: int) -> Style:
    is_large = size > _LARGE_MODEL and style is not UNOPTIMIZED
    return style.plus(LARGE.entries, **LARGE.options) if is_large else style


def _with_outputs(proto: onnx.ModelProto, names: Iterable[str]) -> bytes:
    present = {output.name for output in proto.graph.output}
    described = {info.name: info for info in (*proto.graph.value_info, *proto.graph.input)}
    for name in dict.fromkeys(names):
        if name not in present:
            proto.graph.output.append(described.get(name) or onnx.ValueInfoProto(name=name))
    return proto.SerializeToString()


def weight_bytes(model: ir.Model) -> int:
    weights = (tensor for graph in model.graphs() for tensor in graph.initializers.tensors())
    return sum(tensor.nbytes for tensor in weights if not tensor.dtype.is_string())


def _file_bytes(path: Path) -> int:
    """The size of a model file with its external weights. Only a small file can be mostly external."""
    size = path.stat().st_size
    if size > 32 << 20:
        return size
    tensors = onnx.load(path, "protobuf", load_external_data=False).graph.initializer
    return max(size, sum(ir.serde.deserialize_tensor(t).nbytes for t in tensors if t.external_data))
