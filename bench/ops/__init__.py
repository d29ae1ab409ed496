"""`python -m bench ops`: times the ops on this machine's device."""
