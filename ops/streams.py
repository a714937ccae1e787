"""Trial runs that draw no numbers from the user's random streams.

Putting a stream back afterwards would not do: what other threads drew meanwhile would come again.
"""

from __future__ import annotations

from typing import Any

import torch

from eagertrace.ops.private import torch_ops


class PrivateStreams(torch_ops.DispatchMode):
    """Within its block, this thread's ops draw from generators that nobody else has."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._generators: dict[torch.device, torch.Generator] = {}

    def __enter__(self) -> PrivateStreams:
        torch_ops.push_mode(self)
        return self

    def __exit__(self, *_: object) -> None:
        torch_ops.remove_mode(self)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would import torch._dynamo, which takes a second.

    def __torch_dispatch__(
        self, overload: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(overload, "tags", ()):
            return overload(*args, **kwargs)
        if torch_ops.is_composite(overload):
            return torch_ops.run_composite(self, overload, args, kwargs)
        devices = (x.device for x in args if isinstance(x, torch.Tensor))
        device = torch.device(kwargs.get("device") or next(devices, "cpu"))
        seeded = _with_generator(overload)
        if seeded is None or device.type == "meta":
            gpus = [] if device.type in ("cpu", "meta") else [device]
            with torch.random.fork_rng(gpus, device_type=device.type if gpus else "cuda"):
                return overload(*args, **kwargs)
        if device not in self._generators:
            self._generators[device] = torch.Generator(device)
        given = dict(zip(_names(overload), args)) | kwargs
        return seeded(**given | {"generator": self._generators[device]})


def _names(overload: Any) -> list[str]:
    return [argument.name for argument in torch_ops.schema_of(overload).arguments]


def _with_generator(overload: Any) -> Any:
    """The overload with the same arguments and a generator, if there is one."""
    packet, wanted = overload.overloadpacket, {*_names(overload), "generator"}
    siblings = [overload, *(getattr(packet, name) for name in packet.overloads())]
    return next((each for each in siblings if set(_names(each)) == wanted), None)
