"""The parts of `with_policy` that the Flax, Haiku and Equinox adapters share."""
