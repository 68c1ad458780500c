"""Ranks agree whatever the store is, and whichever of them leaves or is lost."""

import gc
import os
import random
import time
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fsdp_compat import FsdpCompatError, rig
from fsdp_compat.fsdp.process_groups import Peers
from fsdp_compat.fsdp.tensors import default_store
from fsdp_compat.ranks import agreement, rendezvous
from fsdp_compat.ranks.agreement import failing_together, on_any_rank
from fsdp_compat.ranks.meetings import largest_in_store
from fsdp_compat.ranks.rendezvous import Meeting, wait_for_all_ranks
from fsdp_compat.scenarios import jobs, saving, toys, uneven_use

ALSO_OLD_TORCH = pytest.mark.stacks("latest", "v4.44")


def start_on_a_file():
    file = rig.scratch() / "store"
    rig.rendezvous = lambda: {"init_method": f"file://{file}", "rank": rig.rank(), "world_size": rig.world()}
    rig.start()
    return file


def take_the_store_away():
    """Leave the placeholder that torch keeps under MPI. Its wheels are built without that back end."""
    groups = dist.distributed_c10d._world.pg_map
    groups[dist.group.WORLD] = groups[dist.group.WORLD][0], dist.PrefixStore("default/", dist.Store())


def leave():
    dist.destroy_process_group()
    gc.collect()
    (rig.scratch() / f"left{rig.rank()}").touch()


def wait_until_left(rank):
    while not (rig.scratch() / f"left{rank}").exists():
        time.sleep(0.01)


def with_short_timeout(seconds):
    """For the package's waits alone, so that a busy machine cannot trip gloo's."""
    return mock.patch.object(rendezvous, "collective_timeout", lambda group: seconds)


def destroyed():
    rig.start()
    wait_for_all_ranks("save", "")
    dist.barrier()
    store = weakref.ref(default_store())
    leave()
    return store() is None


@ALSO_OLD_TORCH
def test_the_store_ends_with_the_process_group(on_ranks):
    assert on_ranks(destroyed) == [True, True]


def destroyed_after_training():
    rig.start()
    model = jobs.shard(1, uneven_use.Routed(), uneven_use.Mixture, use_orig_params=True)
    for _ in range(2):
        model(**only_rank_0_uses_all())["loss"].backward()
    dist.barrier()
    kept = weakref.ref(model), weakref.ref(default_store())
    del model
    leave()
    return [reference() is None for reference in kept]


def test_a_trained_fsdp1_model_is_freed_and_keeps_no_store_alive(on_ranks):
    assert on_ranks(destroyed_after_training) == [[True, True]] * 2


def made_again():
    """torchrun's store outlives the group, and a rank's number may change."""
    rig.start()
    store = default_store()
    for number in range(2):
        for _ in range(number + 1):
            assert on_any_rank(dist.get_rank() == 0)
        dist.barrier()
        dist.destroy_process_group()
        # gloo needs fresh keys for its addresses, and the meetings get the old ones.
        rank, fresh = (rig.rank() + number + 1) % 2, dist.PrefixStore(str(number), store)
        dist.init_process_group("gloo", store=fresh, rank=rank, world_size=2)
        dist.distributed_c10d._world.pg_map[dist.group.WORLD] = "gloo", store
    assert not on_any_rank(False)


def test_a_new_group_meets_in_the_old_store(on_ranks):
    on_ranks(made_again, env={rendezvous.WAIT: "20"}, timeout=30)


def host_leaves_after_a_meeting():
    rig.start()
    if rig.rank() == 0:
        default_store().get("asleep")

    def patience(waited, present):
        if rig.rank():
            default_store().set("asleep", "1")
            time.sleep(0.7)
        return True

    meeting = rendezvous.meet("save", None, patience)
    leave()
    assert meeting is Meeting.AGREED


@ALSO_OLD_TORCH
def test_the_host_of_the_store_leaves_a_meeting_last(on_ranks):
    on_ranks(host_leaves_after_a_meeting)


def largest_of_random_values():
    """Returns how many keys the store has gained since the first round."""
    rig.start()
    rows = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3], [0, 2], [1, 3])]
    grid, keys = (rows[rig.rank() // 2], rows[2 + rig.rank() % 2]), []
    for number in range(8):
        dice = random.Random(number)
        values = [[dice.randint(-2, 2) * (number % 4) for _ in range(9)] for _ in range(4)]
        for groups in (grid, (dist.group.WORLD,)):
            found = largest_in_store(Peers(groups, rig.device()), "test", values[rig.rank()])
            assert found == list(map(max, *values))
        dist.barrier()
        keys.append(default_store().num_keys())
        dist.barrier()
    return keys[-1] - keys[0]


@ALSO_OLD_TORCH
def test_ranks_find_their_largest_values_in_the_store_and_leave_no_key(on_ranks):
    assert on_ranks(largest_of_random_values, ranks=4) == [0] * 4


def host_has_gone():
    rig.start()
    others = dist.new_group([1, 2])
    dist.barrier()
    if rig.rank() == 0:
        del others
        return leave()
    wait_until_left(0)
    wait_for_all_ranks("generate", "", others)
    with pytest.raises(FsdpCompatError, match=r"the store is gone.*barrier"):
        wait_for_all_ranks("save", "")
    with pytest.raises(ZeroDivisionError), failing_together("saving failed"):
        raise ZeroDivisionError


def test_a_lost_store_is_named_and_hides_no_error(on_ranks):
    on_ranks(host_has_gone, ranks=3)


def routed(route):
    return toys.on_device({"x": torch.ones(3, uneven_use.WIDTH), "route": route})


def only_rank_0_uses_all():
    return routed([0] if rig.rank() else list(range(uneven_use.EXPERTS)))


def host_leaves_after_a_backward_pass():
    rig.start()
    model = jobs.shard(1, uneven_use.Routed(), uneven_use.Mixture, use_orig_params=True)
    close = rendezvous.Headcount.close

    def late_close(headcount):
        with mock.patch.object(rendezvous, "default_store", side_effect=dist.DistNetworkError("reset by peer")):
            return close(headcount)

    model(**routed(list(range(uneven_use.EXPERTS))))["loss"].backward()  # or the ranks would never rely on the count
    model(**only_rank_0_uses_all())["loss"].backward()
    with mock.patch.object(rendezvous.Headcount, "close", autospec=True, side_effect=late_close) as closed:
        model(**only_rank_0_uses_all())["loss"].backward()
    return closed.call_count


def test_the_last_backward_pass_ends_without_the_host(on_ranks):
    assert on_ranks(host_leaves_after_a_backward_pass) == [0, 1]


def writer(fate):
    start_on_a_file()
    dist.barrier()
    with with_short_timeout(0.4):
        if fate == "slow":
            with failing_together("saving failed"):
                time.sleep(0 if rig.rank() else 1.5)
        elif rig.rank():
            with pytest.raises(FsdpCompatError, match=r"Rank 0 .* no sign of life"), failing_together("saving failed"):
                pass


@pytest.mark.parametrize("fate", ["slow", "lost"])
def test_ranks_wait_for_a_writer_as_long_as_it_lives(on_ranks, fate):
    on_ranks(writer, fate, timeout=30)


def stuck_writer():
    start_on_a_file()
    dist.barrier()
    with with_short_timeout(0.5):
        if rig.rank() == 0:
            with agreement.beating():
                return wait_until_left(1)
        with pytest.raises(FsdpCompatError, match="after 60 s"), failing_together("saving failed"):
            pass
    leave()


@pytest.mark.long
def test_the_wait_for_a_writer_that_lives_and_never_ends_has_a_limit(on_ranks):
    on_ranks(stuck_writer, timeout=100)


def growth(file, step):
    sizes = []
    for _ in range(2):
        for _ in range(4):
            step()
        dist.barrier()
        sizes.append(file.stat().st_size)
        dist.barrier()
    return sizes[1] - sizes[0]


def steps_on_a_file(fsdp):
    file = start_on_a_file()
    model = jobs.shard(fsdp, uneven_use.Routed(), uneven_use.Mixture, **uneven_use.options(fsdp, ()))
    with mock.patch.object(rendezvous, "_ROLL_CALLS_IN_A_FILE", 2):
        return [
            growth(file, lambda: model(**only_rank_0_uses_all())["loss"].backward()),
            growth(file, lambda: wait_for_all_ranks("The part Linear", "")),
        ]


@pytest.mark.parametrize("fsdp", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_file_does_not_grow_with_the_steps(on_ranks, fsdp):
    assert on_ranks(steps_on_a_file, fsdp)[0] == [0, 0]


def waits_on_a_file():
    file, sizes = start_on_a_file(), []
    dist.barrier()
    if rig.rank():
        rendezvous.meet("save", None, lambda *_: sizes.append(file.stat().st_size) or len(sizes) < 5)
    dist.barrier()
    return sizes


@ALSO_OLD_TORCH
def test_a_file_does_not_grow_with_a_wait(on_ranks):
    assert len(set(on_ranks(waits_on_a_file)[1])) == 1


def uneven_training(store, fsdp):
    start_on_a_file() if store == "file" else (rig.start(), take_the_store_away())
    if store == "none" and fsdp == 2:
        rig.mesh = lambda: dist.DeviceMesh.from_group(dist.group.WORLD, rig.device().type)
    uneven_use.train(fsdp, uneven_use.Routed(), {uneven_use.Mixture}, uneven_use.routed_inputs, 6)


@pytest.mark.parametrize(("store", "fsdp"), [("file", 1), ("none", 2)])
def test_unused_parameters_are_found_without_a_server(on_ranks, store, fsdp):
    on_ranks(uneven_training, store, fsdp)


def saves_without_a_store():
    saving.launch(1, "")
    take_the_store_away()
    loop, folder = saving.Loop(""), str(rig.scratch() / "state")
    loop.train(1)
    loop.accelerator.save_state(folder)
    loop.train(1)
    loop.accelerator.load_state(folder)
    loop.expect_steps(1)
    with pytest.raises(OSError, match=r"disk full \(seen on rank 1\)"), failing_together("saving failed"):
        if rig.rank():
            raise OSError("disk full")
    if rig.rank():
        os.environ[rendezvous.WAIT] = "0.1"
        with pytest.raises(FsdpCompatError, match="called on some of 2 ranks"):
            wait_for_all_ranks("save", "")


def test_a_job_saves_and_resumes_without_a_store(on_ranks):
    on_ranks(saves_without_a_store)


def guarded_without_a_store():
    rig.start()
    take_the_store_away()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jobs.shard(1, uneven_use.Routed(), uneven_use.Mixture)(**routed([0, 1, 2, 3]))["loss"].backward()
    return [str(warning.message) for warning in caught]


def test_the_guard_says_that_it_needs_a_store(on_ranks):
    assert any("guard is off" in text for text in on_ranks(guarded_without_a_store, env={"FSDP_COMPAT_GUARD": "1"})[0])
