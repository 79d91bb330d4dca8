"""Errors, the configuration base class, hashing, formatting and the version."""
