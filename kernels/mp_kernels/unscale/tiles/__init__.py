"""Frozen tile configs and pure heuristics, one module for each backend. None imports Pallas."""
