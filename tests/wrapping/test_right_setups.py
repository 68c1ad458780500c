"""Ways to set up, load and save a job that are right on stock libraries, and must stay so."""

import pytest
import torch
from torch import nn

from fsdp_compat import rig
from fsdp_compat.engine.messages import is_announced
from fsdp_compat.scenarios import jobs, layouts, reference, saving, toys, tricky
from fsdp_compat.scenarios.training.tensor_parallel_dispatch import StreamedRows


def step_on_fake_tensors():
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed.fsdp import fully_shard

    rig.start()
    mesh = rig.mesh()
    with FakeTensorMode():
        net = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 2))
        for unit in (*net[:2], net):
            fully_shard(unit, mesh=mesh)
        net(torch.ones(2, 8)).sum().backward()
    assert net[0].weight.grad.shape == (8, 8)


def own_buffers_with_ram_efficient_loading():
    jobs.launch(2, cpu_ram_efficient_loading=True)
    model = toys.llama()
    model.model.register_buffer("expert", torch.tensor(rig.rank() + 1), persistent=False)
    jobs.prepare(model)
    assert model.model.expert == rig.rank() + 1


def tied_experts_of_one_rank():
    rig.start()
    net = tricky.build("plain")
    net.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(1 + rig.rank()))
    net.experts[-1].weight = net.experts[0].weight
    jobs.shard(1, net, tricky.Block, ignored_modules=[net.experts], sync_module_states=True)
    assert net.experts[-1].weight is net.experts[0].weight


def compiled_model_loads_its_state_dict():
    jobs.launch(1)
    accelerator, model, _ = jobs.prepare(tricky.build("plain"), dynamo_backend="eager")
    state = accelerator.get_state_dict(model)
    if rig.rank() == 0:
        torch.compile(tricky.build("plain"), backend="eager").load_state_dict(state)


def each_replica_gets_the_state_dict():
    jobs.launch_hybrid(1)
    accelerator, model, _ = jobs.prepare(tricky.build("plain"))
    assert bool(accelerator.get_state_dict(model)) == (model.rank == 0)


def save_only_model_with(config):
    rig.start()
    jobs.trainer(toys.llama(), tricky.batch(), fsdp="full_shard auto_wrap", fsdp_config=config, save_only_model=True)


def ignored_format():
    save_only_model_with({"state_dict_type": "SHARDED_STATE_DICT"})


def ignored_version():
    save_only_model_with({"version": 2})


def resumes_after_deleting_the_optimizer():
    saving.launch(1, "")
    checkpoint = saving.checkpointed("")
    for name in ("optimizer.bin", "scheduler.pt"):
        saving.on_rank_0((checkpoint / name).unlink)
    trainer = saving.trainer("")
    trainer.train(resume_from_checkpoint=str(checkpoint))
    assert trainer.state.global_step == 4


def takes_its_rows_in_training_step():
    base, batch = toys.llama(), toys.lm_batch(layouts.ROWS)
    model = layouts.loaded("tensors", base)
    trainer = jobs.trainer(model, batch, max_steps=1, per_device_train_batch_size=layouts.ROWS)
    trainer.train_dataset, step = StreamedRows(), trainer.training_step

    def own_rows(model, inputs, count):
        return step(model, {key: rows.chunk(2)[rig.rank() // 2] for key, rows in inputs.items()}, count // 2)

    trainer.training_step = own_rows
    trainer.train()
    reference.expect_weights(model, reference.adam(base, batch, 1))


def job(function, ranks=2, stack="latest"):
    marks = [pytest.mark.stacks(stack), *[pytest.mark.long] * (ranks > 2)]
    return pytest.param(function, ranks, id=function.__name__, marks=marks)


@pytest.mark.parametrize("disabled", ["", pytest.param("all", marks=pytest.mark.long)])
@pytest.mark.parametrize(
    ("function", "ranks"),
    [
        job(step_on_fake_tensors),
        job(own_buffers_with_ram_efficient_loading),
        job(tied_experts_of_one_rank),
        job(compiled_model_loads_its_state_dict),
        job(each_replica_gets_the_state_dict, ranks=4),
        job(ignored_format, stack="v4.57"),
        job(ignored_version, stack="v4.57"),
        job(resumes_after_deleting_the_optimizer),
        job(takes_its_rows_in_training_step, ranks=4),
    ],
)
def test_it_stays_right(on_ranks, function, ranks, disabled):
    nodes = 2 if function is each_replica_gets_the_state_dict else 1
    on_ranks(function, ranks=ranks, nodes=nodes, env={"FSDP_COMPAT_DISABLE": disabled}, collective_timeout=20)


class Noting(nn.Linear):
    def forward(self, x, notes):
        notes.append("seen")
        return super().forward(x)


def what_the_user_is_told():
    from torch.distributed.fsdp import MixedPrecisionPolicy

    jobs.launch(2)
    jobs.shard(2, Noting(4, 4), Noting, mp_policy=MixedPrecisionPolicy(torch.bfloat16))(torch.ones(4), [])
    assert is_announced("shared-containers")
    model = tricky.build("plain")
    model.head.weight = model.embedding.weight
    accelerator, model, _ = jobs.prepare(model)
    accelerator.get_state_dict(model)
    assert is_announced("whole-state-dict")


def test_a_shared_list_and_a_tie_are_reported(on_ranks):
    on_ranks(what_the_user_is_told)
