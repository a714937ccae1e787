"""How much error each layer adds, so that one can tell which to leave in float."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from eagertrace.graph.ir.printer import printable
from eagertrace.graph.progress import counted, working
from eagertrace.ops.containers import tensors_in
from eagertrace.quantize.model_calls import ModelCall
from eagertrace.quantize.prepared import Prepared, expect_prepared, expect_seen
from eagertrace.quantize.simulation import Quantizing, Simulation, Site


class Report(dict[str, float]):
    """By layer, worst first: the error of the model's result if that layer alone is quantized.

    An error is the norm of the difference from float, over the norm of the float result.
    """

    total = 0.0  # The error with all of them quantized.

    def __repr__(self) -> str:
        rows = [(printable(name), error) for name, error in self.items()]
        rows.append(("all together", self.total))
        width = max(len(name) for name, _ in rows)
        lines = [f"{name:{width}}  {error:8.3%}" for name, error in rows]
        return "\n".join([f"{'layer':{width}}  {'error':>8}", *lines])


def report(prepared: Prepared, /, *args: Any, **kwargs: Any) -> Report:
    """The error that each layer adds to this call, which is run once for each of them."""
    expect_prepared("report", prepared)
    call = ModelCall(args, kwargs)

    def results(simulation: Simulation) -> Tensor:
        found = tensors_in(prepared.simulate(simulation, call.copied()))
        floats = [x.flatten().cpu().double() for x in found if x.is_floating_point()]
        if not floats:
            raise ValueError("The model returns no floats, so there is no error to measure.")
        return torch.cat(floats)

    def error(simulation: Simulation) -> float:
        difference = (results(simulation) - expected)[is_finite].norm().item()
        return difference / size if size else difference and math.inf

    with prepared.evaluating(), torch.no_grad(), working("measures", type(prepared.model).__name__):
        function, _ = prepared.graph_function(call)
        expect_seen(prepared, function.ranges)
        expected = results(Simulation())
        is_finite = expected.isfinite()  # Masked scores are the same either way.
        size = expected[is_finite].norm().item()
        errors = {
            name: error(_OneLayer(prepared, name)) for name in counted(function.layers, "layer")
        }
        found = Report(sorted(errors.items(), key=lambda item: -item[1]))
        found.total = error(Quantizing(prepared.scheme, prepared.ranges.__getitem__))
    return found


class _OneLayer(Quantizing):
    """Quantizes a layer's weight, what goes in and comes out, and the residual add after it."""

    def __init__(self, prepared: Prepared, name: str) -> None:
        super().__init__(prepared.scheme, prepared.ranges.__getitem__)
        self.name = name

    def weight(self, weight: Tensor, site: Site) -> Tensor:
        return super().weight(weight, site) if site.layer == self.name else weight

    def activation(self, x: Tensor, site: Site) -> Tensor:
        is_own = any(f"{name}/".startswith(f"{self.name}/") for name in (site.layer, *site.ranges))
        return super().activation(x, site) if is_own else x
