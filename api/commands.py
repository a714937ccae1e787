"""What the command line does with a saved graph, and with the cache of compiled code."""

from __future__ import annotations

import collections
import re
import statistics
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eagertrace.graph.codegen.llvm import disk_cache
from eagertrace.graph.formats.files import output_names, replacing
from eagertrace.graph.ir.nodes import Value
from eagertrace.graph.ir.printer import amount, printable
from eagertrace.graph.ir.types import TensorType
from eagertrace.tracing.graph import Graph, load

SUFFIXES = (".npy", ".npz", ".safetensors")
WARM_CALLS = 4  # Enough for the graph to be recorded and compiled.


def show(path: str) -> None:
    graph = load(path)
    weights = {id(value.data): value.data for value in graph.constants}.values()
    size = sum(tensor.nbytes for tensor in weights if isinstance(tensor, Tensor))
    print(graph)
    print(f"\n# {len(graph.nodes)} nodes, and {len(weights)} tensors of {size / 1e6:.1f} MB in all")


def run(path: str, inputs: Sequence[str], output: str | None) -> None:
    if output is not None and Path(output).suffix not in SUFFIXES:
        raise ValueError(f"{output} must end in {', '.join(SUFFIXES)}.")
    _refuse_overwriting(path, output)
    graph = load(path)
    feed = _feed(graph, inputs)
    with torch.no_grad():
        outputs = graph.session.run_whole(feed)
    results: dict[str, Tensor] = {}
    for name, result in zip(output_names(graph), outputs):
        while name in results:
            name += "_"
        if result is not None:
            results[name] = torch.as_tensor(result).detach()
    if output is not None:
        _write(output, results)
    for name, result in results.items():
        print(f"{printable(name)}: {TensorType.of(result)}")
        if output is None:
            print(result)


def measure(path: str, inputs: Sequence[str], sizes: Sequence[str], seconds: float) -> None:
    graph = load(path).optimize()
    feed = _feed(graph, inputs, _sizes(graph, sizes))
    times: list[float] = []
    with torch.no_grad():
        for _ in range(WARM_CALLS):
            graph.session.run_whole(feed)
        end = time.perf_counter() + seconds
        while len(times) < 3 or time.perf_counter() < end:
            start = time.perf_counter()
            graph.session.run_whole(feed)
            times.append(1e3 * (time.perf_counter() - start))
    print(
        f"median {statistics.median(times):.4g} ms, best {min(times):.4g} ms, "
        f"in {len(times)} calls on {torch.get_num_threads()} threads"
    )


def convert(path: str, output: str, keep_checks: bool) -> None:
    _refuse_overwriting(path, output)
    load(path).to_onnx(output, keep_checks=keep_checks)


def cache(clear: bool) -> None:
    folder = disk_cache.folder()
    if folder is None:
        print("There is no cache. To have one, let EAGERTRACE_CACHE name a folder.")
        return
    disk = disk_cache.DiskCache(folder)
    if clear:
        disk.clear()
    sizes = disk.sizes()
    used, most = sum(sizes) / 2**20, disk_cache.MOST_BYTES / 2**20
    print(f"{printable(str(folder))}: {amount(len(sizes), 'file')}, {used:.1f} of {most:.0f} MiB")
    if reason := disk_cache.why_unusable(folder):
        print(f"It is not used, because {reason}.")


def _refuse_overwriting(path: str, output: str | None) -> None:
    if output is not None and Path(output).exists() and Path(output).samefile(path):
        raise ValueError(f"{output} is the graph itself. Write to another file.")


def _sizes(graph: Graph, settings: Sequence[str]) -> dict[Any, int]:
    """The value of each named size, which is 1 unless it is set."""
    known = sorted({name for value in graph.inputs for name in value.type.names if name})
    sizes: dict[Any, int] = collections.defaultdict(lambda: 1)
    for setting in settings:
        name, _, number = setting.rpartition("=")
        if name not in known or not number.isdecimal() or int(number) < 1:
            names = ", ".join(known) or "none"
            raise ValueError(f"--size takes NAME=NUMBER, not {setting!r}. The names: {names}.")
        sizes[name] = int(number)
    return sizes


def _feed(graph: Graph, specs: Sequence[str], sizes: Any = None) -> dict[str, Any]:
    """The inputs from files. Given `sizes`, it makes up those that no file has."""
    inputs = {value.name: value for value in graph.inputs}
    given: dict[str, Tensor] = {}
    unnamed = []
    for spec in specs:
        name, _, path = ("", "", spec) if Path(spec).exists() else spec.partition("=")
        arrays = _read(path or spec)
        if name and path:
            if name not in arrays and len(arrays) != 1:
                raise ValueError(f"{path} holds {len(arrays)} arrays, and none is {name!r}.")
            arrays = {name: arrays[name] if name in arrays else arrays.popitem()[1]}
        for key, tensor in arrays.items():
            if key is None or (key not in inputs and re.fullmatch(r"arr_\d+", key)):
                unnamed.append(tensor)  # `np.savez` numbers arrays that have no name.
            elif key not in inputs:
                raise ValueError(f"There is no input {key!r}. The inputs: {', '.join(inputs)}.")
            elif given.setdefault(key, tensor) is not tensor:
                raise ValueError(f"The input {key!r} is given twice.")
    free = [name for name, value in inputs.items() if name not in given and not value.is_number]
    if len(unnamed) > len(free):
        raise ValueError(f"Too many arrays are given. The inputs: {', '.join(inputs)}.")
    given.update(zip(free, unnamed))
    feed = {name: _fitted(inputs[name], tensor) for name, tensor in given.items()}
    for name, value in inputs.items():
        if name in feed or value.default is not None:
            continue
        if sizes is None or value.dtype is None or value.shape is None:
            raise ValueError(f"The input {name!r}, {value.type}, is not given.")
        for other, tensor in given.items():
            sizes.update(each for each in zip(inputs[other].type.names, tensor.shape) if each[0])
        shape = [size if isinstance(size, int) else sizes[size] for size in value.type.sizes]
        make = torch.randn if value.dtype.is_floating_point else torch.ones
        feed[name] = make(shape).to(value.dtype)
    return feed


def _fitted(value: Value, tensor: Tensor) -> Any:
    """NumPy's default widths seldom are a model's. Floats are rounded, and integers must fit."""
    if value.is_number:
        if tensor.numel() != 1:
            raise ValueError(f"{value.name!r} is one number, not {TensorType.of(tensor)}.")
        return tensor.item()
    wanted = value.dtype or tensor.dtype
    if wanted is tensor.dtype or tensor.is_complex() or wanted.is_complex:
        return tensor
    if wanted.is_floating_point != tensor.is_floating_point():
        return tensor  # The graph says what it takes.
    converted = tensor.to(wanted)
    if wanted.is_floating_point:
        fits = torch.equal(converted.double().isinf(), tensor.double().isinf())
    else:
        fits = torch.equal(converted.double(), tensor.double())
    if not fits:
        raise ValueError(f"{value.name!r} must be {value.type}, which cannot hold these values.")
    return converted


def _read(path: str) -> dict[Any, Tensor]:
    """The arrays of a file, whose kind its first bytes tell. One without a name is under None."""
    import safetensors.torch

    if Path(path).exists() and not Path(path).is_file():
        raise ValueError(f"{path} is not a regular file.")
    with open(path, "rb") as file:
        start = file.read(9)
    try:
        if start.startswith(b"\x93NUMPY"):
            return {None: _tensor(np.load(path, mmap_mode="r", allow_pickle=False))}
        if start.startswith(b"PK"):
            with np.load(path, allow_pickle=False) as archive:
                return {name: _tensor(archive[name]) for name in archive}
        if start[8:] == b"{":
            return {name: x.clone() for name, x in safetensors.torch.load_file(path).items()}
    except (
        ValueError,
        TypeError,
        EOFError,
        zipfile.BadZipFile,
        safetensors.SafetensorError,
    ) as error:
        is_pickled = "allow_pickle" in str(error) or "Python objects" in str(error)
        cause = "it holds pickled objects, which are never loaded" if is_pickled else error
        raise ValueError(f"{path} cannot be read: {cause}") from None
    raise ValueError(f"{path} is not a .npy, .npz or safetensors file.")


def _tensor(array: Any) -> Tensor:
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biufc":
        raise ValueError("it holds something other than arrays of numbers")
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))


def _write(path: str, results: dict[str, Tensor]) -> None:
    import safetensors.torch

    suffix = Path(path).suffix
    if suffix == ".npy" and len(results) != 1:
        raise ValueError(f"The graph has {len(results)} results. Write them to a .npz file.")
    dense = {name: x.clone(memory_format=torch.contiguous_format) for name, x in results.items()}
    with replacing(path) as draft:
        if suffix == ".safetensors":
            safetensors.torch.save_file(dense, draft)
            return
        # NumPy has no bfloat16.
        arrays = {
            k: (x.float() if x.dtype is torch.bfloat16 else x).numpy() for k, x in dense.items()
        }
        if suffix == ".npy":
            with draft.open("wb") as file:
                np.save(file, arrays.popitem()[1])
            return
        with zipfile.ZipFile(draft, "w") as archive:  # np.savez would take some names for options.
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
