"""Ranks meet in the store without filling it, and whatever a killed job has left there."""

import zlib

import pytest
import torch.distributed as dist

from fsdp_compat import FsdpCompatError, rig
from fsdp_compat.ranks import rendezvous
from fsdp_compat.ranks.agreement import failing_together
from fsdp_compat.scenarios import saving


def keys_after_each_save():
    saving.launch(1, "")
    loop, counts = saving.Loop(""), []
    for _ in range(4):
        loop.train(1)
        loop.accelerator.save_state(str(rig.scratch() / "state"))
        loop.model.generate(saving.batch("")["input_ids"], max_new_tokens=1)
        dist.barrier()
        counts.append(dist.distributed_c10d._get_default_store().num_keys())
        dist.barrier()
    return counts


def test_keys_do_not_pile_up(on_ranks):
    assert len(set(on_ranks(keys_after_each_save, ranks=3)[0])) == 1


def restarted(left, caller):
    """The store is as a job leaves it that is killed in its first meeting."""
    rig.start()
    store = dist.distributed_c10d._get_default_store()
    place = f"fsdp_compat/save/{zlib.crc32(b'[0, 1]')}"
    saving.on_rank_0(lambda: [store.add(place, 1), store.add(f"{place}/1/0", left)])
    if rig.rank() == caller:
        with pytest.raises(FsdpCompatError, match="did not join"):
            rendezvous.wait_for_all_ranks("save", "")
    dist.barrier()
    assert rendezvous.rendezvous("save").meet(lambda waited, _: waited < 30) is rendezvous.Meeting.AGREED
    assert rendezvous.rendezvous("save")._place == place


@pytest.mark.parametrize(("left", "caller"), [(1, 0), (1, 1), (rendezvous._COMPLETE + 1, 1)])
def test_a_restart_does_not_count_the_killed_ranks(on_ranks, left, caller):
    on_ranks(restarted, left, caller, env={"FSDP_COMPAT_SAVE_WAIT": "0.2"})


class QuotaError(OSError):
    def __init__(self, *, user):
        super().__init__(122, f"{user} is over quota")


def shared_error():
    rig.start()
    with pytest.raises(QuotaError, match=r"saving failed: QuotaError.*over quota \(seen on rank 1\)") as caught:
        with failing_together("outer"), failing_together("saving failed"):
            if rig.rank():
                raise QuotaError(user="somebody")
    assert isinstance(caught.value, FsdpCompatError) and caught.value.errno == 122


def test_an_error_keeps_its_type_on_every_rank(on_ranks):
    on_ranks(shared_error)
