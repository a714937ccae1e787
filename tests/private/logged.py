"""A dispatch mode for tests."""

from eagertrace.ops.private import torch_ops


class Log(torch_ops.DispatchMode):
    """Notes each overload, and has `run` make the call."""

    def __init__(self, run=lambda mode, overload, args, kwargs: overload(*args, **kwargs)):
        super().__init__()
        self.seen, self.run = [], run

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        self.seen.append(overload)
        return self.run(self, overload, args, kwargs or {})
