import shutil

import pytest

from sweep_harness import SweepHarness


@pytest.fixture(scope="session")
def small_overrides():
    """One cohort of four trials, and a verdict with a single tuned arm and baseline arm."""
    return ["search.trials=4", "params.epochs=2", "search.verdict={top: 1, rates: 1}"]


@pytest.fixture(scope="session")
def reference_sweep(tiny_spec, small_overrides, stage_directory, tmp_path_factory):
    """The finalizer and the summary of an uninterrupted sweep. Tests must not modify them."""
    output_directory = tmp_path_factory.mktemp("reference")
    harness = SweepHarness.from_spec(tiny_spec, small_overrides, stage_directory, output_directory)
    finalizer = harness.create_finalizer()
    return finalizer, finalizer.finalize_sweep()


@pytest.fixture
def reopen_sweep(stage_directory):
    """A function that opens a harness's sweep with more overrides, as a later command would."""

    def reopen_sweep(harness, *overrides):
        spec_path = harness.path / "spec.yaml"
        return SweepHarness.from_spec(spec_path, overrides, stage_directory, harness.path.parent)

    return reopen_sweep


@pytest.fixture
def reference_copy(reference_sweep, tiny_spec, small_overrides, stage_directory, tmp_path):
    """The harness of a modifiable copy of `reference_sweep`."""
    directory = reference_sweep[0].directory
    shutil.copytree(directory.location, tmp_path / directory.name)
    return SweepHarness.from_spec(tiny_spec, small_overrides, stage_directory, tmp_path)
