"""The bytecode watcher: which Python state a call reads and writes."""
