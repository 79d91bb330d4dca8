"""A subprocess entry point. A spawned process cannot import it from a test module."""

import torch

from slutune.methods.base import Runtime
from slutune.methods.moe_slu.learner import MoeSluLearner
from sweep_harness import CPU_DEVICE, SINGLE_PROCESS, RecordingMonitor


def run_pretraining(params, task, barrier):
    """Create a learner after `barrier`, and return the activities that its monitor recorded."""
    torch.set_num_threads(1)
    monitor = RecordingMonitor()
    barrier.wait()
    MoeSluLearner([params], task, Runtime(CPU_DEVICE, SINGLE_PROCESS, monitor, 60))
    return list(monitor)
