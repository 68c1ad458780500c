"""What the training patches must leave alone, and what they say when they cannot help."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import CPUOffload, MixedPrecision
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from fsdp_compat import FsdpCompatError, FsdpCompatWarning, rig
from fsdp_compat.patches.training.activation_checkpointing import checkpoint_with_random_state
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.training.loss_times_ranks import Tagger


def test_a_layer_called_by_keywords_shows_its_device_to_the_checkpoint():
    """torch keeps the random state of the devices that it finds among the positional arguments."""
    seen = {}

    def checkpoint(layer, *args, preserve_rng_state, **kwargs):
        seen.update(devices=[arg.device.type for arg in args], preserve=preserve_rng_state)
        return layer(*args, **kwargs)

    hidden = torch.empty(2, device="meta")
    assert checkpoint_with_random_state(checkpoint, lambda *, mask, x: x, mask=None, x=hidden) is hidden
    assert seen == {"devices": ["meta"], "preserve": True}


def round_buffers_on_request():
    model = jobs.shard(1, toys.llama(), mixed_precision=MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16))
    with pytest.warns(FsdpCompatWarning, match="buffer_dtype=torch.float32"):
        model(**toys.mine(toys.lm_batch(2)))
    assert model.model.rotary_emb.inv_freq.dtype == torch.bfloat16


def test_a_buffer_dtype_that_the_user_wrote_stands_with_a_warning(on_ranks):
    on_ranks(round_buffers_on_request)


def clip_whole_gradients():
    alone, batch = toys.llama(), toys.lm_batch(2)
    model = jobs.shard(1, toys.llama(), use_orig_params=True)
    model(**toys.mine(batch)).loss.backward()
    alone(**batch).loss.backward()
    norm = functools.partial(nn.utils.clip_grad_norm_, max_norm=1e9)
    with pytest.raises(FsdpCompatError, match="norm_type=0"):
        norm(model.parameters(), max_norm=1, norm_type=0)
    with FSDP.summon_full_params(model, with_grads=True):
        if rig.rank() == 0:  # a collective would hang here
            assert norm(model.parameters()).item() == pytest.approx(norm(alone.parameters()).item())


def test_gathered_and_unsharded_gradients_are_clipped_without_the_other_ranks(on_ranks):
    on_ranks(clip_whole_gradients)


class CountingTagger(Tagger):
    def forward(self, input_ids, labels, **kwargs):
        total = super().forward(input_ids, labels)["loss"] * labels.ne(-100).sum()
        return {"loss": total / kwargs.get("num_items_in_batch", labels.ne(-100).sum())}


def train_on_uneven_token_counts():
    jobs.launch(1, auto_wrap_policy="NO_WRAP")
    model, batch = CountingTagger(), {"input_ids": toys.tokens(2), "labels": toys.tokens(2, seed=2)}
    batch["labels"][0, 3:] = -100
    want = reference.sgd(model, batch, steps=2)
    trainer = jobs.trainer(model, batch, max_steps=2, optim="sgd", learning_rate=0.1)
    trainer.train()
    reference.expect_weights(trainer.model_wrapped, want)


def test_a_loss_that_reads_the_token_count_keeps_getting_it(on_ranks):
    on_ranks(train_on_uneven_token_counts)


def accumulate_with_offload():
    from accelerate import Accelerator

    jobs.launch(1)
    model = jobs.shard(1, toys.llama(), cpu_offload=CPUOffload(offload_params=True))
    with pytest.warns(FsdpCompatWarning, match="no effect under FSDP1 with CPU offload"):
        context = Accelerator().no_sync(model)
    torch.Tensor.pin_memory = lambda tensor, *args, **kwargs: tensor  # needs a GPU
    with context:
        assert not model._sync_gradients


def test_fsdp1_with_offload_keeps_no_sync_if_reductions_would_overwrite(on_ranks):
    env = {"FSDP_COMPAT_ENABLE": "sharded-accumulation", "FSDP_COMPAT_DISABLE": "offload-accumulation"}
    on_ranks(accumulate_with_offload, env=env)


class Filler(nn.Linear):
    """Changes its input in place, and reports through a list."""

    def forward(self, x, again, notes):
        notes.append(x is again)
        return super().forward(x.mul_(2))


class FrozenInTheMiddle(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.frozen = nn.Linear(4, 4), Filler(4, 4).requires_grad_(False)

    def forward(self, x):
        x, notes = self.first(x), []
        loss = (self.frozen(x, x, notes) + self.frozen(x + 1, x, notes)).square().mean()
        assert notes == [True, False]
        return {"loss": loss}


def train_through_a_frozen_unit():
    model = FrozenInTheMiddle()
    batch = {"x": torch.randn(2, 4)}
    want = reference.sgd(model, batch)
    model = jobs.shard(1, model, Filler)
    model(**toys.mine(batch))["loss"].backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    reference.expect_weights(model, want)


def test_a_frozen_unit_may_run_twice_and_change_its_arguments(on_ranks):
    on_ranks(train_through_a_frozen_unit)
