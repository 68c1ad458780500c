"""An import in Ray Train's driver reaches all of its workers, or none and says so.

Ray probes cloud metadata addresses and an outside route, so it only ever runs in a network that has just loopback.
"""

import json
import os
import subprocess
import sys
import tempfile

import pytest

import stacks

pytestmark = pytest.mark.stacks("clients")

SEALED = ["unshare", "-Urn", "--pid", "--mount-proc", "--kill-child", "sh", "-c", 'ip link set lo up && "$@"', "sh"]
TESTS = stacks.ROOT / "tests" / "tools"


@pytest.fixture
def ray_job(tmp_path):
    """Run the driver on two nodes, and return its log and what each worker found."""
    pytest.importorskip("ray")
    if subprocess.run(["env", *SEALED, "true"], capture_output=True).returncode:
        pytest.skip("needs `unshare` and `ip` to make a network namespace with only loopback")

    def run(api, *flags, installed=(True, True), **switches):
        (tmp_path / "ray_bootstrap_config.yaml").touch()
        paths = [str(stacks.ROOT) if has_it else "" for has_it in installed]
        command = [sys.executable, TESTS / "ray_machines.py", *paths, TESTS / "user_scripts/ray_driver.py", tmp_path]
        with tempfile.TemporaryDirectory() as short:  # for the paths of Ray's sockets
            env = {
                "PATH": os.environ["PATH"],
                "PYTHONPATH": str(stacks.ROOT),
                "HOME": str(tmp_path),
                "RAY_USAGE_STATS_ENABLED": "0",
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
                "RAY_TMPDIR": short,
                "RAY_TRAIN_V2_ENABLED": str(int(api == "v2")),
                "GLOO_SOCKET_IFNAME": "lo",
            }
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 600}
            done = subprocess.run([*SEALED, *command, *flags], env=env | switches, cwd=tmp_path, **options)
        print(done.stdout)
        return done, [json.loads(path.read_text()) for path in sorted(tmp_path.glob("rank*.json"))]

    return run


@pytest.mark.long
@pytest.mark.parametrize("how", ["v1", "v2", "v2 tune"])
def test_the_drivers_import_gives_one_processs_gradient_norm(ray_job, tmp_path, how):
    done, workers = ray_job(*how.split(), "undo", FSDP_COMPAT_DISABLE="clip-grad-value")
    assert done.returncode == 0
    assert len({worker["machine"] for worker in workers}) == 2
    for worker in workers:
        assert [worker["fsdp"], worker["ddp"]] == pytest.approx([worker["alone"]] * 2, rel=1e-5)
        assert worker["states"]["clip-grad-value"] == worker["states"]["second-backward"] == "disabled"
        assert worker["states"]["sharded-accumulation"] in ("active", "pending")
    # A restored run must take the switches of its own driver.
    assert not [path for path in (tmp_path / "runs").rglob("*.pkl") if b"FSDP_COMPAT" in path.read_bytes()]


@pytest.mark.long
@pytest.mark.parametrize(
    ("api", "installed", "message"),
    [("v2", (True, False), "no Ray worker gets the driver's import"), ("v1", (False, False), "missing or too old on")],
)
def test_where_a_machine_lacks_the_package_the_job_says_so_and_runs_as_on_stock(ray_job, api, installed, message):
    done, workers = ray_job(api, installed=installed)
    assert done.returncode == 0
    assert message in done.stdout
    assert [worker["states"] for worker in workers] == [None, None]
    for worker in workers:
        assert worker["ddp"] == pytest.approx(worker["alone"], rel=1e-5)
        assert worker["fsdp"] < 0.99 * worker["alone"]  # the fault that the import mends


@pytest.mark.long
def test_strict_mode_stops_the_job_where_a_machine_lacks_the_package(ray_job):
    done, workers = ray_job("v2", installed=(True, False), FSDP_COMPAT_STRICT="1")
    assert (done.returncode, workers) == (1, [])
    assert "no Ray worker gets the driver's import" in done.stdout


@pytest.mark.stacks("latest")
def test_a_scripts_own_module_named_ray_is_left_alone(tmp_path):
    (tmp_path / "ray.py").touch()
    env = os.environ | {"PYTHONPATH": str(stacks.ROOT)}
    subprocess.run([sys.executable, "-W", "error", "-c", "import fsdp_compat, ray"], env=env, cwd=tmp_path, check=True)
