"""`python -m fsdp_compat run` behaves as `python` does, with the patches on."""

import json
import os
import subprocess
import sys

import pytest
import torch

import stacks
from tests.tools.small_scripts import SHARDS, START, TRAINS, USES_CUDA

ENV = os.environ | {"PYTHONPATH": str(stacks.ROOT)}
SELF_PORTRAIT = """
import json, pickle, sys
class Mine: pass
pickle.loads(pickle.dumps(Mine()))
main = sys.modules["__main__"]
print(json.dumps([sys.argv, sys.path[0], __name__, __file__, __package__, vars(main) is globals()]))
"""


def python(folder, *words):
    done = subprocess.run([sys.executable, *words], cwd=folder, env=ENV, capture_output=True, text=True, timeout=300)
    return done.returncode, done.stdout, done.stderr


def run(folder, *words):
    return python(folder, "-m", "fsdp_compat", "run", *words)


@pytest.mark.parametrize("target", [["job/train.py"], ["-m", "job.train"], ["job"], ["link.py"]])
def test_the_script_sees_what_python_would_show_it(tmp_path, target):
    (tmp_path / "job").mkdir()
    for name in ("train.py", "__main__.py"):
        (tmp_path / "job" / name).write_text(SELF_PORTRAIT)
    (tmp_path / "link.py").symlink_to("job/train.py")
    words = [*target, "--help", "--", "-m", "run", "--version", "two words", ""]
    want = python(tmp_path, *words)
    assert want[0] == 0
    assert run(tmp_path, *words) == want


@pytest.mark.parametrize(
    "code", ["raise SystemExit(7)", "exit('why')", "1 / 0", "def (", "raise BrokenPipeError", "import os; os.abort()"]
)
def test_it_ends_as_python_would(tmp_path, code):
    (tmp_path / "train.py").write_text(code)
    assert run(tmp_path, "train.py") == python(tmp_path, "train.py")


@pytest.mark.parametrize(("words", "complaint"), [([], "name a script"), (["absent.py"], "no such script: absent.py")])
def test_bad_usage_is_explained(tmp_path, words, complaint):
    status, _, errors = run(tmp_path, *words)
    assert status == 2 and complaint in errors


def test_spawned_processes_are_patched_too(tmp_path):
    (tmp_path / "train.py").write_text(
        "import multiprocessing, sys\n"
        "def child(): print('fsdp_compat' in sys.modules)\n"
        "if __name__ == '__main__': multiprocessing.get_context('spawn').Process(target=child).start()\n"
    )
    assert run(tmp_path, "train.py") == (0, "True\n", "")


@pytest.mark.long
@pytest.mark.parametrize(
    "launch",
    [
        ["torch.distributed.run", "--standalone", "--nproc-per-node", "2"],
        ["accelerate.commands.launch", "--cpu", "--num_processes", "1"],
    ],
    ids=["torchrun", "accelerate"],
)
def test_under_a_launcher(tmp_path, launch):
    (tmp_path / "train.py").write_text(
        "import json, os, sys\n"
        "states = [status.state.value for status in sys.modules['fsdp_compat'].status('tied-meta-init')]\n"
        "json.dump([sys.argv, states], open(os.environ.get('RANK', '0') + '.json', 'w'))\n"
    )
    status, _, errors = python(tmp_path, "-m", *launch, "-m", "fsdp_compat", "run", "train.py", "--rate", "3")
    assert status == 0, errors
    seen = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    assert seen == [[["train.py", "--rate", "3"], ["pending"]]] * int(launch[-1])


def test_the_ranks_of_a_command_are_patched_and_keep_their_sitecustomize(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("mine = True")
    (tmp_path / "train.py").write_text(
        "import os, sys\n"
        "assert sys.modules['sitecustomize'].mine and 'fsdp_compat' in sys.modules\n"
        "open(os.environ['RANK'] + '.ran', 'w')\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", "train.py"]
    env = ENV | {"PYTHONPATH": os.pathsep.join([str(stacks.ROOT), str(tmp_path / "site")])}
    subprocess.run([sys.executable, "-m", "fsdp_compat", "run", "--", *torchrun], cwd=tmp_path, env=env, check=True)
    assert len(list(tmp_path.glob("*.ran"))) == 2


def test_a_command_keeps_its_words_and_its_exit_status(tmp_path):
    assert run(tmp_path, "--", "sh", "-c", 'echo "$1"; exit 7', "sh", "$HOME; -- x") == (7, "$HOME; -- x\n", "")


@pytest.mark.long
@pytest.mark.parametrize(
    "launch",
    [
        ["--", sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"],
        pytest.param(
            [
                "--",
                sys.executable,
                "-m",
                "accelerate.commands.launch",
                "--multi_gpu",
                "--num_processes=2",
                "--main_process_port=0",
            ],
            marks=pytest.mark.long,
        ),
    ],
    ids=["torchrun", "accelerate"],
)
def test_with_cpu_a_script_for_gpus_trains_on_real_shards(tmp_path, launch):
    ends = "torch.save(model.weight.to_local().shape, f'{dist.get_rank()}.pt'); dist.barrier()"
    (tmp_path / "train.py").write_text(START + SHARDS + USES_CUDA + TRAINS.replace("10**9", "2") + ends)
    status, _, errors = run(tmp_path, "--cpu", *launch, "train.py")
    assert status == 0, errors
    assert [torch.load(path) for path in tmp_path.glob("*.pt")] == [(2, 4)] * 2
