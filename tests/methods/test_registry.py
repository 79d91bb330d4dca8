"""Errors of a custom method's import path."""

import pytest

from slutune.core.errors import UserError
from slutune.methods.registry import load_method


@pytest.mark.parametrize("module_name", ["absent", "json.absent.child", "json.decoder.absent"])
def test_missing_module_error_mentions_pythonpath(module_name):
    with pytest.raises(UserError, match=f"no module {module_name}.*PYTHONPATH"):
        load_method(f"{module_name}:MyMethod")
