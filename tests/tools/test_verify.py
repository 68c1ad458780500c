"""`verify` as a command: what it cannot tell, bad input, `--shrink`, and how it ends."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import stacks
from fsdp_compat.tools.verify import launch_config
from tests.tools.small_scripts import SHARDS, START, TRAINER, TRAINS

COMMAND = [sys.executable, "-m", "fsdp_compat", "verify"]
ENV = os.environ | {"PYTHONPATH": str(stacks.ROOT)}
LLAMA_70B = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 128256}


UNSEEDED = TRAINS.replace("torch.randn(2, 4,", "torch.tensor([byte / 255 for byte in os.urandom(4)],")
EXITS = "try:\n    open('absent.txt')\nexcept OSError:\n    exit(1)"
UNDECIDED = {
    "no FSDP": (START + TRAINS, "shards no model", "set-up"),
    "no step": (START + SHARDS, "ends before any optimizer has stepped", "script"),
    "crash": (START + SHARDS + "open('absent.txt')", "fails unsharded too: it crashes before its first", "script"),
    "exit status": (START + SHARDS + EXITS, "FileNotFoundError", "script"),
    "arguments": ("import argparse; argparse.ArgumentParser().error('no --data')", "error: no --data", "script"),
    "not Python": ("def (", "SyntaxError", "script"),
    "nan": (START + SHARDS + TRAINS.replace("square()", "log()"), "the loss is not finite", "script"),
    "zero": (START + SHARDS + TRAINS.replace("square()", "mul(0)"), "all gradients are zero", "set-up"),
    "unseeded batches": (START + SHARDS + UNSEEDED, "Seed what draws", "script"),
    "end": (START + SHARDS + TRAINS + "open('absent.txt')", "crashes after step 4. FileNotFoundError", "script"),
    "a real GPU": (START + "torch.cuda.default_generators or torch._C._cuda_init()", "crashes", "verify"),
    "the stand-in": (START + SHARDS + "model._get_fsdp_state()" + TRAINS, "the unsharded run crashes", "verify"),
}


@pytest.mark.long
def test_an_operation_that_fails_on_shards_is_not_blamed_on_verify(verify, script):
    report = verify(script(START + SHARDS + "model.weight @ torch.ones(4).cuda()" + TRAINS))
    assert report.verdict == "crash" and "DTensor" in report.reason


@pytest.mark.long
def test_ranks_that_train_on_the_same_batches_draw_a_warning(verify, script):
    assert verify(script(START + SHARDS + TRAINS)).warnings == ["All ranks train on the same batches."]
    assert not verify(script(START + SHARDS + "torch.manual_seed(dist.get_rank())" + TRAINS)).warnings


@pytest.mark.long
@pytest.mark.parametrize("case", UNDECIDED)
def test_what_cannot_be_told_has_a_reason_and_a_culprit(verify, script, case):
    text, reason, blame = UNDECIDED[case]
    report = verify(script(text))
    assert (report.status, report.blame) == (2, blame) and reason in report.reason


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("", "it is empty"),
        ("# nothing yet", "it is empty"),
        ("a: [", "it cannot be read"),
        ("min_num_params: 1", "it has no `distributed_type`"),
        ("distributed_type: DEEPSPEED", "it is not for FSDP"),
        ("distributed_type: FSDP\nunheard_of: 1", "unheard_of"),
        (None, "it is a folder"),
    ],
)
def test_a_bad_config_file_is_named(verify, script, tmp_path, config, cause):
    (tmp_path / "fsdp.yaml").mkdir() if config is None else (tmp_path / "fsdp.yaml").write_text(config)
    report = verify("--config", "fsdp.yaml", script(START))
    assert report.status == 2 and report.reason.startswith("fsdp.yaml cannot be used: ") and cause in report.reason


@pytest.mark.long
def test_a_config_for_ddp_is_named_if_nothing_gets_sharded(verify, script, tmp_path):
    (tmp_path / "ddp.yaml").write_text("distributed_type: MULTI_GPU")
    assert "ddp.yaml is not for FSDP" in verify("--config", "ddp.yaml", script(START + TRAINS)).reason


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_bare_no_in_a_config_is_a_word(on_ranks, tmp_path, encoding):
    config = "distributed_type: FSDP\r\nmixed_precision: no\r\nfsdp_config:\r\n  fsdp_version: 2\r\n"
    (tmp_path / "fsdp.yaml").write_bytes(config.encode(encoding))
    [env] = on_ranks(launch_config.environment, str(tmp_path / "fsdp.yaml"), 2, ranks=1)
    assert (env["ACCELERATE_MIXED_PRECISION"], env["FSDP_VERSION"]) == ("no", "2")


def test_more_ranks_than_the_memory_holds_are_not_started(verify, script):
    report = verify("--ranks=100000", script(START))
    assert report.status == 2 and "free memory holds at most" in report.reason


@pytest.mark.long
def test_a_run_that_is_out_of_time_says_where_it_was(verify, script):
    report = verify("--timeout=3", script(START + SHARDS + "time.sleep(600)"))
    assert "--timeout" in report.reason and report.places == ["train.py:8"] * 2


@pytest.mark.long
def test_a_70b_config_is_shrunk_and_needs_no_weights(verify, script, tmp_path):
    (tmp_path / "llama").mkdir()
    (tmp_path / "llama/config.json").write_text(json.dumps(LLAMA_70B))
    model = "tf.AutoModelForCausalLM.from_pretrained('llama')"
    report = verify("--shrink", "--no-resume", "--steps=1", script(TRAINER.format(arguments="", model=model)))
    assert report.status == 0
    assert "2 LlamaDecoderLayer" in report.sharding[0]


@pytest.mark.long
def test_ctrl_c_leaves_no_process_and_no_file(script, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    words = [*COMMAND, script(START + SHARDS + "time.sleep(600)")]
    with subprocess.Popen(words, cwd=tmp_path, env=ENV | {"TMPDIR": str(temporary)}) as command:
        while command.poll() is None and len(list(temporary.glob("verify-*/0/*.record"))) < 2:
            time.sleep(0.2)
        started = psutil.Process(command.pid).children(recursive=True)
        command.send_signal(signal.SIGINT)
        assert command.wait(60) == 130
    assert len(started) >= 3 and not psutil.wait_procs(started, timeout=10)[1]
    assert not list(temporary.glob("verify-*"))


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "name a script"),
        (["absent.py"], "no such file: absent.py"),
        (["--ranks", "1", "x"], "at least 2"),
        (["."], "is a folder"),
    ],
)
def test_bad_usage_is_explained(tmp_path, words, complaint):
    done = subprocess.run([*COMMAND, *words], cwd=tmp_path, env=ENV, capture_output=True, text=True)
    assert done.returncode == 2 and complaint in done.stderr
