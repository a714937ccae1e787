"""Finding an op's ONNX forms."""

from eagertrace.ops.onnx import FALLBACK_FORMS, Form
from eagertrace.ops.onnx_forms import (  # noqa: F401
    layers,
    pointwise,
    rearranging,
    reductions,
    resizing,
    scattering,
)
from eagertrace.ops.registry import POINTWISE, Op


def forms_of(op: Op) -> list[Form | str]:
    """In the order in which to try them."""
    overload = str(op.overload).removeprefix("aten.").removesuffix(".default")
    forms = op.onnx or FALLBACK_FORMS.get(overload), op.kind is POINTWISE and op.formula
    return [form for form in forms if form]
