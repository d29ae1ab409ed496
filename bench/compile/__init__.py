"""`python -m bench compile`: compile for a chip without having one, and count what the program does."""
