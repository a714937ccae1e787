"""What the watcher of Python state and the recorder of tensor ops tell each other."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, Protocol

from torch import Tensor

BUG = "This is a bug in eagertrace."  # The advice for an obstacle that should not exist.
RAISED = object()  # Stands for the result of a call that raised.
After = Callable[[Any], None]  # Takes a call's result, or RAISED.


@dataclass(frozen=True)
class Obstacle:
    """Why a call cannot be replayed."""

    reason: str  # Completes "f runs eagerly, because ...".
    advice: str  # Why that matters, and the way out, in whole sentences.
    where: tuple[str, int] | None = None  # The user's file and line.
    may_settle: bool = False  # A write that later calls may not repeat, such as an import.


class Call:
    """A call that is about to be made, and what the watcher is to do while it runs."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.frame: Any = None
        self.after: After | None = None
        self.consumes = False  # C code goes through what the Python code that it calls returns.
        self.unwatched = False  # The Python code that it calls does not matter.
        self.keeps = False  # What it consumes it only passes on, so no number need be pinned.
        self.loads = False  # Its result is the object that it reads.
        self.returned: Any = None  # By the Python code that it called last.
        self.callbacks: list[
            Any
        ] = []  # Functions that it may call with arguments that are not seen.
        self.is_forwarded = False  # Its rule has made it the call that it leads to.

    def then(self, work: After) -> None:
        """Do this too with the result."""
        first = self.after

        def both(result: Any) -> None:
            if first is not None:
                first(result)
            work(result)

        self.after = both


class Listener(Protocol):
    """The recorder, as the watcher sees it. Nothing that these methods do is watched."""

    ignored: Collection[CodeType]  # Such frames, and all that they call, are not watched.
    intercepts: Mapping[CodeType, Callable[[FrameType], After | None]]  # Told as a frame starts.
    paused: int  # While it is positive, ops are not recorded.

    def snapshot(self, tensor: Tensor) -> Tensor:
        """A copy of the tensor as it is now, as if an op of the call had made it."""

    def read_number(self, tensor: Tensor, *, is_list: bool) -> Any:
        """The variable for the number in a tensor, or for the nested lists of its numbers."""

    def converts_array(self, tensor: Tensor) -> None:
        """Torch is about to read the array that this outside tensor shares its memory with."""

    def step_aside(self) -> bool:
        """The call is refused. False if the recorder cannot leave yet, and is to be told again."""

    def made(self, tensor: Tensor) -> bool:
        """Whether an op of this call made the tensor."""

    def torch_call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> After | None:
        """A tensor function or tensor method of torch, written in C, is about to run.

        A method comes unbound, with the tensor first. Subscripts of a tensor come as
        `Tensor.__getitem__` and `Tensor.__setitem__`.
        """

    def tensor_attribute(
        self, tensor: Tensor, name: str, *, store: bool, value: Any = None
    ) -> After | None:
        """One of the attributes that torch defines in C, such as `data`, is about to be used."""

    def lose_track(self) -> None:
        """C code may be about to call tensor functions, with arguments that are not seen."""
