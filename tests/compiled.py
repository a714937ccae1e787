"""What the compiler has made of a traced function, as facts and not as the words of `explain()`."""

from eagertrace.tracing.traced import tracing_of


def compiled_graphs(traced):
    """Those that the latest call has run: none, or its forward and then any backward ones."""
    entry = tracing_of(getattr(traced, "__func__", traced))._latest
    return [] if entry is None else list(entry.replay.compiled)


def native_programs(traced):
    return sum(graph.count("native") for graph in compiled_graphs(traced))


def has_native_backward(traced):
    return any(graph.count("native") for graph in compiled_graphs(traced)[1:])


def left_to_torch(traced):
    """The reason for each op that native code has declined."""
    declined = [graph.left_to_torch for graph in compiled_graphs(traced)]
    return {node.op.name: reason for each in declined for node, reason in each.items()}


def is_all_native(traced):
    return native_programs(traced) > 0 and not left_to_torch(traced)
