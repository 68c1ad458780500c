"""Models, optimizers and exports with unusual contents are saved and loaded as on stock libraries."""

import gc
import json

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, toys


def resume(accelerator):
    accelerator.save_state(str(rig.scratch() / "state"))
    dist.barrier()
    accelerator.load_state(str(rig.scratch() / "state"))


def finalizer_and_sparse_buffer():
    closed = []

    class Graph(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("edges", torch.eye(4).to_sparse())

        def __del__(self):
            closed.append(True)

    jobs.launch(1, sync_module_states=False)
    model = toys.llama()
    model.graph = Graph()
    if hasattr(torch.jit, "script"):
        model.activation = torch.jit.script(nn.GELU())
    accelerator, wrapped, _ = jobs.prepare(model)
    resume(accelerator)
    state = accelerator.get_state_dict(wrapped)
    gc.collect()
    assert not closed
    assert rig.rank() or state["graph.edges"].to_dense().equal(torch.eye(4))


def scripted_buffers(fsdp):
    from safetensors.torch import load_file

    jobs.launch(fsdp)
    model = toys.llama()
    model.front = torch.jit.script(nn.BatchNorm1d(4, affine=False)) if hasattr(torch.jit, "script") else nn.Identity()
    want = {name: value.clone() for name, value in model.state_dict().items()}
    accelerator, wrapped, _ = jobs.prepare(model)
    resume(accelerator)
    state = accelerator.get_state_dict(wrapped)
    accelerator.unwrap_model(wrapped).save_pretrained(rig.scratch() / "final")
    if rig.rank() == 0:
        for saved in (state, load_file(rig.scratch() / "final" / "model.safetensors")):
            torch.testing.assert_close(dict(saved), want)


@pytest.mark.long
@pytest.mark.stacks("v4.57")
@pytest.mark.parametrize("fsdp", [1, 2])
def test_a_torchscript_module_may_have_buffers(on_ranks, fsdp):
    on_ranks(scripted_buffers, fsdp)


def settings_of_a_group():
    jobs.launch(2, state_dict_type="SHARDED_STATE_DICT")
    accelerator, model = Accelerator(), toys.llama()
    group = {"params": list(model.parameters()), "by_step": {3: 0.5}, "notes": {}, "scales": torch.arange(3.0)}
    _, optimizer = accelerator.prepare(model, torch.optim.AdamW([group]))
    resume(accelerator)
    (loaded,) = optimizer.param_groups
    assert (loaded["by_step"], loaded["notes"], loaded["scales"].tolist()) == ({3: 0.5}, {}, [0, 1, 2])


def quantized_export():
    jobs.launch(1)
    accelerator, model, _ = jobs.prepare(toys.llama())
    state = {name: value.to(torch.float8_e4m3fn) for name, value in accelerator.get_state_dict(model).items()}
    if rig.rank() == 0:
        state["lm_head.weight"] = torch.zeros(16, dtype=torch.uint8)
        accelerator.unwrap_model(model).save_pretrained(rig.scratch() / "export", state_dict=state)
        assert "float32" in json.loads((rig.scratch() / "export" / "config.json").read_text()).values()
    dist.barrier()


def trimmed_rows_in_the_background():
    import torch.distributed.checkpoint as dcp

    rig.start()
    rows = jobs.shard(2, toys.llama()).state_dict()["lm_head.weight"][:10]
    dcp.async_save({"rows": rows}, checkpoint_id=rig.scratch() / "rows").result()
    saved = {"rows": torch.zeros(rows.shape)}
    dcp.load(saved, checkpoint_id=rig.scratch() / "rows")
    assert saved["rows"].equal(toys.llama().lm_head.weight[:10])


def reference_of_another_kind():
    from trl.models import prepare_fsdp

    jobs.launch(2, transformer_cls_to_wrap="GPT2Block")
    model = prepare_fsdp(toys.llama().bfloat16(), Accelerator(mixed_precision="bf16"))
    assert {(weight.dtype, weight.requires_grad) for weight in model.parameters()} == {(torch.bfloat16, True)}


JOBS = [
    finalizer_and_sparse_buffer,
    settings_of_a_group,
    quantized_export,
    trimmed_rows_in_the_background,
    reference_of_another_kind,
]


@pytest.mark.long
@pytest.mark.parametrize("job", JOBS)
def test_it_stays_right(on_ranks, job):
    on_ranks(job)
