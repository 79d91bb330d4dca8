import pickle
from collections import OrderedDict
from pathlib import Path

import pytest
import torch

from slutune.methods.moe_slu.stanza_checkpoints import read_checkpoint


def save_in_old_format(checkpoint, path):
    torch.save(checkpoint, path, _use_new_zipfile_serialization=False)
    return path


def test_read_checkpoint_restores_tensors_views_and_containers(tmp_path):
    matrix = torch.arange(12.0).view(3, 4)
    tensors = OrderedDict(matrix=matrix, view=matrix.T[1:], ids=torch.tensor([7]))
    tensors |= torch.nn.Linear(2, 3).state_dict() | {"half": torch.nn.Parameter(matrix.half())}
    config = {"vocabulary": ["é", "b"], "tags": {"NOUN"}, "rate": 0.5, "path": None}
    path = save_in_old_format({"model": tensors, "config": config}, tmp_path / "model.pt")
    checkpoint = read_checkpoint(path)
    assert checkpoint["config"] == config
    torch.testing.assert_close(checkpoint["model"], tensors, rtol=0, atol=0)


def test_read_checkpoint_calls_no_function_that_the_file_names(tmp_path):
    class FileCreator:
        def __reduce__(self):
            return Path.touch, (tmp_path / "created",)

    with pytest.raises(pickle.UnpicklingError, match="is not a tensor or a container"):
        read_checkpoint(save_in_old_format(FileCreator(), tmp_path / "model.pt"))
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize("removed_bytes", [1, 3000])
def test_read_checkpoint_rejects_a_truncated_file(tmp_path, removed_bytes):
    path = save_in_old_format(torch.ones(1000), tmp_path / "model.pt")
    path.write_bytes(path.read_bytes()[:-removed_bytes])
    with pytest.raises(pickle.UnpicklingError, match="truncated"):
        read_checkpoint(path)
