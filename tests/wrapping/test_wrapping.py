"""Corrected wraps together with other options, on real ranks."""

import functools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, wrap

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys, tricky
from fsdp_compat.tools.sweep import zoo


def resume_midway(fsdp, model_name):
    def start():
        model = tricky.build(model_name)
        optimizer = torch.optim.AdamW(model.parameters(), **reference.ADAM)
        model, optimizer = accelerator.prepare(model, optimizer)
        return model, optimizer.optimizer

    from accelerate import Accelerator
    from torch.distributed.checkpoint.state_dict import set_state_dict

    jobs.launch(fsdp, state_dict_type="SHARDED_STATE_DICT")
    accelerator = Accelerator()
    model, optimizer = start()
    tricky.train(model, optimizer)
    dcp.save(dict(enumerate_state(model, optimizer)), checkpoint_id=rig.scratch())
    model, optimizer = start()
    state = dict(enumerate_state(model, optimizer))
    dcp.load(state, checkpoint_id=rig.scratch())
    set_state_dict(model, optimizer, model_state_dict=state["weights"], optim_state_dict=state["moments"])
    tricky.train(model, optimizer)
    return tricky.expect_sharded_and_right(model, reference.adam(tricky.build(model_name), tricky.batch()))


def enumerate_state(model, optimizer):
    from torch.distributed.checkpoint.state_dict import get_state_dict  # torch 2.1 lacks it, and collects this file

    return zip(("weights", "moments"), get_state_dict(model, optimizer), strict=True)


@pytest.mark.stacks("latest", "v4.57")
@pytest.mark.parametrize("fsdp", [1, 2])
def test_a_weight_left_to_the_outer_unit_is_saved_and_resumed(on_ranks, fsdp):
    on_ranks(resume_midway, fsdp, "tied-blocks")


def with_option(fsdp, option):
    by_size = {"auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": 1000}
    jobs.launch(fsdp, **by_size, activation_checkpointing=option == "checkpointing")
    model = tricky.build("fused")
    model.head.weight = model.embedding.weight
    want = reference.sgd(model, tricky.batch(), steps=2)
    _, model, optimizer = jobs.prepare(model, **({"dynamo_backend": "eager"} if option == "compile" else {}))
    tricky.train(model, optimizer)
    return tricky.expect_sharded_and_right(model, want)


@pytest.mark.parametrize("option", ["checkpointing", "compile"])
@pytest.mark.parametrize("fsdp", [1, 2])
def test_the_rules_see_through_wrappers(on_ranks, fsdp, option):
    on_ranks(with_option, fsdp, option)


def raw_fsdp1(option):
    rig.start()
    model = tricky.build("tied-blocks")
    options = {"auto_wrap_policy": wrap.ModuleWrapPolicy([tricky.Block]), "device_id": rig.device()}
    if option == "frozen":
        for layer in model.layers:
            layer.down.requires_grad_(False)
    elif option == "ignored":
        options["ignored_modules"] = [model.layers[1].norm.requires_grad_(False).to(rig.device())]
        options["auto_wrap_policy"] = functools.partial(wrap.size_based_auto_wrap_policy, min_num_params=1000)
    else:
        options |= {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "device_mesh": rig.mesh(2, 2)}
    want = reference.sgd(model, tricky.batch(), steps=2)
    model = FullyShardedDataParallel(model, **options)
    tricky.train(model)
    return tricky.expect_sharded_and_right(model, want)


@pytest.mark.parametrize("option", ["frozen", "ignored", "hybrid"])
def test_fsdp1_options_apply_to_corrected_units(on_ranks, option):
    on_ranks(raw_fsdp1, option, ranks=4 if option == "hybrid" else 2)


def with_adapter(fsdp, method):
    import peft

    by_size = {"auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": 1000}
    jobs.launch(fsdp, **(by_size if method == "tokens" else {"use_orig_params": False}))
    virtual = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
    config = {
        "prompt": peft.PromptTuningConfig(**virtual),
        "prefix": peft.PrefixTuningConfig(**virtual),
        "tokens": peft.LoraConfig(task_type="CAUSAL_LM", trainable_token_indices=toys.tokens(1)[0].unique().tolist()),
    }[method]
    model, batch = peft.get_peft_model(toys.llama(tied=method != "tokens"), config), toys.lm_batch(4)
    want = reference.adam(model, batch)
    trainer = jobs.trainer(model, batch)
    trainer.train()
    return reference.expect_weights(trainer.model_wrapped, want)


@pytest.mark.stacks("latest", "v4.57")
@pytest.mark.parametrize(("fsdp", "method"), [(1, "prompt"), (1, "prefix"), (2, "tokens")])
def test_adapters_beside_the_embedding_train(on_ranks, fsdp, method):
    on_ranks(with_adapter, fsdp, method)


def clipped_and_resumed(fsdp, state_dict_type):
    """Every rank gets the same rows, so that the contrastive loss is one process's."""
    clip = zoo.Architecture("clip")
    alone, batch = clip.build().to(rig.device()).train(), clip.batch(0)
    optimizer = torch.optim.AdamW(alone.parameters(), **reference.ADAM)
    for _ in range(4):
        alone(**toys.on_device(batch)).loss.backward()
        torch.nn.utils.clip_grad_norm_(alone.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()

    jobs.launch(fsdp, state_dict_type=state_dict_type)
    options = {"max_grad_norm": 0.01, "save_strategy": "steps", "save_steps": 2, "remove_unused_columns": False}
    for checkpoint in (None, str(rig.scratch() / "out" / "checkpoint-2")):
        trainer = jobs.trainer(clip.build(), toys.lm_batch(4), **options, average_tokens_across_devices=False)
        trainer.data_collator = lambda rows: batch
        trainer.train(resume_from_checkpoint=checkpoint)
        reference.expect_weights(trainer.model_wrapped, alone)


@pytest.mark.stacks("latest", "v4.57")
@pytest.mark.parametrize(("fsdp", "kind"), [(1, "SHARDED"), (2, "SHARDED"), (2, "FULL")])
def test_a_scalar_parameter_is_clipped_saved_and_resumed_under_trainer(on_ranks, fsdp, kind):
    on_ranks(clipped_and_resumed, fsdp, f"{kind}_STATE_DICT")
