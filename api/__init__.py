"""Record PyTorch code, optimise it and replay it as native code."""

import gc
import importlib
import sys

from eagertrace.graph.runtime import threads  # noqa: F401 - it has to notice every later fork.

# Each part loads when it is first used. `__init__.pyi` has the same names for type checkers.
_PACKAGES = ["ops", "quantize"]
_NAMES = {
    "eager.averages": "MovingAverage",
    "eager.data": "constant variable",
    "eager.names": "name_of scope",
    "eager.slots": "Slots create_slot create_zeros_slot",
    "graph.formats.files": "FormatError",
    "tracing.graph": "Graph load",
    "graph.ir.nodes": "Node Value",
    "graph.passes.pipeline": "PASSES",
    "graph.passes.rules": "Skip rule",
    "ops.checks": "CheckFailed",
    "ops.warning": "TraceWarning",
    "tracing.compare": "compare",
    "tracing.decorator": "capture trace",
    "tracing.explain": "TraceError",
    "tracing.traced": "explain stats",
    "tracing.cache": "disabled",
}
_HOMES = {name: f"eagertrace.{home}" for home, names in _NAMES.items() for name in names.split()}
__all__ = sorted([*_PACKAGES, *_HOMES])


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'eagertrace' has no attribute {name!r}")
    # One full collection among torch's objects takes as long as the whole import. The collector's
    # switch is left to the threads that record.
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        importlib.import_module(_HOMES.get(name, f"eagertrace.{name}"))
    finally:
        if thresholds[0]:
            gc.set_threshold(*thresholds)
    # Binding all that came along spares a traced function from doing so in its first call.
    for each, home in _HOMES.items():
        if hasattr(sys.modules.get(home), each):
            globals()[each] = getattr(sys.modules[home], each)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
