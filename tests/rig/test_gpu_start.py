"""What a first run on a GPU depends on, as far as it shows without one."""

import os
import sys

import pytest
import torch

import fsdp_compat
from fsdp_compat import Harm, rig
from fsdp_compat.engine import versions
from fsdp_compat.rig.launcher import Job, Launcher
from tests.matrix import gpu, results

# CUDA's rule for forks, and an H100's answers.
MOCKED_CARD = """
import os, types, torch

started_in = []

def start():
    started_in.append(os.getpid())
    if started_in[0] != os.getpid():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

card = types.SimpleNamespace(name="H100", major=9, minor=0, multi_processor_count=132, total_memory=80 << 30)
torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
torch.cuda._lazy_init, torch.cuda._get_device_properties = start, lambda index: card
torch._C._cuda_getDevice = lambda: 0
"""


def use_the_card(preloaded):
    assert set(preloaded) <= set(sys.modules)
    assert int(os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"]) < 1000
    torch.cuda.init()
    return [torch.cuda.get_device_capability(), sys.modules["asks"].CAPABILITY]


@pytest.mark.long
@pytest.mark.stacks("latest", "v4.57", "clients")
@pytest.mark.skipif(rig.has_gpu(), reason="every other test shows it")
def test_ranks_can_start_cuda_after_libraries_have_asked_about_the_card(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(MOCKED_CARD)
    (tmp_path / "asks.py").write_text("import torch\nCAPABILITY = torch.cuda.get_device_capability()")
    (tmp_path / "starts.py").write_text("import torch\ntorch.cuda.init()")
    monkeypatch.syspath_prepend(tmp_path)
    optional = {"torchao": "torchao.optim", "diffusers": "diffusers.models.unets", "bitsandbytes": "bitsandbytes"}
    preloaded = [
        "transformers.trainer",
        *(name for package, name in optional.items() if versions.version_text(package)),
    ]
    with Launcher("gloo", preload=["asks", "starts"]) as launcher:
        outcome = launcher.run(Job(use_the_card, (preloaded,), ranks=1))
    assert outcome.values == [[[9, 0], [9, 0]]], f"{outcome}\n{outcome.log}"


def test_the_core_patches_the_silent_faults_and_the_cost_of_a_step_come_first():
    work, harms = gpu.work(), {one.id: one.patch.harm for one in fsdp_compat.status()}
    first = work[: work.index(gpu.Item("step"))]
    assert {item.name for item in first} == {*gpu.CORE, *(name for name in harms if harms[name] is Harm.SILENTLY_WRONG)}
    assert {item.name for item in first if not item.is_brief} == set(gpu.CORE)
    assert {item.name for item in work if item == gpu.Item(item.name)} - set(gpu.BENCHMARKS) == set(harms)


def test_a_brief_measurement_leaves_the_whole_one_to_do():
    brief, whole = ({"cases": {"job": dict.fromkeys(sides, "right")}} for sides in (["patched"], ["patched", "stock"]))
    assert [gpu.Item("id").is_done(one) for one in (None, brief, whole)] == [False, False, True]
    assert [gpu.Item("id", is_brief=True).is_done(one) for one in (None, brief, whole)] == [False, True, True]


def test_the_benchmark_of_lora_needs_peft(monkeypatch):
    assert gpu.Item("t5") in gpu.work()
    version_text = versions.version_text
    monkeypatch.setattr(versions, "version_text", lambda package: None if package == "peft" else version_text(package))
    assert gpu.Item("t5") not in gpu.work()


def test_a_benchmark_that_fails_is_recorded_as_broken(monkeypatch):
    def fail(backend):
        raise SystemExit("crash")

    monkeypatch.setitem(gpu.BENCHMARKS, "step", fail)
    assert results.verdict(gpu.benchmark("step", "sim")) is results.Verdict.BROKEN
