"""Defines the arms of a verdict, and computes their confidence intervals and findings."""
