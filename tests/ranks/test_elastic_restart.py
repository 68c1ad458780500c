"""Two torchrun nodes of two ranks lose a rank in a step and another in a save, and end on an unbroken run's weights.

This file is also the script of the cluster, its nodes and their ranks. The cluster is a network namespace with
only loopback, and each node has UTS and mount namespaces of its own.
"""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import stacks

NAMESPACES = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
STEPS, NODES = 5, ("node0", "node1")


def cluster(home, disks, *job):
    (home / "hosts").write_text("127.0.0.1 localhost\n127.0.0.1 node0\n127.0.0.1 node1\n")
    subprocess.run(
        f"ip link set lo up && mount --bind {shlex.quote(str(home))}/hosts /etc/hosts", shell=True, check=True
    )
    (home / "mount").mkdir()
    nodes = []
    for name in NODES:
        (disk := home / ("shared" if disks == "shared" else name)).mkdir(exist_ok=True)
        mount = shlex.join(["mount", "--bind", str(disk), str(home / "mount")])
        start = shlex.join([sys.executable, __file__, "node", str(home), disks, *job])
        script = f"hostname {name} && {mount} && {start}"
        nodes.append(subprocess.Popen(["unshare", "--uts", "--mount", "sh", "-c", script]))
    sys.exit(max(abs(node.wait()) for node in nodes))


def node(home, *job):
    """It forks its ranks, so that a restart imports nothing again. torchrun numbers the nodes by their names."""
    from torch.distributed import run
    from transformers import LlamaForCausalLM, Trainer  # noqa: F401

    name = socket.gethostname()
    options = (
        "--nnodes 2 --nproc-per-node 2 --max-restarts 4 --start-method fork --run-path --rdzv-backend c10d "
        f"--rdzv-endpoint {NODES[0]}:29400 --rdzv-conf is_host={name == NODES[0]} --local-addr {name}"
    )
    run.main([*options.split(), __file__, "rank", str(home), *job])


def rank(home, disks, fsdp, flags):
    import torch
    import torch.distributed as dist
    import transformers as tf

    from fsdp_compat import rig
    from fsdp_compat.scenarios import reference, saving

    def die_once(who, moment):
        if rig.rank() == who and not (home / moment).exists():
            (home / moment).touch()
            os.kill(os.getpid(), signal.SIGKILL)

    class Watch(tf.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            with (home / f"starts-{rig.rank()}").open("a") as starts:
                print(json.dumps([socket.gethostname(), state.global_step]), file=starts)

        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step == 1:
                die_once(1, "killed-in-a-step")

    def save_state(state, file, real=tf.TrainerState.save_to_json):
        """The last machine that writes one dies at its third state file, after the other has written its own."""
        if state.global_step == 3:
            die_once(2 * (disks == "separate"), "killed-in-a-save")
        real(state, file)

    rig.start(timeout=60)
    rig.launch = rig.Launch(home / "mount", 120, Path(), rig.backend())
    saving.launch(int(fsdp), flags)
    if unbroken := not (home / "unbroken.pt").exists():
        (trainer := saving.trainer(flags, max_steps=STEPS, folder="unbroken")).train()
        weights = reference.weights(trainer.model)
    dist.barrier()
    if unbroken:
        saving.on_rank_0(lambda: torch.save(weights, home / "unbroken.pt"))
    options = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    trainer = saving.trainer(flags, max_steps=STEPS, save_on_each_node=disks == "separate", **options)
    trainer.add_callback(Watch())
    tf.TrainerState.save_to_json = save_state
    trainer.train(resume_from_checkpoint=not unbroken)
    weights, want = reference.weights(trainer.model), torch.load(home / "unbroken.pt")
    assert weights.keys() == want.keys() and all(torch.equal(weights[name], want[name]) for name in want)
    (home / f"ended-{rig.rank()}").touch()
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.long
@pytest.mark.parametrize(("disks", "fsdp", "flags"), [("shared", 2, "sharded+dropout"), ("separate", 1, "dropout")])
def test_a_rank_is_killed_in_a_step_and_in_a_save(tmp_path, disks, fsdp, flags):
    if not all(map(shutil.which, ("unshare", "ip"))) or subprocess.call([*NAMESPACES, "true"]):
        pytest.skip("no namespaces can be made here")
    env = os.environ | {"PYTHONPATH": str(stacks.ROOT), "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    # Without it a restarted gloo rank may connect to a dead one's address, on stock torch too.
    env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    command = [*NAMESPACES, sys.executable, __file__, "cluster", str(tmp_path), disks, str(fsdp), flags]
    with (tmp_path / "log").open("w") as log:
        status = subprocess.run(command, env=env, stdout=log, stderr=log, timeout=600).returncode
    assert status == 0, (tmp_path / "log").read_text()[-10_000:]
    for number in range(4):
        starts = [json.loads(line) for line in (tmp_path / f"starts-{number}").read_text().splitlines()]
        assert starts == [[NODES[number // 2], step] for step in (0, 1, 2)]
        assert (tmp_path / f"ended-{number}").exists()
    for disk in ["shared"] if disks == "shared" else NODES:
        assert os.listdir(tmp_path / disk / "out") == [f"checkpoint-{STEPS}"]


if __name__ == "__main__":
    {"cluster": cluster, "node": node, "rank": rank}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
