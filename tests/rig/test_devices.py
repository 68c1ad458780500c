"""Jobs in which host and device are different places: on GPUs, or else on the simulated accelerator."""

import copy
import dataclasses
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist

import stacks
from fsdp_compat import FsdpCompatWarning, rig
from fsdp_compat.scenarios import jobs, meta_init, reference, sampling, saving, toys, uneven_use
from fsdp_compat.scenarios.case import cases_of

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.stacks("latest", "v4.57")]
STOCK = {"FSDP_COMPAT_DISABLE": "all"}
SLICE = """
offload  sharded-generate         unwrapped-2-lora
offload  sharded-generate         raw-1-llama
offload  skipped-units            text_only_ranks-2
offload  unused-parameters-fsdp1  experts
offload  resume-optimizer         resume-1-sharded
offload  trainer-save-model       save_model-2-sharded+tied
fp16     resume-optimizer         resume-2-sharded
fp16     unused-parameters-fsdp1  experts
meta     resume-weights           resume-1-lora
"""


@pytest.mark.long
@pytest.mark.parametrize(("variant", "patch_id", "name"), [line.split() for line in SLICE.strip().splitlines()])
def test_a_slice_of_the_matrix(launcher, variant, patch_id, name):
    (case,) = (case for case in cases_of(patch_id) if case.name == name)
    outcome = launcher.run(dataclasses.replace(case.patched(patch_id), variant=variant, needs_device=True))
    assert outcome.right and outcome.is_varied, f"{outcome}\n{outcome.log}"


def misplace():
    rig.start()
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=rig.device()) + torch.ones(2)
    with pytest.raises(RuntimeError, match=r"(?i)no backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(2))


def test_the_host_is_another_place(on_ranks):
    on_ranks(misplace, needs_device=True)


def only_rank_0_on_its_device(tied, has_host_backend):
    """`to` gives each layer a buffer of its own on rank 0, while the other ranks' layers share one."""

    def build():
        model, table = toys.llama(tied=tied), torch.arange(8.0)
        for layer in model.model.layers:
            layer.register_buffer("table", table)
        return model

    jobs.launch(1) if has_host_backend else rig.start()
    batch = toys.lm_batch(2)
    want = reference.sgd(build(), batch)
    with torch.device("meta" if rig.rank() else "cpu"):
        model = build()
    options = {"sync_module_states": True, "param_init_fn": meta_init.to_empty, "device_id": None}
    model = jobs.shard(1, model if rig.rank() else model.to(rig.device()), **options)
    model(**toys.mine(batch)).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return reference.expect_weights(model, want)


@pytest.mark.parametrize(
    ("tied", "has_host_backend", "env"), [(False, True, STOCK), (False, False, {}), (True, True, {})]
)
def test_meta_ranks_take_rank_0s_ties_and_no_others(on_ranks, tied, has_host_backend, env):
    on_ranks(only_rank_0_on_its_device, tied, has_host_backend, env=env, needs_device=True)


def never_set_device():
    rig.start()
    getattr(torch, rig.device().type).set_device(0)
    model = jobs.shard(1, toys.llama(), sync_module_states=True)
    model.save_pretrained(rig.scratch() / "saved")
    getattr(torch, rig.device().type).set_device(rig.device())
    return saving.expect_saved(rig.scratch() / "saved", toys.llama())


def test_device_id_need_not_be_the_current_device(on_ranks):
    on_ranks(never_set_device, needs_device=True)


def generate_after_training():
    jobs.launch(2, offload_params=True)
    batch = toys.lm_batch(2)
    want, trainer = reference.adam(toys.llama(), batch), jobs.trainer(toys.llama(), batch)
    trainer.train()
    return sampling.expect_same(sampling.samples(trainer.model.eval()), sampling.samples(want))


def test_an_offloaded_model_generates(on_ranks):
    on_ranks(generate_after_training, needs_device=True)


def offload_key():
    rig.start()
    batch, config = toys.lm_batch(2), {"version": 2, "offload_params": True}
    with pytest.warns(FsdpCompatWarning, match="needs a CPU back end"):
        warnings.simplefilter("always")
        trainer = jobs.trainer(toys.llama(), batch, fsdp="full_shard auto_wrap", fsdp_config=config, max_grad_norm=99)
    trainer.train()
    return reference.expect_weights(trainer.model, reference.adam(toys.llama(), batch))


def test_an_ignored_offload_key_stays_off_without_a_host_backend(on_ranks):
    on_ranks(offload_key, needs_device=True)


def clip_and_keep_gradients(fsdp, flags):
    """The ranks skip units, and `zero_grad` leaves zeros on the host."""
    rig.start()
    alone = uneven_use.Routed().to(rig.device())
    blocks, options = (uneven_use.Mixture, uneven_use.Expert), uneven_use.options(fsdp, ("offload", flags))
    model = jobs.shard(fsdp, copy.deepcopy(alone), *blocks, **options)
    for trained, ranks in ((alone, range(rig.world())), (model, [rig.rank()])):
        optimizer = torch.optim.SGD(trained.parameters(), lr=0.5)
        for step in range(5):
            for rank in ranks:
                (trained(**toys.on_device(uneven_use.routed_inputs(step, rank)))["loss"] / len(ranks)).backward()
            torch.nn.utils.clip_grad_norm_(trained.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    return reference.expect_weights(model, alone)


@pytest.mark.parametrize(("fsdp", "flags"), [(1, ""), (1, "flat"), (2, "")])
def test_offloaded_gradients_are_clipped_and_kept_with_no_host_backend(on_ranks, fsdp, flags):
    on_ranks(clip_and_keep_gradients, fsdp, flags, needs_device=True)


@pytest.mark.stacks("latest")
def test_the_gpu_command_says_that_there_is_no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = subprocess.run([sys.executable, "-m", "tests.matrix.gpu"], cwd=stacks.ROOT, text=True, capture_output=True)
    assert done.returncode == 2
    assert "torch finds no GPU" in done.stderr
