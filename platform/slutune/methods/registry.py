"""Resolves a spec's `method` to an instance of `Method`."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import regex

from slutune.core.errors import UserError, suggest_name
from slutune.methods.base import Method

BUILT_IN_METHODS = {
    "dri-gan": "slutune.methods.dri_gan.method:DriGan",
    "linear": "slutune.methods.linear.method:Linear",
    "moe-slu": "slutune.methods.moe_slu.method:MoeSlu",
}


def load_method(name: str) -> Method[Any]:
    """Instantiate a built-in method, or the class at an import path like `my_package:MyMethod`.

    An exception that the module raises on import propagates unchanged.
    """
    match = regex.fullmatch(r"(\w+(?:\.\w+)*):(\w+)", BUILT_IN_METHODS.get(name, name))
    if not match:
        suggestion = suggest_name(name, BUILT_IN_METHODS)
        raise UserError(f"method is '{name}', which is not known. {suggestion}")
    module_name, class_name = match.groups()
    if not _has_module(module_name):
        raise UserError(
            f"method is '{name}', but Python finds no module {module_name}. Install it, "
            "or add the directory that contains it to PYTHONPATH."
        )
    method_class = getattr(import_module(module_name), class_name, None)
    if not (isinstance(method_class, type) and issubclass(method_class, Method)):
        raise UserError(f"method is '{name}', but {module_name} has no Method called {class_name}.")
    return method_class()


def _has_module(name: str) -> bool:
    """Check the parents first, because `find_spec` raises if one is missing or not a package."""
    parent = name.rpartition(".")[0]
    if parent and not (_has_module(parent) and hasattr(import_module(parent), "__path__")):
        return False
    return find_spec(name) is not None
