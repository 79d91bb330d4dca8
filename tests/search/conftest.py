import pytest

from sweep_harness import SweepHarness


@pytest.fixture(scope="session")
def finished_search(tiny_spec, stage_directory, tmp_path_factory):
    """The harness and the scheduler of an uninterrupted search. Tests must not modify them.

    It has two cohorts of four trials, with four epochs and a rung after the second.
    """
    output_directory = tmp_path_factory.mktemp("search")
    harness = SweepHarness.from_spec(
        tiny_spec, ["params.epochs=4"], stage_directory, output_directory
    )
    return harness, harness.run_search()
