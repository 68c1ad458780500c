"""`fit`: its figures against real runs on the simulated accelerator, its advice, and what it refuses."""

import argparse
import json
import os
import subprocess
import sys

import pytest

import stacks
from fsdp_compat import FsdpCompatError
from fsdp_compat.tools.commands import fit as command
from fsdp_compat.tools.fit import procedure
from fsdp_compat.tools.fit.advice import Search
from fsdp_compat.tools.fit.plan import FitPlan
from fsdp_compat.tools.fit.report import Estimate
from tests.benchmarks.fit import jobs, real
from tests.benchmarks.fit.jobs import CASES, Case

GIB = 1 << 30
PARTS = ("weights", "gradients", "optimizer", "gathered", "activations")
IN_CI = {
    Case("llama", "fsdp1", 16, "--offload"),
    Case("llama", "fsdp2", 128, "--activation-checkpointing"),
    Case("llama", "fsdp1-fp32", 8, "--optimizer adamw_torch"),
    Case("bert", "fsdp1", 128),
}
SMALL = Case("llama", None, 16)


@pytest.fixture
def fit(launcher, tmp_path):
    return lambda case: procedure.fit(case.parsed(tmp_path), launcher)


def as_parameter(case):
    marks = [pytest.mark.stacks("clients")] if "bit" in case.options else []
    return pytest.param(case, id=str(case), marks=marks if case in IN_CI else [*marks, pytest.mark.long])


@pytest.mark.parametrize("case", [as_parameter(case) for case in CASES])
def test_the_peak_is_that_of_a_real_run(launcher, device, fit, case):
    report = fit(case)
    held = report.estimate.bytes
    assert held["peak"] == pytest.approx(real.peak(launcher, report.plan), rel=0.05)
    assert held["peak"] == sum(held[part] for part in PARTS)


def attend_on_both():
    import torch

    from fsdp_compat.rig.sim import fused

    fused.enable()
    given, found = torch.randn(3, 1, 2, 256, 4), []
    for place in ("cpu", "sim"):
        inputs = given.to(place, copy=True).requires_grad_()
        output = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
        torch.nn.functional.silu(output).sum().backward()
        found.append((output.cpu(), inputs.grad.cpu()))
    torch.testing.assert_close(*found)
    return torch.sim.max_memory_allocated()


def test_the_real_run_s_attention_is_right_and_holds_no_scores(on_ranks, device):
    assert on_ranks(attend_on_both, ranks=1, needs_device=True)[0] < 256 * 256 * 4


@pytest.mark.stacks("latest", "v4.44")
def test_the_parts_are_those_that_the_model_s_size_gives(fit):
    report = fit(Case("llama", "fsdp1-flat", 512, "--optimizer adamw_torch", ranks=16))
    held, most = report.estimate.bytes, report.estimate.most_bytes
    parameters = report.estimate.explain["parameters"]
    root = 2 * 1000 * 128 + 128
    assert report.estimate.when == "in the loss or its gradient"
    assert held["weights"] == pytest.approx(4 * parameters / 16, rel=0.01)
    assert held["optimizer"] == pytest.approx(2 * 4 * parameters / 16, rel=0.01)
    assert held["gathered"] == pytest.approx(2 * root, rel=0.01)
    assert held["gradients"] < 100 < 4 * parameters / 16 < most["gradients"]
    assert 2 * 4 * 2 * 511 * 1000 <= held["logits"] < held["activations"]
    assert held["host_loading"] >= 4 * parameters > 20 * held["host_training"]


@pytest.mark.long
@pytest.mark.parametrize("config", ["fsdp1", "fsdp2"])
def test_whole_gradients_are_not_taken_for_activations(fit, config):
    estimate = fit(Case("llama", config, 2, "--accumulation 9 --ram-efficient-loading", ranks=16)).estimate
    held, parameters = estimate.bytes, estimate.explain["parameters"]
    assert held["gradients"] > 2 * parameters > 10 * held["activations"]
    assert held["weights"] < 1.05 * 4 * parameters / 16 < held["gathered"]
    assert estimate.explain["settings"]["accumulation_steps"] == "9"


@pytest.mark.stacks("v4.54")
def test_stock_lora_keeps_the_model_gathered_with_the_cache_on(fit):
    stock, patched = (fit(Case("llama-deep", None, 4, f"--lora-rank 8 {flag}", 8)).estimate for flag in ("--stock", ""))
    whole = 2 * stock.explain["parameters"]
    assert stock.bytes["gathered"] > 0.9 * whole and patched.most_bytes["gathered"] < 0.2 * whole
    assert stock.bytes["peak"] > 2 * patched.bytes["peak"]


@pytest.mark.long
@pytest.mark.parametrize("config", ["fsdp1", "fsdp2"])
def test_the_patches_hold_no_more_weights_during_the_wrap_than_stock(fit, config):
    cases = (Case("llama-deep", config, 4, flag, 8) for flag in ("--stock", ""))
    stock, patched = (fit(case).estimate.most_bytes["weights"] for case in cases)
    assert patched <= 1.01 * stock


@pytest.mark.long
def test_the_command_exits_with_1_and_its_advice_holds(fit, tmp_path):
    case = Case("llama", None, 1 << 19, "--gpu-memory 22GB", batch_size=2)
    words = [sys.executable, "-m", "fsdp_compat", "fit", "--json", *case.words(tmp_path)]
    done = subprocess.run(words, env=os.environ | {"PYTHONPATH": str(stacks.ROOT)}, capture_output=True, text=True)
    found = json.loads(done.stdout)
    assert (done.returncode, found["fits"]) == (1, False)
    assert found["needed"] == found["bytes"]["peak"] + found["margin"] > found["gpu_memory"] == 22 * GIB
    peaks = {" ".join(change["changes"]): change["peak"] for change in found["changes"]}
    assert {"--activation-checkpointing", "--batch-size 1", f"--sequence-length {1 << 18}"} == set(peaks)
    report = fit(case._replace(batch_size=1))
    assert report.fits and report.estimate.bytes["peak"] == peaks["--batch-size 1"]
    lines = str(report).splitlines()
    assert lines[0].startswith("FITS") and len(lines) <= 35 and max(map(len, lines)) <= 80


def modelled(plan, words=""):
    """A job with 64 GiB of state over its ranks, and 8 GiB of activations for each row of 1,024 tokens."""
    state = 64 * GIB // plan.ranks * (not plan.offload)
    rows = 8 * GIB * plan.batch_size * plan.sequence_length // 1024 // (4 if plan.activation_checkpointing else 1)
    held = dict.fromkeys(PARTS, 0) | {"weights": state, "activations": rows, "peak": state + rows}
    explained = {"settings": {"activation_checkpointing": "False", "cpu_offload": "False"}, "findings": []}
    return None if plan.lora_rank else Estimate(held, held, "", "sgd", explained)


@pytest.mark.parametrize(
    ("gibibytes", "expected"),
    [
        (74, [["--activation-checkpointing"], ["--batch-size 4"], ["--offload"], ["--sequence-length 512"]]),
        (30, [["--activation-checkpointing", "--offload"]]),
        (9, [["--activation-checkpointing", "--batch-size 3", "--offload"]]),
        (2.1, []),
    ],
)
def test_advice_is_each_smallest_change_or_else_a_set_with_none_to_spare(gibibytes, expected):
    plan = FitPlan("model", ranks=2, batch_size=8, sequence_length=1024)
    found = Search(plan, modelled(plan), gibibytes * GIB, modelled).changes()
    assert [change.changes for change in found] == expected


def test_advice_follows_a_peak_that_moves_to_the_wrap():
    def loads_whole(plan, words=""):
        if (estimate := modelled(plan)) and estimate.bytes["peak"] < 90 * GIB and not plan.ram_efficient_loading:
            held = dict.fromkeys(PARTS, 0) | {"weights": 90 * GIB, "peak": 90 * GIB}
            return Estimate(held, held, "while the model is sharded", "sgd", estimate.explain)
        return estimate

    plan = FitPlan("model", ranks=2, batch_size=8, sequence_length=1024)
    (found,) = Search(plan, loads_whole(plan), 80 * GIB, loads_whole).changes()
    assert found.changes == ["--activation-checkpointing", "--ram-efficient-loading"]


def test_hybrid_sharding_takes_a_machine_s_size_from_the_config(fit, monkeypatch):
    monkeypatch.setitem(jobs.CONFIGS, "two", jobs.CONFIGS["fsdp1-hybrid"] | {"num_machines": 2, "num_processes": 8})
    assert fit(Case("llama", "two", 8, ranks=32)).estimate.explain["settings"]["shards"] == "4"


@pytest.mark.parametrize(
    ("model", "config", "options", "complaint"),
    [
        ({"model_type": "unheard-of"}, {}, "", "cannot be read.*unheard-of"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, {}, "", "code of its own"),
        ({"model_type": "vit"}, {}, "", "vit is no text model"),
        ({"model_type": "whisper"}, {}, "", "whisper's encoder takes no text"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, {}, "", "stored quantized, with gptq"),
        (jobs.MODELS["gpt2"] | {"n_positions": 8}, {}, "", "8 positions.*--sequence-length"),
        ({}, {"mixed_precision": "fp8"}, "", "(?i)fp8"),
        ({}, {"dynamo_config": {"dynamo_backend": "INDUCTOR"}}, "", "torch.compile"),
        ({}, {"parallelism_config": {"parallelism_config_tp_size": 2}}, "", "tensor parallelism"),
        ({}, {"distributed_type": "MULTI_GPU", "fsdp_config": {}}, "", "FSDP"),
        ({}, {}, "--load-in-4bit", "Give --lora-rank"),
        ({}, {}, "--lora-rank 2 --lora-targets absent", "absent.*--lora-targets"),
        ({}, {}, "--optimizer paged_adamw_8bit", "paged optimizer"),
        ({}, {}, "--optimizer adamx", "adamx.*adamw_torch"),
    ],
)
def test_what_cannot_be_measured_is_refused_by_name(fit, monkeypatch, model, config, options, complaint):
    monkeypatch.setitem(jobs.MODELS, "odd", model if "model_type" in model else jobs.MODELS["llama"] | model)
    monkeypatch.setitem(jobs.CONFIGS, "odd", jobs.CONFIGS["fsdp2"] | config)
    with pytest.raises(FsdpCompatError, match=complaint):
        fit(Case("odd", "odd" if config else None, 16, options))


def test_a_missing_folder_is_named(launcher, tmp_path):
    with pytest.raises(FsdpCompatError, match=r"absent.*no folder here"):
        procedure.measure(launcher, FitPlan(str(tmp_path / "absent"), 2, 1, 8))


def pick_by_weights():
    import torch

    from fsdp_compat.rig.sim.hollow.operations import Operations

    with Operations():
        torch.nonzero(torch.nn.Linear(4, 4)(torch.ones(4)) > 0)


def test_a_shape_that_depends_on_the_weights_is_not_made_up(launcher):
    outcome = launcher.run(procedure.Job(pick_by_weights, ranks=1))
    assert "FsdpCompatError: the size of aten.nonzero" in outcome.detail


@pytest.mark.parametrize(("text", "size"), [("80GB", 80 * GIB), ("79.5 GiB", 79.5 * GIB), ("24576mib", 24 * GIB)])
def test_sizes_are_read_as_cards_are_sold(text, size):
    command.configure(parser := argparse.ArgumentParser())
    words = ["--ranks=2", "--batch-size=1", "--sequence-length=8", "model", "--gpu-memory", text]
    assert parser.parse_args(words).gpu_memory == size


@pytest.mark.parametrize("words", ["--gpu-memory 80", "--gpu-memory 0GB", "--accumulation 0", "--lora-rank 1.5"])
def test_bad_numbers_are_explained(tmp_path, capsys, words):
    with pytest.raises(SystemExit, match="2"):
        SMALL._replace(options=words).parsed(tmp_path)
    assert f"{words.split()[1]!r} is no" in capsys.readouterr().err


def test_a_training_job_loads_none_of_it():
    script = "import sys, fsdp_compat; fsdp_compat.explain; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=stacks.ROOT, text=True)
    assert "tools.explain" in loaded and "tools.fit" not in loaded and "hollow" not in loaded


def test_the_command_itself_loads_no_torch():
    script = "import sys; from fsdp_compat.tools.fit import procedure; procedure.launch().close(); print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", script], cwd=stacks.ROOT, text=True).split()
