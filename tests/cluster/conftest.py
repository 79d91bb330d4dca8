import shutil

import pytest

from cli_runner import SweepResults


@pytest.fixture(scope="session")
def output_template(tmp_path_factory, tiny_spec):
    """An output directory with the tiny spec's embeddings and an empty `mlflow.db`.

    A sweep that starts from a copy saves the import of transformers and MLflow's migrations.
    """
    from slutune.tracking.client import _create_local_store
    from sweep_harness import CPU_DEVICE, SweepHarness

    directory = tmp_path_factory.mktemp("template")
    harness = SweepHarness.from_spec(
        tiny_spec, (), directory / "stages", tmp_path_factory.mktemp("sweep")
    )
    for task in (harness.context.task, harness.task):  # Train and dev first, as in a sweep.
        for stage in harness.resolved_spec.get_stages(task):
            stage.run(CPU_DEVICE)
    _create_local_store(directory / "mlflow.db")
    return directory


@pytest.fixture
def results(tmp_path, output_template):
    """The results of a sweep that is started in `tmp_path`, from a copy of `output_template`."""
    return SweepResults(shutil.copytree(output_template, tmp_path / "results"))
