"""Formats result records and progress events for the terminal."""
