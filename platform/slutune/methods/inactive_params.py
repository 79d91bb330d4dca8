"""Evaluates the rules by which a method declares the parameters that have no effect."""

from collections.abc import Sequence

type InactiveParamRule = tuple[bool, str, Sequence[str]]
"""A condition, its description, and the parameters that have no effect if it is true."""


def collect_inactive_params(rules: Sequence[InactiveParamRule]) -> dict[str, str]:
    """Map each parameter of a rule with a true condition to the first such rule's description."""
    return {
        name: reason for condition, reason, names in reversed(rules) if condition for name in names
    }
