"""The command line."""

import argparse
import importlib
import math
import os
import sys
from collections.abc import Sequence

from eagertrace import commands
from eagertrace.demo import demo
from eagertrace.graph.ir.printer import printable

_INPUTS = (
    "a .npy file for each input in order, NAME=FILE for one by name, "
    "or a .npz or safetensors file whose keys are the names"
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Exits with 0, with 1 if the work fails, or with 2 if the command is not understood."""
    options = _parse(arguments)
    try:
        for module in getattr(options, "imports", ()):
            sys.path.append(os.getcwd())
            importlib.import_module(module)
        options.work(options)
        sys.stdout.flush()
    except BrokenPipeError:  # As in `| head`. Python would complain of it again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        is_about_file = isinstance(error, OSError) and error.filename is not None
        text = f"{error.filename}: {error.strerror}" if is_about_file else str(error)  # type: ignore[attr-defined]
        line = printable(" ".join(text.split())) or type(error).__name__
        print(f"eagertrace: error: {line}", file=sys.stderr)
        return 1
    return 0


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    """Argparse stops collecting inputs at the first option, and leaves later ones over."""
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    if "inputs" not in options or any(word.startswith("-") for word in rest):
        return parser.parse_args(arguments)
    options.inputs = [*options.inputs, *rest]
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="eagertrace", description="Work with saved graphs.")
    subparsers = parser.add_subparsers(dest="command", required=True)

    def command(name: str, help: str) -> argparse.ArgumentParser:
        added = subparsers.add_parser(name, help=help, description=f"{help[0].upper()}{help[1:]}.")
        added.add_argument("graph", help="a file that Graph.save wrote")
        added.add_argument(
            "--import",
            dest="imports",
            action="append",
            default=[],
            metavar="MODULE",
            help="first import a module that defines ops of your own",
        )
        return added

    show = command("show", "print a graph")
    show.set_defaults(work=lambda o: commands.show(o.graph))

    run = command("run", "run a graph on arrays from files")
    run.add_argument("inputs", nargs="*", help=_INPUTS)
    run.add_argument(
        "-o", "--output", help="write the results to a .npy, .npz or .safetensors file"
    )
    run.set_defaults(work=lambda o: commands.run(o.graph, o.inputs, o.output))

    time = command("time", "time a graph's calls")
    time.add_argument("inputs", nargs="*", help=f"{_INPUTS}; the others are made up")
    time.add_argument(
        "--size", action="append", default=[], metavar="NAME=N", help="a named size (default: 1)"
    )
    time.add_argument("--seconds", type=_seconds, default=1.0, help="how long to time (default: 1)")
    time.set_defaults(work=lambda o: commands.measure(o.graph, o.inputs, o.size, o.seconds))

    onnx = command("onnx", "convert a graph to ONNX")
    onnx.add_argument("output", help="the .onnx file to write")
    onnx.add_argument(
        "--keep-checks", action="store_true", help="let the model fail where a check on values does"
    )
    onnx.set_defaults(work=lambda o: commands.convert(o.graph, o.output, o.keep_checks))

    cache = subparsers.add_parser("cache", help="show the size of the cache of compiled code")
    cache.add_argument("--clear", action="store_true", help="empty it")
    cache.set_defaults(work=lambda o: commands.cache(o.clear))

    shown = subparsers.add_parser("demo", help="run two small jobs, eagerly and traced")
    shown.set_defaults(work=lambda _: demo())
    return parser


def _seconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a duration")
    return float(text)


if __name__ == "__main__":
    sys.exit(main())
