"""Policies, precisions and functions of the user's own, which the import must follow as stock libraries do."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy, wrap
from torch.utils.checkpoint import checkpoint

from fsdp_compat import rig
from fsdp_compat.fsdp import units
from fsdp_compat.scenarios import jobs, toys


class Slimmed(nn.Module):
    def __init__(self, sparsity):
        super().__init__()
        self.linear, self.gate, self.norm, self.sparsity = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4), sparsity

    def forward(self, x):
        hidden = self.norm(self.linear(x))
        if self.sparsity > 0:
            hidden = hidden + self.sparsity * (self.norm.weight.abs().sum() + self.gate.weight.abs().sum())
        return self.gate(hidden)


def own_precision_and_a_penalty():
    """The layers keep their fp32 units if the penalty that reads them is off."""
    rig.start()
    for sparsity in (0.0, 0.1):
        net, fp32 = Slimmed(sparsity), {"mixed_precision": MixedPrecision(torch.float32, cast_forward_inputs=True)}
        policy = wrap.CustomPolicy(lambda module, gate=net.gate, fp32=fp32: module is gate and fp32)
        model = FullyShardedDataParallel(
            net, auto_wrap_policy=policy, mixed_precision=MixedPrecision(torch.bfloat16), device_id=rig.device()
        )
        if sparsity:
            assert not units.is_unit(net.gate)
        else:
            assert model(torch.randn(3, 4, device=rig.device())).dtype is torch.float32


def policy_that_stays_out():
    from accelerate import Accelerator

    def outside_mlps(module, recurse, nonwrapped_numel):
        return not hasattr(module, "up_proj") if recurse else isinstance(module, nn.Linear)

    def heedless(module, recurse, nonwrapped_numel):
        return isinstance(module, nn.Linear)

    jobs.launch(2)
    accelerator = Accelerator()
    for policy in (outside_mlps, heedless):
        accelerator.state.fsdp_plugin.auto_wrap_policy, net = policy, toys.llama(layers=1)
        accelerator.prepare(net, torch.optim.SGD(net.parameters()))
        assert units.is_unit(net.model.layers[0].self_attn.q_proj)
        assert units.is_unit(net.model.layers[0].mlp.up_proj) is (policy is heedless)


def own_checkpoint_function():
    def without_reentry(function, *args, debug):
        return checkpoint(function, *args, use_reentrant=False, debug=debug)

    rig.start()
    net = toys.llama(use_cache=False).train()
    net._set_gradient_checkpointing(True, functools.partial(without_reentry, debug=False))
    jobs.shard(1, net, type(net.model.layers[0].mlp))(**toys.mine(toys.lm_batch(2))).loss.backward()


def hybrid_key_without_a_policy():
    rig.start()
    config = {"version": 1, "sharding_strategy": "HYBRID_SHARD", "auto_wrap_policy": "NO_WRAP"}
    trainer = jobs.trainer(toys.llama(), toys.lm_batch(2), fsdp=True, fsdp_config=config, max_steps=1)
    trainer.train()
    assert trainer.model_wrapped.sharding_strategy is ShardingStrategy.FULL_SHARD


class Noting(nn.Module):
    def __init__(self):
        super().__init__()
        self.expert = nn.Linear(4, 4)

    def forward(self, x):
        self.expert.tokens_seen = len(x)
        return self.expert(x)


def own_process_group():
    rig.start()
    torch.manual_seed(rig.rank())
    net, x = Noting().to(rig.device()), torch.ones(2, 4, device=rig.device())
    expected, alone = net(x), {"process_group": dist.new_subgroups(1)[0]}
    policy = wrap.CustomPolicy(lambda module: isinstance(module, nn.Linear) and alone)
    torch.testing.assert_close(
        FullyShardedDataParallel(net, auto_wrap_policy=policy, device_id=rig.device())(x), expected
    )


class Rotating(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, hidden, angle):
        self.angle = angle.item()
        return self.linear(hidden)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Rotating(), Rotating()])

    def forward(self, hidden):
        for block in self.blocks:
            hidden = block(hidden, torch.tensor(901.75, device=hidden.device))
        return hidden


def own_fp32_angles():
    jobs.launch(2)
    model = jobs.prepare(Rotary(), mixed_precision="bf16")[1]
    model(torch.ones(2, 4, device=rig.device()))
    assert [(units.is_unit(block), block.angle) for block in model.blocks] == [(True, 901.75)] * 2


def layers_of_the_first_model():
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    jobs.launch(2)
    del os.environ["FSDP_AUTO_WRAP_POLICY"]
    accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(transformer_cls_names_to_wrap=["Rotating"]))
    for net in (Rotary(), Noting()):
        assert units.is_unit(accelerator.prepare(net, torch.optim.SGD(net.parameters()))[0])


def layers_that_the_peft_model_lacks():
    import peft

    rig.start()
    net = peft.get_peft_model(toys.llama(), peft.LoraConfig(task_type="CAUSAL_LM"))
    config = {"version": 1, "transformer_layer_cls_to_wrap": ["Qwen2DecoderLayer"]}
    jobs.trainer(net, toys.lm_batch(2), fsdp=True, fsdp_config=config, max_steps=1).train()
    assert units.is_unit(net.get_base_model().model.layers[0])


@pytest.mark.stacks("latest")
@pytest.mark.parametrize("job", [layers_of_the_first_model, layers_that_the_peft_model_lacks])
def test_layer_names_that_stock_would_not_read_need_not_fit(on_ranks, job):
    on_ranks(job)


@pytest.mark.parametrize(
    "job",
    [own_precision_and_a_penalty, policy_that_stays_out, own_checkpoint_function, own_process_group, own_fp32_angles],
)
def test_it_is_followed(on_ranks, job):
    on_ranks(job)


@pytest.mark.stacks("latest")
def test_a_strategy_that_torch_would_refuse_stays_off(on_ranks):
    on_ranks(hybrid_key_without_a_policy)
