"""Reads a data set in any supported format into one Arrow table."""
