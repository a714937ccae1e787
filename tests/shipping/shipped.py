"""What the tests of files and of ONNX share."""

import json
import struct

import onnx
import onnxruntime
import torch

import eagertrace as et


def reloaded(graph, folder):
    graph.save(folder / "saved.graph")
    return et.load(folder / "saved.graph")


def exported(graph, folder, **options):
    """A function that runs the graph in ONNX Runtime, on tensors in the order of its inputs."""
    path = folder / "model.onnx"
    graph.to_onnx(path, **options)
    onnx.checker.check_model(path, full_check=True)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, settings)

    def run(*tensors):
        feed = {
            i.name: t.detach().numpy() for i, t in zip(session.get_inputs(), tensors, strict=True)
        }
        return [torch.as_tensor(result) for result in session.run(None, feed)]

    run.session = session
    return run


def plans(graph):
    """The programs that have been compiled for a loaded graph, or one with named sizes."""
    return [entry for entry in graph.session.whole.cache.entries if entry.replay.compiled]


def read_file(path):
    """A file's graph, the rest of its header, and its tensors' bytes."""
    content = path.read_bytes()
    (length,) = struct.unpack("<Q", content[:8])
    header = json.loads(content[8 : 8 + length])
    return json.loads(header.pop("__metadata__")["eagertrace"]), header, content[8 + length :]


def write_file(path, document, header, data):
    text = document if isinstance(document, str) else json.dumps(document)
    encoded = json.dumps({"__metadata__": {"eagertrace": text}, **header}).encode()
    path.write_bytes(struct.pack("<Q", len(encoded)) + encoded + data)
    return path
