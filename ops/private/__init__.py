"""What we rely on in torch, CPython and the operating system."""
