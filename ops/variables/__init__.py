"""Numbers that vary from call to call: sizes, arguments, counters and values read from tensors."""
