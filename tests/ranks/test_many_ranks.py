"""A whole job (RAM-efficient load, train, generate, save, resume) beyond two ranks."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as tf

import stacks
from fsdp_compat import rig
from fsdp_compat.engine import versions
from fsdp_compat.fsdp import units
from fsdp_compat.scenarios import jobs, reference, saving, toys
from fsdp_compat.scenarios.case import FSDP2_TRAINER

FSDP_VERSIONS = [1, 2] if versions.matches(**FSDP2_TRAINER) else [1]


def shards_per_unit(model):
    unit = units.units(model)[0]
    return unit.world_size if units.is_fsdp1(unit) else next(model.parameters()).device_mesh.shape[-1]


def whole_job(fsdp, hybrid, state_dict_type):
    launch = jobs.launch_hybrid if hybrid else jobs.launch
    launch(fsdp, cpu_ram_efficient_loading=True, state_dict_type=state_dict_type)
    base, batch = toys.llama(tied=True), toys.lm_batch(12)
    folder, want = jobs.on_disk(base), reference.adam(base, batch)

    def trainer(**options):
        return jobs.trainer(tf.LlamaForCausalLM.from_pretrained(folder), batch, **options)

    first = trainer(save_strategy="steps", save_steps=2)
    first.train()
    assert shards_per_unit(first.model_wrapped) == (2 if hybrid else rig.world())
    reference.expect_weights(first.model_wrapped, want)

    prompt = toys.tokens(rig.world())[rig.rank()][None].to(rig.device())
    settings = {"input_ids": prompt, "do_sample": False, "max_new_tokens": 2 + 2 * rig.rank()}
    assert torch.equal(first.model.eval().generate(**settings), want.generate(**settings))

    resumed = trainer(folder="resumed")
    resumed.train(resume_from_checkpoint=str(rig.scratch() / "out" / "checkpoint-2"))
    reference.expect_weights(resumed.model_wrapped, want, "resumed weights")
    resumed.save_model(str(rig.scratch() / "final"))
    return saving.expect_saved(rig.scratch() / "final", want)


@pytest.mark.stacks("latest", "v4.57", "v4.44")
@pytest.mark.parametrize(
    ("ranks", "nodes", "state_dict_type"),
    [
        (3, 1, "FULL_STATE_DICT"),
        (4, 2, "SHARDED_STATE_DICT"),
        pytest.param(3, 1, "SHARDED_STATE_DICT", marks=pytest.mark.long),
        pytest.param(4, 2, "FULL_STATE_DICT", marks=pytest.mark.long),
    ],
)
@pytest.mark.parametrize("fsdp", FSDP_VERSIONS)
def test_forked_ranks(on_ranks, fsdp, ranks, nodes, state_dict_type):
    on_ranks(whole_job, fsdp, nodes == 2, state_dict_type, ranks=ranks, nodes=nodes)


@pytest.mark.long
@pytest.mark.parametrize("fsdp", FSDP_VERSIONS)
def test_two_torchrun_nodes(tmp_path, fsdp):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nnodes 2 --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    env, logs = os.environ | {"PYTHONPATH": str(stacks.ROOT)}, [tmp_path / f"node{node}.log" for node in range(2)]
    nodes = []
    for node, log in enumerate(logs):
        command = [sys.executable, *torchrun.split(), f"--node-rank={node}", __file__, str(fsdp), str(tmp_path)]
        with log.open("w") as output:
            nodes.append(subprocess.Popen(command, env=env, stdout=output, stderr=output))
    try:
        statuses = [node.wait(timeout=400) for node in nodes]
    finally:
        for node in nodes:
            node.send_signal(signal.SIGTERM)  # torchrun then ends its ranks
            node.wait()
    assert statuses == [0, 0], "".join(log.read_text()[-5000:] for log in logs)
    assert "saved tensors are one process's" in logs[0].read_text()


if __name__ == "__main__":
    rig.start(timeout=120)
    rig.launch = rig.Launch(Path(sys.argv[2]), 120, Path(), rig.backend())
    print(whole_job(int(sys.argv[1]), False, "SHARDED_STATE_DICT"))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
