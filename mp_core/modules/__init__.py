"""What `with_policy` does alike in every framework."""
