"""Checkers that the tests share."""
