"""Write the two pages that are made from the code: `python docs/generate.py`."""

import inspect
import itertools
import re
from pathlib import Path

import eagertrace as et
from eagertrace.graph.codegen.cpu import templates  # noqa: F401 - registers the templates.
from eagertrace.graph.codegen.kernel import TEMPLATES
from eagertrace.ops.registry import POINTWISE, REGISTRY, VIEW
from eagertrace.tracing.traced import Traced

NOTICE = "`python docs/generate.py` writes this page from the code."
GRAPH = "placeholder constant nodes count run optimize namespace show changes profile save to_onnx"
# Each topic, its page, and its names. Those in brackets are the members of the name before them.
TOPICS = {
    "Tracing": ("replay.md", "trace stats explain disabled compare TraceWarning TraceError"),
    "Graphs": ("graphs.md", f"capture Graph({GRAPH}) Node Value CheckFailed"),
    "Passes": ("graphs.md#passes", "PASSES(adding without only) rule Skip"),
    "Files": ("shipping.md", "load FormatError"),
    "Ops": ("ops.md", "ops ops.define ops.Op(scalar exports)"),
    "State": (
        "training.md",
        "constant variable name_of scope create_slot create_zeros_slot "
        "Slots(get zeros state_dict load_state_dict) "
        "MovingAverage(update average applied state_dict load_state_dict)",
    ),
    "Quantization": (
        "quantization.md",
        " ".join(f"quantize.{name}" for name in et.quantize.__all__),
    ),
}
NEVER_CALLED = et.Node, et.Value, et.ops.Op, et.quantize.Prepared, et.quantize.Report


def call(name, item):
    """How it is called, without annotations."""
    if not callable(item) or item in NEVER_CALLED:
        return name
    if isinstance(item, type) and issubclass(item, Exception):
        return name
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(item).parameters.values()
        if parameter.name != "self"
    ]
    return name + str(inspect.Signature(parameters)).replace(repr(et.PASSES), "PASSES")


def summary(item):
    return " ".join(inspect.getdoc(item).split("\n\n")[0].split()).replace("|", "\\|")


def row(name, item):
    return f"| `{call(name, item)}` | {summary(item)} |"


def reference():
    lines = ["# Reference", "", f"Every public name of `import eagertrace as et`. {NOTICE}"]
    lines.append("`help()` gives each one's whole text.")
    for topic, (page, names) in TOPICS.items():
        lines += ["", f"## [{topic}]({page})", "", "| Name | Meaning |", "| --- | --- |"]
        for name, members in re.findall(r"([\w.]+)(?:\((.*?)\))?", names):
            item = et
            for part in name.split("."):
                item = getattr(item, part)
            lines.append(row(f"et.{name}", item))
            lines += [row(f"{name}.{each}", getattr(item, each)) for each in members.split()]
            if item is et.trace:
                members = "stats", "graph", "captured", "explain"
                lines += [row(f"traced.{each}", getattr(Traced, each)) for each in members]
    lines += ["", "## Environment variables", "", "| Name | Meaning |", "| --- | --- |"]
    lines.append("| `EAGERTRACE_CACHE=FOLDER` | Holds [compiled code](cache.md). Empty: none. |")
    lines.append("| `EAGERTRACE_DISABLE=1` | Every traced function runs eagerly. |")
    lines.append("| `EAGERTRACE_ISA=avx2` | Native code uses a narrower instruction set. |")
    stages = "[the compiler's stages](internals/architecture.md#printing-the-stages)"
    lines.append(f"| `EAGERTRACE_PRINT=all` | Prints {stages}. |")
    return lines


def op_table():
    def family(op):
        return op.kernel.__module__

    lines = ["# Table of ops", "", f"The declared ops of `eagertrace.ops`. {NOTICE}", ""]
    lines += [
        "*Native* says how the CPU back end takes an op: as a formula that fuses into loops, by a",
        "kernel template, or as a view, which needs no code. [Ops](ops.md) explains the rest.",
    ]
    declared = [op for op in REGISTRY.values() if family(op).startswith("eagertrace.")]
    for module, ops in itertools.groupby(sorted(declared, key=family), family):
        lines += ["", f"## {module.rpartition('.')[2].capitalize()}", ""]
        lines += ["| Op | Meaning | Native | ONNX |", "| --- | --- | --- | --- |"]
        for op in ops:
            ways = {"template": op in TEMPLATES, "formula": op.formula, "view": op.kind is VIEW}
            native = next((way for way, applies in ways.items() if applies), "")
            exports = op.onnx or (op.kind is POINTWISE and op.formula)
            lines.append(f"{row(op.name, op)} {native} | {'yes' if exports else ''} |")
    return lines


PAGES = {"reference.md": reference, "op-table.md": op_table}

if __name__ == "__main__":
    for name, write in PAGES.items():
        Path(__file__).with_name(name).write_text("\n".join(write()) + "\n", encoding="utf-8")
