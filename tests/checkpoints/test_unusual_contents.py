"""Models, optimizers and exports with unusual contents are saved and loaded as on stock libraries."""

import copy
import gc
import json

import pytest
import torch
import torch.distributed as dist
import transformers as tf
from accelerate import Accelerator
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from fsdp_compat import rig
from fsdp_compat.engine.messages import is_announced
from fsdp_compat.scenarios import jobs, reference, saving, toys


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

    class Probe:
        def __init__(self, model):
            self.model = model

        def __del__(self):
            closed.append(True)

    jobs.launch(1, sync_module_states=False)
    model = toys.llama()
    model.graph, model.probe = Graph(), Probe(model)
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


def export_with_a_head_of_its_own():
    jobs.launch(2)
    accelerator, model, _ = jobs.prepare(toys.llama(tied=True))
    state = accelerator.get_state_dict(model)
    if rig.rank() == 0:
        model.config.tie_word_embeddings = False
        state["lm_head.weight"] = state["lm_head.weight"].clone()
        model.save_pretrained(rig.scratch() / "export", state_dict=state)
        assert {"lm_head.weight", "model.embed_tokens.weight"} <= saving.tensors_in(rig.scratch() / "export").keys()
    dist.barrier()


def replaced_get_state_dict():
    saving.launch(2, "")
    trainer, want = saving.trainer("", max_steps=1), reference.adam(saving.build(""), saving.batch(""), 1)
    trainer.train()
    gather = trainer.accelerator.get_state_dict
    trainer.accelerator.get_state_dict = lambda model: {name: value / 2 for name, value in gather(model).items()}
    trainer.save_model(str(rig.scratch() / "final"))
    want.load_state_dict({name: value / 2 for name, value in want.state_dict().items()})
    saving.expect_saved(rig.scratch() / "final", want)


def state_that_the_script_adds():
    saving.launch(2, "")
    loop = saving.Loop("")
    loop.train(1)
    for state in loop.optimizer.state.values():
        state["norms"] = torch.arange(3.0)
    resume(loop.accelerator)
    assert {tuple(state["norms"].tolist()) for state in loop.optimizer.state.values()} == {(0, 1, 2)}
    loop.train(1)
    loop.expect_steps(2)


def notes_on_a_deleted_optimizer():
    saving.launch(2, "")
    folder = saving.checkpointed("")
    saving.on_rank_0((folder / "optimizer.bin").unlink)
    saving.on_rank_0((folder / "scheduler.pt").unlink)
    saving.on_rank_0((folder / "optimizer_config.json").touch)
    with pytest.warns(Warning, match="holds only a model"):
        saving.trainer("").train(resume_from_checkpoint=str(folder))


def unsharded_adapter_on_one_rank():
    from peft import get_peft_model_state_dict

    rig.start()
    model = toys.lora(toys.llama())
    want = get_peft_model_state_dict(model)
    adapter = [p for p in model.parameters() if p.requires_grad]
    wrapped = FSDP(model, use_orig_params=True, ignored_states=adapter, device_id=rig.device())
    saving.on_rank_0(lambda: torch.testing.assert_close(get_peft_model_state_dict(wrapped.module), want))


def loading_more_than_the_adapter_is_reported():
    from accelerate.utils import load_fsdp_model, save_fsdp_model

    saving.launch(2, "sharded")
    for flags in ("lora", "unfrozen"):
        loop = saving.Loop(flags)
        for call in (save_fsdp_model, load_fsdp_model):
            plugin, folder = loop.accelerator.state.fsdp_plugin, str(rig.scratch() / flags)
            call(plugin, loop.accelerator, loop.model, folder, adapter_only=True)
        assert is_announced("resume-weights") == (flags == "unfrozen")


def buffer_of_one_rank():
    jobs.launch(2, cpu_ram_efficient_loading=True)
    model = toys.llama()
    if rig.rank() == 0:
        model.register_buffer("statistics", torch.zeros(4), persistent=False)
    else:
        model.model.rotary_emb.inv_freq.zero_()
    jobs.prepare(model)
    assert model.model.rotary_emb.inv_freq.equal(toys.llama().model.rotary_emb.inv_freq)


def loaded_in_another_dtype(stored):
    jobs.launch(1, cpu_ram_efficient_loading=True)
    return tf.LlamaForCausalLM.from_pretrained(jobs.on_disk(stored.bfloat16()), dtype=torch.float32)


def replaced_unread_weight():
    from accelerate.utils import set_module_tensor_to_device

    model = loaded_in_another_dtype(toys.llama())
    set_module_tensor_to_device(model, "lm_head.weight", "cpu", torch.ones(model.lm_head.weight.shape))
    assert model.lm_head.weight.eq(1).all()


def copied_parts_of_a_blank_model():
    stored, copies = toys.llama(tied=True), {}
    model = loaded_in_another_dtype(stored)
    head, whole = copy.deepcopy(model.lm_head, copies), copy.deepcopy(model)
    assert [value for value in copies.values() if isinstance(value, nn.Module)] == [head]
    for layer in (head, whole.lm_head, model.lm_head):
        assert layer(torch.eye(layer.in_features)).equal(stored.lm_head.weight.T.float())
    assert whole.model.norm.weight.eq(1).all()


def average_copied_to_the_host():
    from diffusers.training_utils import EMAModel

    rig.start()
    model = FSDP(toys.llama(), use_orig_params=True, device_id=rig.device())
    average, best = EMAModel(model.parameters()), [torch.zeros_like(p) for p in model.parameters()]
    average.step(model.parameters())
    average.copy_to(best)
    torch.testing.assert_close(best, average.shadow_params)


JOBS = [
    export_with_a_head_of_its_own,
    replaced_get_state_dict,
    state_that_the_script_adds,
    notes_on_a_deleted_optimizer,
    unsharded_adapter_on_one_rank,
    loading_more_than_the_adapter_is_reported,
    buffer_of_one_rank,
    replaced_unread_weight,
    pytest.param(copied_parts_of_a_blank_model, marks=pytest.mark.stacks("v4.57")),
    pytest.param(average_copied_to_the_host, marks=pytest.mark.stacks("clients")),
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
