"""How many threads native code may use. It stays light, as it must be loaded before any fork."""

import os

import torch

_is_forked = False


def _note_fork() -> None:
    global _is_forked
    _is_forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def team_size(most: int) -> int:
    """How many threads to use. A forked child would wait forever for its parent's OpenMP pool."""
    return 1 if _is_forked else min(torch.get_num_threads(), most)
