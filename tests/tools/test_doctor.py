"""`python -m fsdp_compat doctor` gives each verdict on real ranks, and stops cleanly."""

import json
import os
import signal
import subprocess
import sys

import psutil

import stacks

COMMAND = [sys.executable, "-m", "fsdp_compat", "doctor"]


def start(folder, *words, **variables):
    env = os.environ | {"PYTHONPATH": str(stacks.ROOT), "TMPDIR": str(folder), **variables}
    pipe = subprocess.PIPE
    return subprocess.Popen([*COMMAND, *words], cwd=folder, env=env, stdout=pipe, stderr=pipe, text=True)


def test_the_three_verdicts(tmp_path):
    verdicts = {
        "scalar-parameters-fsdp1": "present and fixed",
        "accelerate-state-dict": "not present",
        "scalar-parameters-fsdp2": "still broken",
    }
    doctor = start(tmp_path, "--json", *verdicts, FSDP_COMPAT_DISABLE="scalar-parameters-fsdp2")
    output, progress = doctor.communicate(timeout=300)
    results = json.loads(output)["results"]
    assert {result["id"]: result["verdict"] for result in results} == verdicts
    assert doctor.returncode == 1
    assert "[3/3]" in progress and "FSDP_COMPAT_DISABLE" in results[2]["note"] and "Traceback" in results[2]["log"]


def test_ctrl_c_leaves_a_summary_and_no_process_or_file(tmp_path):
    doctor = start(tmp_path)
    assert any(line.startswith("[1/") for line in doctor.stdout)
    children = psutil.Process(doctor.pid).children(recursive=True)
    doctor.send_signal(signal.SIGINT)
    output, errors = doctor.communicate(timeout=60)
    assert doctor.returncode == 130
    assert "not reached" in output and "Traceback" not in errors
    assert children and not psutil.wait_procs(children, timeout=10)[1]
    assert list(tmp_path.glob("fsdp_compat*")) == []


def test_an_unknown_id_gets_a_suggestion(tmp_path):
    doctor = start(tmp_path, "cache-pytre")
    assert "the nearest is 'cache-pytree'" in doctor.communicate(timeout=60)[1]
    assert doctor.returncode == 2
