"""Settings of torch that a call changes and puts back. A replay does not change them."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from eagertrace.ops.registry import Args, Op, leaves
from eagertrace.tracing.record.tape import Unrecordable

# These only decide which ops a function comes down to, and so have had their effect.
_CHOOSES_OPS = re.compile("sdp")
_FOR_GPUS = re.compile("cuda|cudnn|cublas|miopen|rocm")


def check_settings(settings: Mapping[tuple[Any, Any], Any], op: Op, args: Args) -> None:
    """Refuse an op that may read a setting which is not what it was when the call began."""
    for (getter, keys), before in settings.items():
        name = " ".join([getter.__name__, *map(str, keys)])
        if _may_read(op, args, name) and getter(*keys) != before:
            setting = re.sub("^_*(get|is)_", "", name)
            raise Unrecordable(
                f"it runs {op.name} while it has changed torch's setting {setting}",
                "A replay would not change it. Set it outside the traced function.",
            )


def _may_read(op: Op, args: Args, name: str) -> bool:
    if op.foreign:
        return True
    if _CHOOSES_OPS.search(name):
        return False
    devices = (leaf.device for leaf in leaves(args) if isinstance(leaf, Tensor))
    return not _FOR_GPUS.search(name) or any(device.type != "cpu" for device in devices)
