"""Rules for `print`, streams and loggers. A replay issues their output once its checks have passed.

That is right only if writing runs none of the user's code, which could change what the call reads.
"""

from __future__ import annotations

import io
import logging
import sys
from typing import Any, NamedTuple

import torch

from eagertrace.ops.private.torch_autograd import with_named_node
from eagertrace.tracing.watch import access, number_rules
from eagertrace.tracing.watch.listener import RAISED, Call
from eagertrace.tracing.watch.notes import Notes
from eagertrace.tracing.watch.objects import Refused, lookup, title
from eagertrace.tracing.watch.tracking import UNKNOWN

STREAMS = (io.TextIOWrapper, io.StringIO)
_TRUSTED = {*sys.stdlib_module_names, "ipykernel"}  # A notebook's standard output is Python.


def _is_trusted(instance: Any, *methods: str) -> bool:
    """Whether the standard library, and not a subclass or the instance, defines these methods."""
    own = getattr(instance, "__dict__", ())
    found = [lookup(type(instance), name) for name in methods]
    homes = (getattr(getattr(each, "__objclass__", each), "__module__", "") for each in found)
    return (
        own is not None
        and not any(name in own for name in methods)
        and all(str(home).partition(".")[0] in _TRUSTED for home in homes)
    )


def is_plain_stream(stream: Any) -> bool:
    if not _is_trusted(stream, "write", "flush") or stream.closed:
        return False
    return not isinstance(stream, io.TextIOWrapper) or _is_trusted(stream.buffer, "write")


def has_plain_handlers(logger: Any) -> bool:
    """Whether a record meets only the standard library's code on its way out."""
    if logger.filters or not _is_trusted(logger, "makeRecord", "handle", "callHandlers"):
        return False
    while logger is not None:
        for handler in logger.handlers:
            if handler.filters or not _is_trusted(handler, "handle", "emit", "format"):
                return False
            if not _is_trusted(handler.formatter or logging.Formatter(), "format"):
                return False
            stream = getattr(handler, "stream", None)
            if stream is not None and not is_plain_stream(stream):
                return False
        logger = logger.parent if logger.propagate else None
    return logging.getLogRecordFactory() is logging.LogRecord


class _PrintedResult(NamedTuple):
    """A tensor whose text names its node of autograd, as that of a loss does."""

    values: torch.Tensor
    node: str


def _shown(value: Any) -> Any:
    if type(value) is dict:
        return {key: _shown(item) for key, item in value.items()}
    return with_named_node(*value) if type(value) is _PrintedResult else value


def _as_it_is_now(notes: Notes, value: Any, action: str) -> Any:
    """What a replay gives in the place of a value that is about to become text."""
    if type(value) is torch.Tensor and not value.requires_grad:
        notes.look(value)
        return notes.listener.snapshot(value)
    if type(value) is torch.Tensor and value.grad_fn is not None and notes.listener.made(value):
        return _PrintedResult(notes.listener.snapshot(value), type(value.grad_fn).__name__)
    if type(value) is dict and id(value) not in notes.outside:
        return {
            _as_it_is_now(notes, k, action): _as_it_is_now(notes, v, action)
            for k, v in value.items()
        }
    found = number_rules.operand(notes, value)
    if found is UNKNOWN:
        raise Refused(
            f"it {action} a {title(type(value))}",
            "A replay could not make that text again. Give it numbers or strings.",
        )
    return found


def _defer(notes: Notes, call: Call, function: Any, *args: Any) -> None:
    """The call itself has the effect now. Turning a tensor into text is no part of its graph."""
    notes.activity += 1
    call.unwatched = True
    notes.listener.paused += 1

    def after(result: Any) -> None:
        notes.listener.paused -= 1
        if result is RAISED:
            raise Refused("it carries on after its output has failed", "Let that error pass.")
        notes.deferred.add(function, *args)

    call.then(after)


def _is_plain(stream: Any, _: None) -> bool:
    return is_plain_stream(stream)


def _require_plain(notes: Notes, stream: Any) -> None:
    if id(stream) in notes.outside and is_plain_stream(stream):
        notes.note(_is_plain, notes.outside[id(stream)])
        return
    raise Refused(
        f"it writes to a {title(type(stream))}",
        "What that stream does with the text is unknown. Write outside the traced function.",
    )


def print_again(file: Any, sep: Any, end: Any, flush: Any, *values: Any) -> None:
    print(*map(_shown, values), sep=sep, end=end, file=file, flush=flush)


def printed(notes: Notes, call: Call) -> None:
    file = call.kwargs.get("file")
    if file is None:
        access.read_attribute(notes, sys, "stdout")
        file = sys.stdout
    if file is not None:
        _require_plain(notes, file)
        values = (*map(call.kwargs.get, ("sep", "end", "flush")), *call.args)
        _defer(notes, call, print_again, file, *(_as_it_is_now(notes, x, "prints") for x in values))


def stream_method(notes: Notes, call: Call) -> None:
    """`write` or `flush`."""
    stream, *text = call.args
    _require_plain(notes, stream)
    _defer(notes, call, call.function, stream, *(_as_it_is_now(notes, x, "writes") for x in text))
    if text and notes.tracked.holds(text[0]):
        length = notes.variables.scope.calculate(len, notes.tracked.find(text[0]))
        call.then(lambda count: notes.tracked.replace_result(count, length))


def log_again(
    logger: Any, level: int, caller: tuple[str, int, str], message: Any, *args: Any
) -> None:
    file, line, function = caller
    message, args = _shown(message), tuple(map(_shown, args))
    logger.handle(logger.makeRecord(logger.name, level, file, line, message, args, None, function))


def logged(notes: Notes, call: Call) -> None:
    """The method to which a logger passes each message that its level lets through."""
    logger, level, message, args, *others = call.args
    depth = call.kwargs.get("stacklevel", 1)
    if others or any(value for key, value in call.kwargs.items() if key != "stacklevel"):
        raise Refused("it logs an exception, a stack or extra fields", "Log those outside.")
    if id(logger) not in notes.outside or not has_plain_handlers(logger):
        raise Refused(
            "it logs to a handler, a filter or a formatter from outside the standard library",
            "What that does with the record is unknown. Log outside the traced function.",
        )
    notes.tracked.pin((level, depth))
    access.ask_again(notes, has_plain_handlers, (logger,), {}, "has_plain_handlers")
    frame = call.frame
    while depth > 0:
        frame = frame.f_back
        depth -= frame.f_globals is not vars(logging)
        if str(frame.f_globals.get("__package__")).startswith("eagertrace"):
            raise Refused("it logs in the name of its caller", "Use a lower stacklevel.")
    caller = frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
    values = (_as_it_is_now(notes, each, "logs") for each in (message, *args))
    _defer(notes, call, log_again, logger, level, caller, *values)
