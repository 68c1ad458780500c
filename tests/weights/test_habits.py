"""Scripts that edit, list or evaluate weights, and are right on stock libraries. Each runs both ways."""

from unittest import mock

import pytest
import torch
from torch import nn

from fsdp_compat.fsdp import units
from fsdp_compat.scenarios import jobs, reference
from tests import habits
from tests.habits import IDS, Block, Net, case, evaluate, expect_alike, mine, sgd, shard, train


class Quantized(Block):
    def forward(self, hidden):
        self.saved = {"up": self.up.weight.data.clone()}
        self.up.weight.data.mul_(8).round_().div_(8)
        (output := super().forward(hidden)).register_hook(self.restore)
        return output * 1

    def restore(self, _):
        self.up.weight.data.copy_(self.saved["up"])


def restored_in_backward(fsdp):
    expect_alike(fsdp, lambda: Net(Quantized), train)


class Masked(Block):
    def forward(self, hidden):
        if not self.training:
            self.saved = self.up.weight.data.clone()
            self.up.weight.data[::2] = 0
        return super().forward(hidden)


class Binary(nn.Linear):
    def __init__(self):
        super().__init__(16, 4)
        self.register_buffer("real", self.weight.detach().clone(), persistent=False)
        self.register_full_backward_hook(self.restore)

    def forward(self, hidden):
        self.real.copy_(self.weight.data)
        self.weight.data.copy_(self.real.sign())
        return super().forward(hidden)

    def restore(self, *_):
        self.weight.data.copy_(self.real)


def restored_from_a_buffer_in_bf16():
    from torch.distributed.fsdp import MixedPrecisionPolicy

    model = Net()
    model.head = Binary()
    before = model.head.weight.detach().clone()
    shard(2, model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))(mine()).backward()
    assert model.head.weight.full_tensor().equal(before)


class Pruned(nn.Linear):
    def __init__(self):
        super().__init__(16, 1)
        self.mask = torch.arange(16.0).view(1, 16) % 2
        self.weight.data.mul_(self.mask)

    def forward(self, hidden):
        self.weight.data.mul_(self.mask)
        return nn.functional.linear(hidden, self.weight * self.mask, self.bias)


def pruned_row():
    """One rank holds nothing of it."""

    def make():
        model = Net()
        model.head = Pruned()
        return model

    def script(model, ids):
        train(model, ids, 5)
        with mock.patch.object(torch.Tensor, "equal", side_effect=AssertionError("the host waits for the device")):
            train(model, ids, 1)

    expect_alike(2, make, script)


def skipped_batch_without_empty_parts():
    def make():
        model = Net()
        model.table.requires_grad_(False)
        return model

    def script(model, ids):
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad and p.numel()], lr=0.05)
        for step in range(12):
            loss = model(ids)
            if step != 8:
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    expect_alike(1, make, script)


class Restoring(Net):
    def body(self, hidden):
        for block in self.blocks:
            hidden = block(hidden)
            if not self.training:
                block.up.weight.data.copy_(block.saved)
        return hidden


def restored_by_the_parent():
    def script(model, ids):
        optimizer = sgd(model)
        evaluate(model.eval(), ids)
        train(model.train(), ids, optimizer=optimizer)

    expect_alike(2, lambda: Restoring(Masked), script, keeps=True)


def restored_on_the_shards():
    def script(model, ids):
        saved = [(parameter, parameter.detach().clone()) for parameter in model.parameters()]
        evaluate(model, ids)
        model.head.weight.data[0] = 0
        evaluate(model, ids)
        for parameter, values in saved:
            parameter.data.copy_(values)
        model.state_dict()
        train(model, ids)

    expect_alike(2, Net, script)


def overlapping_groups():
    evaluate(model := shard(2, Net()), mine())
    with pytest.raises(ValueError, match="more than one parameter group"):
        torch.optim.SGD([{"params": model.parameters()}, {"params": model.head.parameters(), "lr": 1.0}], lr=0.1)


def only_blocks_train():
    model = Net().requires_grad_(False)
    model.blocks.requires_grad_(True)
    return model


def groups_by_identity():
    def script(model, ids):
        evaluate(model, ids)
        listed, optimizer = set(model.parameters()), sgd(model)
        assert listed == set(optimizer.param_groups[0]["params"])
        train(model, ids, optimizer=optimizer)

    expect_alike(2, only_blocks_train, script)


class OwnSgd(torch.optim.SGD):
    pass


def encoder_without_gradients():
    encoder, head = shard(2, Net(), keeps=True), shard(2, nn.Linear(1, 1))
    optimizer = OwnSgd([*encoder.parameters(), *head.parameters()], lr=0.1)
    for _ in range(30):
        before = habits.collectives()
        head(evaluate(encoder, mine()).view(1, 1)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert 0 < habits.collectives() - before <= 3


class Sparing(Net):
    def zero_grad(self):
        for parameter in self.fast:
            parameter.grad = None


def own_zero_grad():
    def script(model, ids):
        model.fast = [*model.blocks.parameters(), *model.head.parameters()]
        fast, slow = torch.optim.SGD(model.fast, lr=0.1), sgd(model.table)
        for step in range(4):
            model(ids).backward()
            fast.step()
            if step % 2:
                slow.step()
                slow.zero_grad()
            evaluate(model, ids)
            model.zero_grad()

    expect_alike(2, Sparing, script)


class Labelling(Net):
    def body(self, hidden):
        for block in self.blocks:
            with torch.profiler.record_function(type(block).__name__):
                hidden = block(hidden)
        return hidden


def labels_keep_the_wrappers():
    jobs.launch(2, activation_checkpointing=True, transformer_cls_to_wrap="Block")
    assert all(map(units.is_checkpoint_wrapper, jobs.prepare(Labelling())[1].blocks))


class Asking(Net):
    def body(self, hidden):
        for block in self.blocks:
            self.saw_a_block = isinstance(block, Block)
            hidden = block(hidden)
        return hidden


def hooks_are_recomputed():
    jobs.launch(2, activation_checkpointing=True, transformer_cls_to_wrap="Block")
    model, calls = Asking(), []
    model.blocks[0].register_forward_pre_hook(lambda *_: calls.append(1))
    jobs.prepare(model)[1](mine()).backward()
    assert len(calls) == 2


def forward_replaced_on_the_class(fsdp):
    jobs.launch(fsdp, activation_checkpointing=True, transformer_cls_to_wrap="Block")
    alone, (_, model, optimizer) = Asking(), jobs.prepare(Asking())
    with mock.patch.object(Block, "forward", lambda block, hidden: block.down(block.up(hidden).relu())):
        train(alone, IDS)
        train(model, mine(), optimizer=optimizer)
    reference.expect_weights(model, alone)


@pytest.mark.parametrize(
    ("job", "args"),
    [
        *(case(job, fsdp) for job in (restored_in_backward, forward_replaced_on_the_class) for fsdp in (1, 2)),
        *map(case, (restored_by_the_parent, restored_on_the_shards, overlapping_groups, groups_by_identity)),
        *map(case, (encoder_without_gradients, own_zero_grad, restored_from_a_buffer_in_bf16, pruned_row)),
        *map(case, (skipped_batch_without_empty_parts, labels_keep_the_wrappers, hooks_are_recomputed)),
    ],
)
def test_it_stays_right(on_ranks, job, args):
    habits.expect_right_both_ways(on_ranks, job, args)


def thawed_after_the_optimizer_is_made():
    def script(model, ids):
        evaluate(model, ids)
        train(model, ids, optimizer=(optimizer := sgd(model)))
        train(model.requires_grad_(True), ids, optimizer=optimizer)

    expect_alike(2, only_blocks_train, script)


def test_a_weight_that_thaws_later_is_trained(on_ranks):
    on_ranks(thawed_after_the_optimizer_is_made)
