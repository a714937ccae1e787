"""The one warning of the package."""


class TraceWarning(UserWarning):
    """A traced function, or a part of it, runs the slow way."""
