"""The elementwise step of a gated MLP."""
