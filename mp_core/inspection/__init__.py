"""Tools that look at the ops inside a function: `explain` and `autotune`."""
