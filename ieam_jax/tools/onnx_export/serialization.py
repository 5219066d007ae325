"""Writes an ONNX model, with its weights in a second file if they do not fit in the first."""

from pathlib import Path

import onnx
from onnx import helper, numpy_helper

from ieam_jax.tools.onnx_export.conversion import Model
from ieam_jax.utils import files

_MAX_BYTES = 2**31 - 2**24  # A protobuf message cannot exceed 2 GiB.
_ALIGNMENT = 2**16  # Runtimes can memory-map weights at such offsets, on Windows too.


def remove_model(path: Path) -> None:
    path.unlink(missing_ok=True)
    _get_data_path(path).unlink(missing_ok=True)


def write_model(model: Model, path: Path) -> None:
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    if proto.ByteSize() + sum(x.nbytes for x in model.weights.values()) > _MAX_BYTES:
        proto.graph.initializer.extend(_write_external_data(model, _get_data_path(path)))
    else:
        for name, array in model.weights.items():
            proto.graph.initializer.append(numpy_helper.from_array(array, name))
    with files.atomic_file(path) as partial:
        partial.write_bytes(proto.SerializeToString())


def _get_data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def _write_external_data(model: Model, path: Path) -> list[onnx.TensorProto]:
    """Returns initializers that refer to the file. Only one weight is copied at a time."""
    initializers = []
    with files.atomic_file(path) as partial, partial.open("wb") as file:
        for name, array in model.weights.items():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            location = {"location": path.name, "offset": file.tell(), "length": array.nbytes}
            file.write(array.tobytes())
            initializer = onnx.TensorProto(
                name=name,
                dims=array.shape,
                data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
                data_location=onnx.TensorProto.EXTERNAL,
            )
            for key, value in location.items():
                initializer.external_data.add(key=key, value=str(value))
            initializers.append(initializer)
    return initializers
