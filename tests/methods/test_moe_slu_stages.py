"""Caching of the tagging and pre-training stages, and the size limit of the stage store."""

import time
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from pretraining_worker import run_pretraining
from slutune.core.errors import UserError
from slutune.methods.moe_slu.params import MoeSluParams
from slutune.methods.moe_slu.tagging import TaggingStage
from slutune.storage.paths import StoragePath
from slutune.storage.stages import StageStore, _acquire_entry_lease
from slutune.training.loop import train_cohort
from sweep_harness import CPU_DEVICE, SINGLE_PROCESS
from tiny import FILLERS, generate_utterances, write_jsonl


@pytest.fixture
def spec_file(tiny_moe_spec):
    return tiny_moe_spec


@pytest.fixture(scope="module")
def tagger_path(tmp_path_factory):
    """A real Stanza model, trained to tag the topic words of the tiny data set as nouns."""
    from stanza.models import tagger

    directory, lines = tmp_path_factory.mktemp("tagger"), []
    for row in generate_utterances():
        for index, word in enumerate(row["text"].split(), start=1):
            tag, relation = "DT" if word in FILLERS else "NN", "root" if index == 1 else "dep"
            lines.append(f"{index}\t{word}\t_\t_\t{tag}\t_\t{index - 1}\t{relation}\t_\t_")
        lines.append("")
    (directory / "tags.conllu").write_text("\n".join(lines) + "\n")
    options = (
        "--lang en --shorthand en_tiny --no_pretrain --no_char --hidden_dim 16 --num_layers 1 "
        "--word_emb_dim 16 --tag_emb_dim 4 --deep_biaff_hidden_dim 8 --word_cutoff 1 "
        "--composite_deep_biaff_hidden_dim 8 --word_dropout 0 --dropout 0 --lr 0.05 --cpu "
        "--batch_size 64 --max_steps 40 --eval_interval 40 --save_name tiny.pt"
    )
    file_options = [f"--{name}_file={directory / 'tags.conllu'}" for name in ("train", "eval")]
    tagger.main([*options.split(), *file_options, f"--save_dir={directory}"])
    return directory / "tiny.pt"


def get_weight_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("weights.safetensors")}


def test_stanza_tags_only_untagged_texts_and_caches_the_result(
    create_harness, tagger_path, tmp_path, capfd
):
    rows = list(generate_utterances())
    rows[0]["pos"] = ["VERB"] * len(rows[0]["text"].split())
    data_path = write_jsonl(tmp_path / "tagged.jsonl", rows)
    overrides = f"tagger={{model: {tagger_path}}}", f"data.path={data_path}"
    task = create_harness(*overrides, stage_directory=tmp_path).task
    untagged_texts = [row["text"] for row in rows[1:91]]
    assert TaggingStage(task).missing() == len(set(untagged_texts))
    capfd.readouterr()
    dataset_mask, *stanza_masks = TaggingStage(task).compute_noun_masks(CPU_DEVICE)
    assert not any(dataset_mask)
    assert stanza_masks == [
        [word not in FILLERS for word in text.split()] for text in untagged_texts
    ]
    assert TaggingStage(task).missing() == 0
    assert capfd.readouterr() == ("", "")


def test_invalid_tagger_model_raises_instead_of_falling_back(create_harness, tmp_path):
    model_path = tmp_path / "invalid.pt"
    model_path.write_text("not a model")
    with pytest.raises(UserError, match="Stanza can't load"):
        TaggingStage(create_harness(f"tagger={{model: {model_path}}}").task).run(CPU_DEVICE)


def test_pretraining_is_shared_within_a_cohort_and_reused_by_a_later_sweep(
    create_harness, tmp_path
):
    scheduler = create_harness(stage_directory=tmp_path).run_search()
    pairs = [(trial.params["lambda"], trial.params["tau"]) for trial in scheduler.study.trials]
    assert pairs[0] == pairs[1] != pairs[2] == pairs[3]
    assert [message.rpartition("roberta ")[2] for message in scheduler.messages] == [
        "has no trained MLM head, so pre-training initializes a new one."
    ]
    weight_mtimes = get_weight_mtimes(tmp_path)
    assert len(weight_mtimes) == 2

    overrides = "search.trials=1", "params.gamma=0", "params.epochs=1"
    later_scheduler = create_harness(*overrides, stage_directory=tmp_path).run_search()
    assert not later_scheduler.messages
    assert get_weight_mtimes(tmp_path) == weight_mtimes


def test_concurrent_trials_pretrain_only_once(create_harness, tmp_path, forkserver):
    harness = create_harness("params.pretrain_steps=40", stage_directory=tmp_path)
    params = MoeSluParams(**harness.get_params())
    with forkserver.Manager() as manager, ProcessPoolExecutor(2, forkserver) as executor:
        arguments = params, harness.task, manager.Barrier(2)
        futures = [executor.submit(run_pretraining, *arguments) for _ in range(2)]
        has_trained = [
            any("step" in activity for activity in future.result()) for future in futures
        ]
    assert sorted(has_trained) == [False, True]


def test_resumed_pretraining_equals_uninterrupted_pretraining(create_harness, tmp_path):
    paused_harness, uninterrupted_harness = (
        create_harness("params.pretrain_steps=9", stage_directory=tmp_path / name) for name in "ab"
    )
    scheduler = paused_harness.create_scheduler()
    cohort = scheduler.assign_cohort("tune-trial")
    scheduler.working = lambda activity: True  # Request a pause at the first report.
    train_cohort(cohort, paused_harness.context, scheduler, CPU_DEVICE, SINGLE_PROCESS)
    assert [path.parent.name for path in tmp_path.rglob("COMMITTED")] == ["1"]
    resumed_state = paused_harness.create_learner({}).state(0)
    expected_state = uninterrupted_harness.create_learner({}).state(0)
    torch.testing.assert_close(resumed_state, expected_state, rtol=0, atol=0)
    assert not list(tmp_path.rglob("checkpoints"))


def test_store_evicts_the_least_recently_used_unlocked_entries(tmp_path):
    store = StageStore(StoragePath.from_path(tmp_path), capacity_bytes=2500)
    entries = [store.get_entry("stage", key) for key in range(4)]
    for index in (0, 1, 2, 3, 1):
        with store.lock_entry(entries[index]):
            (entries[index] / "output").commit_files({"file": bytes(1000)})
            time.sleep(0.02)
    (tmp_path / "notes.txt").write_bytes(bytes(10_000))  # A user's file, which is not an entry.
    with _acquire_entry_lease(entries[0], wait=False):
        store.evict_entries()
    assert [entry.exists() for entry in entries] == [True, True, False, False]


def test_disk_usage_does_not_grow_with_the_trial_count(create_harness, tmp_path):
    overrides = "search.trials=8", "params.epochs=1", "resources.stage_gigabytes=0"
    harness = create_harness(*overrides, stage_directory=tmp_path)
    harness.run_search()
    # Only the entry that was locked during the last eviction remains.
    assert len(list(tmp_path.rglob("weights.safetensors"))) == 1
    assert len(harness.context.trials_directory.list_names()) == 3
