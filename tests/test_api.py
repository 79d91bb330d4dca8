"""`slutune.sweep` and `slutune.load` in scripts, threads and notebooks."""

import json
import os
import re
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest
from jupyter_client.manager import start_new_kernel

import slutune
from cli_runner import TESTS_DIRECTORY, Command, SweepResults, invoke_cli
from slutune.events import SweepStarted

API_PAGE = TESTS_DIRECTORY.parent / "docs" / "python.md"


@pytest.fixture
def copied_results(finished_sweep, tmp_path):
    return SweepResults(shutil.copytree(finished_sweep[1].output_directory, tmp_path / "results"))


@pytest.mark.cluster
def test_documented_examples_run_in_one_process(results_with_stages, tiny_spec, tmp_path):
    spec = json.loads(tiny_spec.read_text()) | {"name": "calls"}
    spec["search"] |= {"verdict": "off"}
    (tmp_path / "calls.yaml").write_text(json.dumps(spec))
    examples = re.findall(r"```python\n(.*?)```", API_PAGE.read_text(), re.DOTALL)
    (tmp_path / "examples.py").write_text("\n".join(examples))
    command = Command(tmp_path, "examples.py", program=[sys.executable]).wait_for_exit()
    results = SweepResults(tmp_path / "results", "calls")
    results.assert_trial_count(6)
    assert "params.lambda" in command.output
    assert re.search(r"^alarm 0\.\d+ \[\]$", command.output, re.MULTILINE)
    assert re.search(r"^trial +5 ", command.output, re.MULTILINE)
    assert command.output.splitlines()[-2:] == ["[4, 5]", "SweepInterruptedError"]


def test_sweep_from_a_thread_returns_the_typed_summary(copied_results, tiny_spec):
    spec, events = json.loads(tiny_spec.read_text()), []
    environment, handler = dict(os.environ), signal.getsignal(signal.SIGINT)

    def record_event(event):
        events.append((event, threading.current_thread().name))

    with ThreadPoolExecutor(thread_name_prefix="caller") as pool:
        options = {"out": copied_results.output_directory, "callbacks": [record_event]}
        summary = pool.submit(slutune.sweep, spec, **options).result()
    assert summary.model_dump(mode="json") == copied_results.summary
    assert summary.model_directory == copied_results.directory / "model"
    trial_values = [trial.value for trial in copied_results.trials]
    assert summary.read_trials()["value"].to_pylist() == trial_values
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        summary.name = "other"
    [(event, thread_name)] = events
    assert (type(event), event.overview.is_resumed) == (SweepStarted, True)
    assert thread_name.startswith("caller")
    assert (dict(os.environ), signal.getsignal(signal.SIGINT)) == (environment, handler)


def test_invalid_override_raises_user_error(tiny_spec, tmp_path):
    with pytest.raises(slutune.UserError, match=r"search\.trails .* Did you mean 'trials'"):
        slutune.sweep(tiny_spec, out=tmp_path, overrides={"search.trails": 2})


def test_callback_exception_stops_the_sweep_and_is_raised(tiny_spec, tmp_path):
    with pytest.raises(ZeroDivisionError):
        slutune.sweep(tiny_spec, out=tmp_path, callbacks=[lambda event: 1 / 0])
    assert not (tmp_path / "tiny" / "summary.json").exists()


def test_driver_crash_raises_sweep_error(tiny_spec, tmp_path, monkeypatch):
    (tmp_path / "crashing.py").write_text("import os\nos._exit(7)\n")
    monkeypatch.syspath_prepend(tmp_path)  # The driver must inherit it.
    with pytest.raises(slutune.SweepError, match="exited with status 7"):
        slutune.sweep(tiny_spec, out=tmp_path, overrides={"method": "crashing:Method"})


def test_import_changes_no_global_state_and_loads_no_heavy_library(tmp_path):
    script = """if True:
        import logging, os, signal, sys
        def get_state():
            handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
            return dict(os.environ), handlers, logging.root.level, logging.root.manager.disable
        state = get_state()
        import slutune
        for name in slutune.__all__:
            getattr(slutune, name)
        import slutune.cli, slutune.hub, slutune.tracking.store, slutune.orchestration.session
        print(get_state() == state, {"torch", "ray", "mlflow"} & sys.modules.keys())
    """
    command = Command(tmp_path, "-c", script, program=[sys.executable]).wait_for_exit()
    assert command.output == "True set()\n"


@pytest.mark.cluster
def test_sweep_in_a_jupyter_kernel_can_be_interrupted_and_resumed(
    results_with_stages, tiny_spec, tmp_path
):
    variables = {"JUPYTER_RUNTIME_DIR": str(tmp_path), "IPYTHONDIR": str(tmp_path / "ipython")}
    manager, client = start_new_kernel(cwd=tmp_path, env=os.environ | variables)
    options = {"search.trials": 2, "search.verdict": "off", "params.epochs": 60}
    cell = (
        "import slutune\n"
        "def print_event(event): print(type(event).__name__, flush=True)\n"
        f"slutune.sweep({str(tiny_spec)!r}, overrides={options}, callbacks=[print_event])"
    )
    event_names = []

    def interrupt_training(message):
        was_training = "TrainingProgress" in event_names
        event_names.extend(message["content"].get("text", "").split())
        if "TrainingProgress" in event_names and not was_training:
            manager.interrupt_kernel()

    try:
        reply = client.execute_interactive(cell, timeout=200, output_hook=interrupt_training)
        assert reply["content"]["ename"] == "SweepInterruptedError"
        assert "StopRequested" in event_names
        status = json.loads(invoke_cli("status", "--json", "--out", tmp_path / "results").stdout)
        assert (status["state"], status["trials"]["running"]) == ("stopped", 2)
        reply = client.execute_interactive(cell, timeout=200, output_hook=lambda message: None)
        assert reply["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    results_with_stages.assert_trial_count(2)
