import pytest

from slutune.data.config import DataConfig
from slutune.data.dataset import read_dataset


@pytest.fixture
def read_content(tmp_path):
    """A function that writes `content` to a file and reads that file as a data set."""

    def write_and_read(content, file_name="a.csv", **config_values):
        path = tmp_path / file_name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_dataset(DataConfig(path=str(path), **config_values))

    return write_and_read
