"""The contract that every implementation of `Method` must satisfy."""

import subprocess
import sys

import pytest
import torch
from ray import cloudpickle

from data_parallel_worker import WORLD_SIZE, run_worker
from slutune.compute.device import Device
from slutune.data.table import get_distinct_texts, select_splits
from slutune.metrics.scorer import Scorer
from slutune.model import Model
from slutune.training.serialization import serialize_model
from sweep_harness import CPU_DEVICE, assert_close, train_steps

OPTIMIZER_CHANGES = {"learning_rate": 0.001, "weight_decay": 0.5, "max_grad_norm": 0.01}
# Non-default values of the parameters that may differ within a cohort, by method name.
MEMBER_CHANGES = {
    "dri-gan": {
        "lambda": 0.2,
        "tau": 1.5,
        "alpha": 0.3,
        "beta": 0.1,
        "margin": 0.01,
        "unsupervised_weight": 0.1,
        "teaching": 1.5,
        **OPTIMIZER_CHANGES,
    },
    "moe-slu": {"gamma": 50, "head_learning_rate": 0.001, **OPTIMIZER_CHANGES},
}
# Non-default values of the searched parameters that a cohort shares, by method name.
COHORT_CHANGES = {"dri-gan": {}, "moe-slu": {"lambda": 0.9, "tau": 0.05, "pooling": "mean"}}


@pytest.fixture
def spec_file(method_name, tiny_specs):
    return tiny_specs[method_name]


@pytest.fixture
def member_changes(method_name):
    return MEMBER_CHANGES[method_name]


def select_member_losses(losses, member):
    return [{name: values[member] for name, values in terms.items()} for terms in losses]


def get_first_moments(state):
    """Return Adam's first moments, which are moving averages of the gradients."""
    return torch.cat([tensor[1] for tensor in state.values()])


def test_loading_the_built_in_methods_does_not_import_torch():
    script = (
        "import sys, slutune.training.protocol\n"
        "from slutune.methods.registry import BUILT_IN_METHODS, load_method\n"
        "for name in BUILT_IN_METHODS: load_method(name)\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_context_and_stages_can_be_pickled_for_ray(create_harness):
    harness = create_harness()
    stages = harness.resolved_spec.get_stages(harness.task)
    context, restored_stages = cloudpickle.loads(cloudpickle.dumps((harness.context, stages)))
    assert type(context.method) is type(harness.context.method)
    assert context.task.table.equals(harness.context.task.table)
    assert [stage.missing() for stage in restored_stages] == [stage.missing() for stage in stages]


def test_learner_overfits_one_batch(create_harness):
    harness = create_harness()
    learner = harness.create_learner({"dropout": 0, "learning_rate": 0.005})
    learner.rows = learner.rows[:9]
    train_steps(learner, step_count=120, row_count=12)
    scorer = Scorer(harness.resolved_spec.table.slice(0, 9), harness.context.task.intents)
    predictions = learner.predict(scorer.texts)[0]
    assert scorer.compute_scores(predictions)["accuracy"] == 1
    if predictions.slots is not None:  # Before alignment, which drops values that ASR removed.
        rows = harness.resolved_spec.table["slots"].to_pylist()[:9]
        expected_slots = [[(slot["type"], slot["value"]) for slot in slots] for slots in rows]
        assert [predictions.slots[i] for i in scorer.hypothesis_indices] == expected_slots


def test_member_results_equal_those_in_a_cohort_of_one(create_harness, member_changes):
    harness, members = create_harness(), [{}, member_changes]
    cohort_learner = harness.create_learner(*members)
    cohort_losses = train_steps(cohort_learner)
    for member, changes in enumerate(members):
        single_learner = harness.create_learner(changes)
        expected_losses = select_member_losses(train_steps(single_learner), 0)
        assert_close(select_member_losses(cohort_losses, member), expected_losses)
        assert_close(cohort_learner.state(member), single_learner.state(0))


def test_every_searched_parameter_changes_the_gradients(
    create_harness, method_name, member_changes
):
    harness, cohort_changes = create_harness(), COHORT_CHANGES[method_name]
    method = harness.resolved_spec.method
    assert method.per_member - {"patience"} == member_changes.keys()
    assert method.space.keys() <= member_changes.keys() | cohort_changes.keys()

    # Members 0 and 1 are identical, so their difference measures the numerical noise.
    cohort_learner = harness.create_learner(
        {}, {}, *({name: value} for name, value in member_changes.items())
    )
    train_steps(cohort_learner, step_count=10)
    moments = {
        name: get_first_moments(cohort_learner.state(member))
        for member, name in enumerate(member_changes, start=2)
    }
    for name, value in cohort_changes.items():
        learner = harness.create_learner({name: value})
        train_steps(learner, step_count=10)
        moments[name] = get_first_moments(learner.state(0))

    baseline, duplicate = (get_first_moments(cohort_learner.state(member)) for member in (0, 1))
    noise = (baseline - duplicate).norm() + 1e-6 * baseline.norm()
    assert [name for name in moments if (moments[name] - baseline).norm() < 100 * noise] == []


def test_diverging_member_does_not_affect_the_others(create_harness):
    harness = create_harness()
    cohort_learner = harness.create_learner({"learning_rate": 1e30}, {})
    single_learner = harness.create_learner({})
    losses = train_steps(cohort_learner, step_count=4)
    train_steps(single_learner, step_count=4)
    assert not all(term[0].isfinite() for term in losses[-1].values())
    assert_close(cohort_learner.state(1), single_learner.state(0))
    assert len(cohort_learner.predict(get_distinct_texts(harness.context.task.table)[:5])) == 2


def test_removing_a_member_does_not_affect_the_others(create_harness, member_changes):
    harness = create_harness()
    cohort_learner = harness.create_learner({}, member_changes)
    single_learner = harness.create_learner(member_changes)
    train_steps(cohort_learner, step_count=2)
    cohort_learner.keep([1])
    train_steps(cohort_learner, step_count=2, start=2)
    train_steps(single_learner, step_count=4)
    assert_close(cohort_learner.state(0), single_learner.state(0))


def test_resumed_training_equals_uninterrupted_training(create_harness):
    harness = create_harness()
    original_learner, resumed_learner = harness.create_learner({}), harness.create_learner({})
    train_steps(original_learner, step_count=2)
    resumed_learner.restore(0, original_learner.state(0))
    torch.testing.assert_close(
        train_steps(resumed_learner, start=2),
        train_steps(original_learner, start=2),
        rtol=0,
        atol=0,
    )


def test_saved_model_predicts_the_same_as_the_learner(create_harness, member_changes):
    harness = create_harness()
    learner = harness.create_learner({}, member_changes)
    train_steps(learner, step_count=10)
    params = harness.resolved_spec.method.params(**harness.get_params(**member_changes))
    model_directory = harness.context.get_model_directory(0)
    model_files = serialize_model(harness.context, params, learner.export(1))
    model_directory.commit_files({**learner.files, **model_files})

    texts = get_distinct_texts(select_splits(harness.resolved_spec.table, "dev"))
    actual = Model.load(model_directory).predictor.predict(texts)
    expected = learner.predict(texts)[1]
    assert actual.intent_indices.tolist() == expected.intent_indices.tolist()
    assert actual.slots == expected.slots
    assert actual.logits == pytest.approx(expected.logits, abs=1e-4)


def test_prediction_for_a_hypothesis_is_independent_of_its_reference(create_harness):
    harness = create_harness()
    learner = harness.create_learner({})
    train_steps(learner, step_count=10)
    dev_rows = select_splits(harness.resolved_spec.table, "dev")
    hypotheses = dev_rows["asr"].to_pylist()
    [separate] = learner.predict(hypotheses)
    [combined] = learner.predict(hypotheses + dev_rows["text"].to_pylist())
    assert separate.logits == pytest.approx(combined.logits[: len(hypotheses)], abs=1e-5)
    assert separate.slots == (combined.slots and combined.slots[: len(hypotheses)])
    assert len(learner.predict([])[0].intent_indices) == 0  # a worker's dev shard may be empty


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_bf16_losses_are_close_to_fp32(create_harness, method_name, device_type, tmp_path):
    if device_type == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    changes = {"dropout": 0}
    if device_type == "cuda" and method_name == "dri-gan":
        changes["gan"] = False  # CUDA's random number generator produces different noise
    losses = []
    for device in (Device(torch.device(device_type), torch.bfloat16, "auto"), CPU_DEVICE):
        harness = create_harness(stage_directory=tmp_path / str(device))
        losses.append(train_steps(harness.create_learner(changes, device=device)))
    torch.testing.assert_close(*losses, rtol=0.05, atol=0.05, check_device=False)


def test_two_workers_give_the_same_results_as_one(
    create_harness, method_name, member_changes, tmp_path, forkserver
):
    overrides = ["data.labelled_fraction=0.5"]
    if method_name == "moe-slu":
        overrides.append("params.dropout=0")
    # An empty stage store makes the two workers run the pre-training too.
    harness = create_harness(*overrides, stage_directory=tmp_path / "stages")
    members = [{}, member_changes]
    batch_sizes = [23, 1]  # unequal shards, then an empty shard
    arguments = harness, members, batch_sizes, tmp_path
    torch.multiprocessing.start_processes(
        run_worker, arguments, WORLD_SIZE, start_method=forkserver.get_start_method()
    )
    for batch_size in batch_sizes:
        learner = create_harness(*overrides).create_learner(*members)
        expected_losses = train_steps(learner, row_count=batch_size)
        for rank in range(WORLD_SIZE):
            losses, state = torch.load(tmp_path / f"{batch_size}-{rank}.pt")
            assert_close(losses, expected_losses)
            assert_close(get_first_moments(state), get_first_moments(learner.state(1)))
