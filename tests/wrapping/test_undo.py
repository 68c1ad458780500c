"""`undo` takes off what wrapping and loading have left on a model, and the model keeps its weights."""

import copy
import weakref

import pytest
import torch
import transformers as tf
from torch import nn

import fsdp_compat
from fsdp_compat import rig
from fsdp_compat.engine import versions
from fsdp_compat.scenarios import jobs, toys


def undo_after_a_wrap():
    jobs.launch(1)
    model = toys.llama(tied=True)
    old = list(model.parameters())
    accelerator, wrapped, _ = jobs.prepare(model)
    policy = accelerator.state.fsdp_plugin.auto_wrap_policy
    assert vars(policy) and type(model._non_persistent_buffers_set) is not set
    fsdp_compat.undo()
    assert not vars(policy)
    assert {type(module._non_persistent_buffers_set) for module in wrapped.modules()} == {set}
    assert not any(weakref.getweakrefcount(parameter) for parameter in old)  # torch would refuse to swap it


def test_a_wrap_leaves_nothing(on_ranks):
    on_ranks(undo_after_a_wrap)


def undo_before_the_weights_are_read():
    jobs.launch(1, cpu_ram_efficient_loading=True)
    stored = toys.llama(tied=True).bfloat16()
    option = "dtype" if versions.matches(transformers=versions.Range("4.56")) else "torch_dtype"
    folder = jobs.on_disk(stored)
    model = tf.LlamaForCausalLM.from_pretrained(folder, **{option: torch.float32})
    assert is_marked(model) == bool(rig.rank())
    other = tf.LlamaForCausalLM.from_pretrained(folder, **{option: torch.float32})
    models = model, copy.deepcopy(other)
    fsdp_compat.undo()
    for one in models:
        assert not is_marked(one)
        for name, weight in stored.named_parameters():
            assert one.get_parameter(name).equal(weight.float()), name


def is_marked(model):
    names = [name for owner in (*model.modules(), *model.parameters()) for name in vars(owner)]
    has_hooks = any(module._forward_pre_hooks for module in model.modules())
    has_subclass = any(type(parameter) is not nn.Parameter for parameter in model.parameters())
    return has_hooks or has_subclass or any("fsdp_compat" in name for name in names)


@pytest.mark.stacks("latest", "v4.57")
def test_weights_that_wait_to_be_read_are_read(on_ranks):
    on_ranks(undo_before_the_weights_are_read)
