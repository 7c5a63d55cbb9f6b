"""Saying what a file or a directory is, when it is not a checkpoint that we read."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection

from tensorquay import errors
from tensorquay.formats.tensorflow import names as tensorflow
from tensorquay.text import listing, quote

_EXPORT = "load it with the library that wrote it, and save its arrays with tensorquay"
_UNPACK = "unpack it first"

_HDF5 = "an HDF5 file, as Keras and h5py write"
_KERAS = "a Keras archive, whose weights are HDF5"
_ONNX = "an ONNX model"
_GGUF = "a GGUF file"
_MSGPACK = "a Flax msgpack file"
_LITE = "a TensorFlow Lite model"

_BY_CONTENT = [
    (rb"(.{512})?\x89HDF\r\n\x1a\n", _HDF5, _EXPORT),
    (rb"GGUF", _GGUF, _EXPORT),
    (rb"....TFL3", _LITE, _EXPORT),
    (rb"PAR1", "a Parquet file", _EXPORT),
    (rb"\x0c\xdb\x3a\x2a", "part of an Orbax (OCDBT) checkpoint", _EXPORT),
    (rb"\x08\x01\x12..{1,3}\x0a", "a SavedModel's graph", "load the directory that holds it"),
    # A small IR version, and then the producer's name, the domain, a model version or the graph.
    (rb"\x08[\x01-\x14](\x12[\x00-\x40][ -~]|[\x1a\x22\x28\x3a])", _ONNX, _EXPORT),
    (rb"\x1f\x8b\x08", "compressed with gzip", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "compressed with Zstandard", _UNPACK),
    (rb"\xfd7zXZ\x00", "compressed with xz", _UNPACK),
    (rb"BZh[1-9]1AY", "compressed with bzip2", _UNPACK),
    (rb"(sys_info\x00|\./@PaxHeader).*ustar", "in the tar format of PyTorch 0.1", _EXPORT),
    (rb".{257}ustar", "a tar archive", _UNPACK),
    (rb"\x80[\x02-\x05][c}\](\x95]", "a plain pickle, and not what torch.save writes", _EXPORT),
    (rb"([\x81-\x8f]|\xde..)[\xa1-\xbf][ -~].*[\xc7-\xc9].{1,4}\x01\x93", _MSGPACK, _EXPORT),
]
_BY_SUFFIX = {
    ".h5": _HDF5,
    ".hdf5": _HDF5,
    ".keras": _KERAS,
    ".onnx": _ONNX,
    ".gguf": _GGUF,
    ".msgpack": _MSGPACK,
    ".tflite": _LITE,
}
_DIRECTORIES = {
    "an Orbax checkpoint": {"_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt", "_sharding"},
    "a Zarr store": {".zarray", ".zgroup", "zarr.json"},
}


def diagnose(uri: str, head: bytes, size: int) -> errors.Error:
    """The error for a file of `size` bytes that starts with `head`, and that no format claims."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if prefix := tensorflow.prefix_of_data_file(uri):
        cause = f"is TensorFlow's data, which cannot be read without {prefix}.index"
    elif not size:
        cause = "is empty, as after a download or a copy that did not start"
    elif text.startswith((b"version https://git-lfs", b"version https://hawser")):
        cause = "is a Git LFS pointer, not the tensors; fetch them with 'git lfs pull'"
    elif text.startswith(b"<") and re.search(rb"<(!doctype html|html|head|body)\b", text):
        title = re.search(rb"<title>([^<]*)", head, re.IGNORECASE)
        about = f" titled {quote(title[1].decode(errors='replace').strip(), 80)}" if title else ""
        cause = f"is an HTML page{about}, such as a failed download saves; download it again"
    elif text.startswith((b"<?xml", b"<error")):
        cause = "is an XML page, such as a failed download saves; download it again"
    elif not head.strip(b"\0"):
        cause = "starts with nothing but zeros, as after a download that did not finish"
    elif size <= 8:
        cause = f"is truncated, or is not a tensor file: it holds only {head!r}"
    elif re.match(rb"\x00\x00[\x02-\x10]\x08", head):
        cause = "starts as a TensorFlow index, but is truncated or has lost its footer"
    else:
        for pattern, what, cure in _BY_CONTENT:
            if re.match(pattern, head, re.DOTALL):
                return _unread(uri, f"is {what}", cure)
        cause = f"is damaged, or is not a tensor file: it starts with {head[:24]!r}"
    return errors.DataLossError(f"{uri} {cause}")


def diagnose_archive(uri: str, members: Collection[str]) -> errors.Error:
    """The error for a zip archive that is neither PyTorch's nor NumPy's."""
    if "model.weights.h5" in members:
        return _unread(uri, f"is {_KERAS}")
    if any(name.endswith(("/archive_format", "/.data/extern_modules")) for name in members):
        return _unread(uri, "is a program from torch.export or torch.package")
    return _unread(uri, f"is a zip archive of other files ({listing(members, 3)})", _UNPACK)


def diagnose_index(uri: str, head: bytes) -> errors.Error | None:
    """The error for JSON that starts with `head`, if it is the index of another format."""
    if b'"weight_map"' in head and b'.weights.h5"' in head:
        return _unread(uri, "is the index of Keras weights in HDF5 files")
    return None


def diagnose_directory(uri: str, names: Collection[str]) -> errors.Error | None:
    """The error for a directory whose files show it to be a checkpoint of another format."""
    for what, marks in _DIRECTORIES.items():
        if not marks.isdisjoint(names):
            return _unread(uri, f"is {what}")
    if any(name.endswith(".distcp") for name in names):
        return _unread(uri, "is a torch.distributed.checkpoint directory")
    return None


def diagnose_files(uri: str, names: Collection[str]) -> errors.Error | None:
    """The error for a directory with nothing to load, if it has a model in another format."""
    for name in names:
        if what := _BY_SUFFIX.get(posixpath.splitext(name)[1].lower()):
            return _unread(uri, f"holds {quote(name)}, {what}")
    return None


def _unread(uri: str, what: str, cure: str = _EXPORT) -> errors.Error:
    return errors.UnimplementedError(f"{uri} {what}, which tensorquay does not read; {cure}")
