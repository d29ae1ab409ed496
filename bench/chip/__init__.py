"""`python -m bench chip`: check, time and tune the kernels on a real accelerator, within a time limit."""
