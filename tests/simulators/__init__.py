"""Models of Triton IR and PTX in NumPy, which run what the compilers emit."""
