"""A script's own saves: which are lone saves of shards, and which look like one and are right."""

import functools
import io
import os
import socket
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy, StateDictType

from fsdp_compat import rig
from fsdp_compat.features.checkpoints.lone_saves import tallies
from fsdp_compat.scenarios import jobs, lightning_jobs, reference, saving, toys
from fsdp_compat.scenarios.checkpoints.lone_save import copies_of_shards, expect_stop_on_rank_0, live_shards

long = functools.partial(pytest.param, marks=pytest.mark.long)
EXITS_AFTER_A_SAVE = """
import os, sys, torch, torch.distributed as dist, fsdp_compat
from torch.distributed.fsdp import fully_shard
dist.init_process_group("gloo")
torch.manual_seed(0)
model = fully_shard(torch.nn.Linear(4, 4), mesh=dist.init_device_mesh("cpu", (2,)))
if dist.get_rank() == 0:
    torch.save(model.state_dict(), "model.pt")
dist.barrier()
"""
ENDS_AFTER_RANK_0 = """
import os, sys, time, torch, torch.distributed as dist, fsdp_compat
from torch.distributed.fsdp import fully_shard
dist.init_process_group("gloo")
model = fully_shard(torch.nn.Linear(4, 4), mesh=dist.init_device_mesh("cpu", (2,)))
dist.barrier()
if dist.get_rank() == 0:
    torch.save(model.state_dict(), "model.pt")
    dist.destroy_process_group()
    open("ended", "w").close()
else:
    while not os.path.exists("ended"):
        time.sleep(0.1)
    if sys.argv[1] == "saves":
        torch.save(model.state_dict(), "other.pt")
"""


class Training:
    def __init__(self, fsdp, flags=""):
        if "accelerate" in flags:
            saving.launch(fsdp, flags)
            self.model = jobs.prepare(saving.build(flags))[1]
        else:
            self.model = self.sharded_by_hand(fsdp, flags)
        self.optimizer = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad])
        self.own, self.lone = rig.scratch() / f"part{rig.rank()}.pt", rig.scratch() / "model.pt"
        self.step()

    @staticmethod
    def sharded_by_hand(fsdp, flags):
        rig.start()
        options = {"use_orig_params": "flat" not in flags} if fsdp == 1 else {}
        if "hybrid" in flags:
            by_mesh = {"device_mesh": rig.mesh(2, 2), "sharding_strategy": ShardingStrategy.HYBRID_SHARD}
            options |= by_mesh if fsdp == 1 else {"mesh": rig.mesh(2, 2)}
        return jobs.shard(fsdp, saving.build(flags), **options)

    def step(self):
        self.optimizer.zero_grad()
        self.model(**toys.mine(saving.batch(""))).loss.backward()
        self.optimizer.step()


def right_saves(fsdp, flags):
    job = Training(fsdp, flags)
    model = job.model
    if rig.rank() == 0:  # before any other save, whose counts could hide these
        first = next(p for p in model.parameters() if p.requires_grad)
        looped = {"weight": first.detach()}
        looped["self"] = looped
        gradients = [p.grad.clone() for p in model.parameters() if p.grad is not None]
        for dump in (first, looped, gradients):
            torch.save(dump, job.lone)
        torch.save(copies_of_shards(model), io.BytesIO())
    whole = reference.weights(model)
    if rig.rank() == 0:
        torch.save(whole, job.lone)
    job.step()
    for saved in (lambda: copies_of_shards(model), job.optimizer.state_dict):
        for turn in range(rig.world()):
            if turn == rig.rank():
                torch.save(saved(), job.own)
            dist.barrier()
        job.step()
    writer = threading.Thread(target=torch.save, args=(copies_of_shards(model), job.own))
    for turn in range(rig.world()):
        if turn == rig.rank():
            writer.start()
            writer.join()
        job.step()
    if fsdp == 2:
        dcp.save(model.state_dict(), checkpoint_id=rig.scratch() / "dcp")
        dcp.async_save(model.state_dict(), checkpoint_id=rig.scratch() / "async").result()
    torch.save(copies_of_shards(model), job.own)
    dist.destroy_process_group()


@pytest.mark.parametrize(("fsdp", "flags", "ranks"), [(1, "lora", 3), long(1, "flat", 2), (2, "", 2)])
def test_dumps_buffers_and_each_ranks_own_files_are_no_lone_saves(on_ranks, fsdp, flags, ranks):
    on_ranks(right_saves, fsdp, flags, ranks=ranks)


def saves_for_peers_and_in_turns(fsdp):
    job = Training(fsdp)
    parts = [None] * rig.world()
    dist.all_gather_object(parts, copies_of_shards(job.model))
    if rig.rank() == 0:
        torch.save({"shards": parts}, job.lone)
    dist.barrier()
    assert not any(tally.unconfirmed for tally in tallies.values())
    for turn in range(rig.world()):
        dist.barrier()
        if turn == rig.rank():
            torch.save(parts[turn], job.own)
        job.step()
    if rig.rank() == 0:
        for turn in range(rig.world()):
            file = rig.scratch() / f"part{turn}.pt"
            torch.save(torch.load(file, weights_only=False), file)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("fsdp", [long(1), 2])
def test_ranks_may_collect_shards_write_copies_between_steps_and_rewrite_files(on_ranks, fsdp):
    on_ranks(saves_for_peers_and_in_turns, fsdp)


def saves_all_that_is_trained():
    model = toys.llama(use_cache=False).requires_grad_(False)
    model.lm_head = torch.nn.Sequential(torch.nn.Linear(32, 2), torch.nn.Linear(2, model.config.vocab_size, bias=False))
    model.lm_head[0].bias.requires_grad_(False)
    model = jobs.shard(1, model, use_orig_params=True)
    if mine := {name: p.detach() for name, p in model.named_parameters() if p.requires_grad and p.numel()}:
        torch.save(mine, rig.scratch() / "head.pt")
    model(**toys.mine(saving.batch(""))).loss.backward()
    return len(mine)


@pytest.mark.long
def test_a_rank_may_save_a_head_that_lies_on_it_alone(on_ranks):
    assert on_ranks(saves_all_that_is_trained) == [0, 2]


def saves_beside_a_model_without_group(fsdp):
    rig.start()
    group = dist.new_group()
    if fsdp == 1:
        options = {"process_group": group}
    else:
        options = {"mesh": dist.device_mesh.DeviceMesh.from_group(group, rig.device().type)}
    model = jobs.shard(fsdp, toys.llama(), **options)
    dist.destroy_process_group(group)
    torch.save({"layers": model.config.num_hidden_layers}, rig.scratch() / f"metrics{rig.rank()}.pt")


@pytest.mark.parametrize("fsdp", [1, long(2)])
def test_a_model_may_outlive_its_process_group(on_ranks, fsdp):
    on_ranks(saves_beside_a_model_without_group, fsdp)


def lone_saves(fsdp, flags):
    job = Training(fsdp, f"{flags}+accelerate")
    saves = [
        lambda: torch.save({"optimizer": job.optimizer.state_dict(), "step": 1}, job.lone),
        lambda: torch.save(
            {n: p.detach().half() for n, p in job.model.named_parameters() if p.requires_grad}, job.lone
        ),
    ]
    if fsdp == 1:
        with FSDP.state_dict_type(job.model, StateDictType.SHARDED_STATE_DICT):
            chunks = job.model.state_dict()
        saves += [lambda: save_file(copies_of_shards(job.model), job.lone), lambda: torch.save(chunks, job.lone)]
    for save in saves:
        torch.save({"cpu": torch.get_rng_state()}, job.own)
        if rig.rank() == 0:
            save()
        expect_stop_on_rank_0(lambda: job.model(**toys.mine(saving.batch(""))).loss.backward())
        job.optimizer.step()
        dist.barrier()  # or rank 0 might take the next save for its peers' answer
        torch.save(copies_of_shards(job.model), job.own)  # a right save, after the error was caught
        job.step()


@pytest.mark.parametrize(("fsdp", "flags", "ranks"), [(1, "", 2), long(1, "flat", 2), long(2, "lora", 3)])
def test_a_lone_save_of_any_form_is_reported(on_ranks, fsdp, flags, ranks):
    on_ranks(lone_saves, fsdp, flags, ranks=ranks)


def lone_optimizer_by_hand(fsdp):
    job = Training(fsdp)
    if rig.rank() == 0:
        torch.save(job.optimizer.state_dict(), job.lone)
    expect_stop_on_rank_0(job.step)


@pytest.mark.long
@pytest.mark.parametrize("fsdp", [1, 2])
def test_an_optimizers_own_state_is_no_copy_that_could_wait(on_ranks, fsdp):
    on_ranks(lone_optimizer_by_hand, fsdp)


def saves_by_replicas(fsdp, savers):
    job = Training(fsdp, "hybrid")
    if rig.rank() in savers:
        torch.save(live_shards(job.model), job.own)
    try:
        job.step()
    except RuntimeError as error:
        return "holds only" in str(error)
    return False


@pytest.mark.long
@pytest.mark.parametrize("fsdp", [1, 2])
@pytest.mark.parametrize(("savers", "stopped"), [([0, 1], []), ([0, 3], []), ([0, 2], [0, 2])])
def test_any_replica_may_save_a_shard(on_ranks, fsdp, savers, stopped):
    assert on_ranks(saves_by_replicas, fsdp, savers, ranks=4) == [rank in stopped for rank in range(4)]


def saves_after_rank_0_has_left():
    job, store = Training(2), dist.distributed_c10d._get_default_store()
    if rig.rank():
        store.wait(["rank 0 has left"])
    torch.save(job.model.state_dict(), job.own)
    dist.destroy_process_group()
    store.set(f"rank {rig.rank()} has left", "")
    store.wait(["rank 1 has left"])


@pytest.mark.long
def test_a_rank_may_save_after_another_has_ended(on_ranks):
    on_ranks(saves_after_rank_0_has_left)


def run_two_ranks(folder, script, *args, launcher="torchrun"):
    """Returns whether a rank failed, and what they printed. Without torchrun, rank 0 hosts the store."""
    (folder / "train.py").write_text(script)
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    start = functools.partial(subprocess.Popen, cwd=folder, stderr=subprocess.PIPE, text=True)
    if launcher == "torchrun":
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        started = [start([sys.executable, *torchrun, "train.py", *args], env=env)]
    else:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
        started = [start([sys.executable, "train.py", *args], env=env | {"RANK": rank}) for rank in "01"]
    errors = "".join(job.communicate()[1] for job in started)
    return any(job.returncode for job in started), errors


@pytest.mark.long
@pytest.mark.parametrize("launcher", ["torchrun", "none"])
@pytest.mark.parametrize("peer", ["saves", "ends"])
def test_a_last_save_is_judged_by_what_a_late_peer_does(tmp_path, launcher, peer):
    failed, errors = run_two_ranks(tmp_path, ENDS_AFTER_RANK_0, peer, launcher=launcher)
    assert failed == ("model.pt holds only rank 0's shards" in errors) == (peer == "ends"), errors


@pytest.mark.long
def test_a_lone_save_at_the_end_of_a_script_fails_the_job_and_keeps_the_weights(tmp_path):
    failed, errors = run_two_ranks(tmp_path, EXITS_AFTER_A_SAVE)
    assert failed and "FsdpCompatError: model.pt holds only rank 0's shards" in errors, errors
    parts = [torch.load(tmp_path / file, weights_only=False)["weight"] for file in ("model.pt", "model.pt.rank1")]
    torch.manual_seed(0)
    assert torch.cat([part.to_local() for part in parts]).equal(torch.nn.Linear(4, 4).weight)


def edits_through_the_unwrapped_state_dict():
    job = Training(1)
    want = reference.weights(job.model)
    want["lm_head.weight"] /= 2
    job.model.module.state_dict()["lm_head.weight"].div_(2)
    reference.expect_weights(job.model, want)


@pytest.mark.long
def test_the_unwrapped_state_dict_holds_the_roots_own_slices(on_ranks):
    on_ranks(edits_through_the_unwrapped_state_dict)


def keeps_by_name(module, state, prefix, _):
    """The blocks' names hold FSDP1's wrapper, and their keys do not."""
    trained = {prefix + name for name, p in module.named_parameters() if p.requires_grad}
    for key in set(state) - trained:
        del state[key]


def groups_the_head(_module, state, prefix, _):
    state[f"{prefix}head"] = {"weight": state.pop(f"{prefix}lm_head.weight")}


def damaged_state_dicts():
    for hook in (keeps_by_name, groups_the_head):
        model = toys.llama()
        model.model.embed_tokens.requires_grad_(False)
        model._register_state_dict_hook(hook)
        with pytest.raises(AssertionError, match="FSDP assumes"):
            jobs.shard(1, model, use_orig_params=True).state_dict()


def test_fsdp1_still_refuses_a_state_dict_that_would_lose_trained_weights(on_ranks):
    on_ranks(damaged_state_dicts)


def embeddings_gathered_for_a_checkpoint(flags):
    from fsdp_compat.features.checkpoints import gather

    saving.launch(2, flags)
    with mock.patch.object(gather, "parts_to_gather", wraps=gather.parts_to_gather) as watched:
        checkpoint = saving.checkpointed(flags)
    saving.expect_saved(checkpoint, reference.adam(saving.build(flags), saving.batch(flags), 2))
    return any(weight.name.endswith("lm_head.weight") for call in watched.call_args_list for weight in call.args[0])


@pytest.mark.parametrize(("flags", "is_stored"), [("lora+sharded", False), long("embedding+sharded", True)])
def test_a_sharded_checkpoint_gathers_the_embeddings_only_if_peft_stores_them(on_ranks, flags, is_stored):
    assert on_ranks(embeddings_gathered_for_a_checkpoint, flags) == [is_stored] * 2


@pytest.mark.long
@pytest.mark.stacks("clients")
def test_a_lightning_module_may_add_the_compiled_prefix_itself(on_ranks):
    on_ranks(lightning_jobs.job, 2, "compiled", "sharded", "own-prefix")


def ignored_adapter(fsdp):
    rig.start()
    model = saving.build("lora").to(rig.device())
    adapter = [p for p in model.parameters() if p.requires_grad]
    options = {"ignored_states": adapter, "use_orig_params": True} if fsdp == 1 else {"ignored_params": set(adapter)}
    model = jobs.shard(fsdp, model, **options)
    if rig.rank() == 0:
        model.save_pretrained(rig.scratch() / "final")
    saving.expect_saved(rig.scratch() / "final", saving.build("lora"))


@pytest.mark.parametrize("fsdp", [1, 2])
def test_rank_0_alone_saves_an_adapter_that_is_not_sharded(on_ranks, fsdp):
    on_ranks(ignored_adapter, fsdp, env={"FSDP_COMPAT_SAVE_WAIT": "5"})


def hook_edits_the_adapter(fsdp, flags):
    def halve(state, prefix, *_):
        state[f"{prefix}weight"] = state[f"{prefix}weight"] / 2

    def layer_of(model):
        return next(module for name, module in model.named_modules() if name.endswith("lora_B.default"))

    saving.launch(fsdp, flags)
    checkpoint, resumed, ends = saving.checkpointed(flags), saving.trainer(flags, max_steps=3), []
    layer_of(resumed.model)._register_load_state_dict_pre_hook(halve)
    layer_of(resumed.model).register_load_state_dict_post_hook(lambda *_: ends.append(1))
    resumed.training_step = lambda *_, **__: torch.zeros((), device=rig.device())  # the weights stay as loaded
    resumed.train(resume_from_checkpoint=str(checkpoint))
    want = reference.adam(saving.build(flags), saving.batch(flags), 2)
    layer_of(want).weight.data /= 2
    reference.expect_weights(resumed.model, want)
    assert ends == [1]


@pytest.mark.parametrize(("fsdp", "flags"), [(1, "lora"), long(2, "lora+sharded")])
def test_load_hooks_run_for_an_adapters_checkpoint(on_ranks, fsdp, flags):
    on_ranks(hook_edits_the_adapter, fsdp, flags)
