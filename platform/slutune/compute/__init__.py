"""Torch primitives that the methods share."""
