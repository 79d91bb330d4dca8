"""A corrupt or deleted file is recomputed with the same result, and is never published."""

import json
import shutil
from dataclasses import replace

import pytest
import safetensors.torch

from slutune.core.errors import UserError
from slutune.methods.dri_gan.predictor import DriGanPredictor
from slutune.methods.moe_slu import tagging
from slutune.model import Model
from slutune.orchestration.status import read_snapshot
from slutune.results.artifacts import read_published_summary
from slutune.storage.checksums import CorruptFileError
from slutune.storage.paths import StoragePath
from slutune.tracking.registry import register_model
from slutune.training.loop import train_cohort
from sweep_harness import CPU_DEVICE, SINGLE_PROCESS, TUNE_TRIAL_ID, assert_close

SINGLE_TRIAL = ["search.trials=1", "params.epochs=2", "search.verdict=off"]
TEXTS = ["play jazz", "wake me at six"]


def flip_last_bit(path):
    """Change the file so that it still parses, and only its checksum reveals the change."""
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def truncate_format_1_file(path):
    """Truncate a file in a directory that has no checksums."""
    path.with_name("COMMITTED").write_bytes(b"")
    path.write_bytes(path.read_bytes()[:-9])


def get_epoch_results(scheduler):
    return [(t.state, [(e.losses, e.dev) for e in t.epochs], t.dev) for t in scheduler.trials]


def read_weights(harness):
    return (harness.path / "model/weights.safetensors").read_bytes()


def test_corrupt_checkpoint_is_recomputed(create_harness, small_overrides, reference_sweep):
    harness = create_harness(*small_overrides)
    scheduler = harness.create_scheduler()
    cohort = scheduler.assign_cohort(TUNE_TRIAL_ID)
    scheduler._stop_event.set()  # The cohort saves a checkpoint after its first epoch.
    train_cohort(cohort, harness.context, scheduler, CPU_DEVICE, SINGLE_PROCESS)
    flip_last_bit(harness.path / "trials/0/checkpoints/1/state.safetensors")
    assert get_epoch_results(harness.run_search()) == get_epoch_results(reference_sweep[0].search)


@pytest.mark.parametrize(
    ("method_name", "file_name", "corrupt_file"),
    [
        ("dri-gan", "vectors.safetensors", flip_last_bit),
        ("dri-gan", "vectors.safetensors", truncate_format_1_file),
        ("dri-gan", "digests", flip_last_bit),
        ("moe-slu", "weights.safetensors", flip_last_bit),
    ],
)
def test_corrupt_stage_is_recomputed(
    create_harness, tiny_specs, tiny_models, tmp_path, method_name, file_name, corrupt_file
):
    harness = create_harness(
        f"encoders=[{tiny_models['roberta']}]",
        "params={width: 16, lambda: [0, 1]}" if method_name == "dri-gan" else "params.epochs=1",
        spec_path=tiny_specs[method_name],
        stage_directory=tmp_path,
    )

    def export_weights():
        return safetensors.torch.save(harness.create_learner({}).export(0))

    expected_weights = export_weights()
    [path] = tmp_path.rglob(file_name)
    corrupt_file(path)
    assert export_weights() == expected_weights


def test_corrupt_tags_are_recomputed(create_harness, tiny_moe_spec, tmp_path, monkeypatch):
    def tag_texts(texts, tagger, use_gpu):
        return [["NOUN"] * len(text.split()) for text in texts]

    monkeypatch.setattr(tagging, "_tag_texts", tag_texts)
    harness = create_harness(
        "tagger={language: en}", spec_path=tiny_moe_spec, stage_directory=tmp_path
    )
    stage = tagging.TaggingStage(harness.task)
    expected_masks = stage.compute_noun_masks(CPU_DEVICE)
    truncate_format_1_file(next(tmp_path.rglob("tags.json")))
    assert stage.missing() == stage.size
    assert stage.compute_noun_masks(CPU_DEVICE) == expected_masks


def test_corrupt_pretraining_checkpoint_is_recomputed(create_harness, tiny_moe_spec, tmp_path):
    harness = create_harness(spec_path=tiny_moe_spec, stage_directory=tmp_path)
    scheduler = harness.create_scheduler()
    scheduler.working = lambda activity: True  # Request a pause at the first report.
    cohort = scheduler.assign_cohort(TUNE_TRIAL_ID)
    train_cohort(cohort, harness.context, scheduler, CPU_DEVICE, SINGLE_PROCESS)
    truncate_format_1_file(next(tmp_path.rglob("state")))
    weights = harness.create_learner({}).export(0)
    expected = create_harness(spec_path=tiny_moe_spec).create_learner({}).export(0)
    assert safetensors.torch.save(weights) == safetensors.torch.save(expected)


def test_corrupt_published_and_retrained_models_are_recomputed(reference_copy, reference_sweep):
    expected_weights, (_, reference) = read_weights(reference_copy), reference_sweep
    run_number = reference.verdict.sides[reference.verdict.handed_over].runs[0].run
    for directory in ("model", f"retraining/{run_number}/model"):
        flip_last_bit(reference_copy.path / directory / "weights.safetensors")
    summary = reference_copy.run_sweep()
    assert (summary.test, summary.best) == (reference.test, reference.best)
    assert read_weights(reference_copy) == expected_weights


def test_corrupt_best_trial_is_retrained_for_as_many_epochs(create_harness):
    harness = create_harness(*SINGLE_TRIAL, "search.minutes=1e-9")  # It ends after one epoch.
    harness.run_search()
    path = harness.path / "trials/0/model/weights.safetensors"
    expected_weights = path.read_bytes()
    truncate_format_1_file(path)
    assert harness.run_sweep().trials["complete"] == 1
    assert read_weights(harness) == expected_weights


def test_verdict_can_be_disabled_after_trials_is_deleted(reference_copy, reopen_sweep):
    trials_directory = reference_copy.path / "trials"
    weights = {
        int(path.name): safetensors.torch.load_file(path / "model/weights.safetensors")
        for path in trials_directory.iterdir()
    }
    shutil.rmtree(trials_directory)
    summary = reopen_sweep(reference_copy, "search.verdict=off").run_sweep()
    # A cohort of another size differs by rounding errors.
    assert_close(safetensors.torch.load(read_weights(reference_copy)), weights[summary.best.number])


@pytest.mark.parametrize(
    "name",
    [
        *("summary.json", "figures.json", "predictions.parquet", "model/model.json"),
        *("model/COMMITTED", "model/encoders/1/model.safetensors"),
    ],
)
def test_truncated_result_file_counts_as_unpublished(reference_copy, name):
    assert read_published_summary(reference_copy.directory)
    path = reference_copy.path / name
    path.write_bytes(path.read_bytes()[:-1])
    assert read_published_summary(reference_copy.directory) is None


def test_truncated_snapshot_is_replaced_by_the_studies(reference_copy):
    (reference_copy.path / "progress.json").write_text('{"format": 1, "sea')
    assert len(reference_copy.create_scheduler().trials) == 4
    assert len(read_snapshot(reference_copy.directory).search.trials) == 4


@pytest.mark.parametrize("corrupt_file", [flip_last_bit, truncate_format_1_file])
def test_load_rejects_corrupt_weights(reference_copy, corrupt_file):
    corrupt_file(reference_copy.path / "model/weights.safetensors")
    with pytest.raises(UserError, match=r"weights\.safetensors is corrupt.*run its sweep again"):
        Model.load(reference_copy.path / "model")


def test_truncated_model_is_not_registered(reference_copy):
    directory = reference_copy.path / "model"
    truncate_format_1_file(directory / "weights.safetensors")
    with pytest.raises(CorruptFileError, match=r"weights\.safetensors is corrupt"):
        register_model(client=None, run_id="run", name="tiny", model_directory=directory)


def test_load_rejects_non_finite_weights_without_checksums(reference_copy):
    directory = reference_copy.path / "model"
    (directory / "COMMITTED").unlink()
    weights = safetensors.torch.load(read_weights(reference_copy))
    weights[name := min(weights)].view(-1)[0] = float("nan")
    safetensors.torch.save_file(weights, directory / "weights.safetensors")
    with pytest.raises(UserError, match=f"{name} in weights.safetensors contains NaN"):
        Model.load(directory)


def test_rerun_keeps_an_edited_manifest_only_if_the_model_predicts(reference_copy):
    path = reference_copy.path / "model/model.json"
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest | {"temperature": 2.0}))
    reference_copy.run_sweep()
    assert Model.load(path.parent).temperature == 2
    path.write_text(json.dumps(manifest | {"temperature": -1}))
    with pytest.raises(UserError, match="temperature"):
        reference_copy.run_sweep()


def test_model_that_cannot_predict_is_not_published(reference_copy, monkeypatch):
    harness, predict = reference_copy, DriGanPredictor.predict
    shutil.rmtree(harness.path / "model")

    def predict_only_from_stages(predictor, texts):
        if predictor._caches[0]._stages is None:
            raise UserError("injected fault")
        return predict(predictor, texts)

    monkeypatch.setattr(DriGanPredictor, "predict", predict_only_from_stages)
    with pytest.raises(UserError, match="injected fault"):
        harness.run_sweep()
    assert not (harness.path / "model").exists()


def test_published_model_does_not_need_its_encoder_directory(create_harness, tiny_models, tmp_path):
    encoder_directory = shutil.copytree(tiny_models["bert"], tmp_path / "encoder")
    (encoder_directory / "NOTES.txt").write_text("private")
    overrides = [f"encoders=[{encoder_directory}]", "params={width: 16, lambda: [0, 1]}"]
    harness = create_harness(*overrides, *SINGLE_TRIAL)
    expected = Model.load(harness.run_sweep().model_directory).predict(TEXTS)
    shutil.rmtree(encoder_directory)
    model_directory = (harness.path / "model").rename(tmp_path / "moved")
    assert not list(model_directory.rglob("NOTES.txt"))
    model = Model.load(model_directory)
    remote_model = Model.load(replace(StoragePath.from_path(model_directory), scheme="s3"))
    shutil.rmtree(model_directory)  # `slutune.load` deletes a registered version's download.
    assert model.predict(TEXTS) == remote_model.predict(TEXTS) == expected
