"""The recorder: a dispatch mode, and the tape that it puts each op on."""
