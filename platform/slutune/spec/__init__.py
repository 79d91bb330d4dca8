"""Validates a spec and builds its search space, without importing torch or Ray."""
