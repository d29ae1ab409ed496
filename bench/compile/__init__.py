"""Compile for a chip that isn't there, and count what the program does: `python -m bench compile`."""
