"""`python -m fsdp_compat why` finds a symptom in mangled logs, in public threads and in real ranks' logs."""

import argparse
import gzip
import json
import re
import subprocess
import sys
import textwrap
import traceback
import tracemalloc

import pytest
import torch

import fsdp_compat
import stacks
from fsdp_compat.engine.errors import FsdpCompatError, GuardError, error_like
from fsdp_compat.scenarios import toys
from fsdp_compat.scenarios.case import cases_of, scenario_modules
from fsdp_compat.tools.commands import why
from fsdp_compat.tools.known_limits import INSPECT, LIMITS
from fsdp_compat.tools.why import stock_errors
from fsdp_compat.tools.why.search import find
from tests.matrix import errors, results

PATCHES = [status.patch for status in fsdp_compat.status()]
ERROR = "ValueError: fully_shard doesn't support scalar parameters. Change logit_scale to a 1D tensor"
LOG = f"step 1\nstep 2\n[rank1]: {ERROR}\nbye\n"
PATCH = "scalar-parameters-fsdp2"


def ask(capsys, *words):
    status = why.main(argparse.Namespace(text=list(map(str, words)), json=True))
    output = capsys.readouterr()
    return status, json.loads(output.out)["matches"] if output.out else output.err


@pytest.mark.parametrize(
    "content",
    [
        LOG.replace("\n", "\r\n").encode(),
        LOG.replace("scalar", "\x1b[1;31mscalar\x1b[0m").encode(),
        LOG.replace("scalar", "#033[31mscalar#033[0m").encode(),
        LOG.replace("'", "\u2019").encode(),
        LOG.encode("utf-16"),
        b"\xff\x80\x00" + LOG.encode(),
        gzip.compress(LOG.encode()),
    ],
    ids=["crlf", "colour", "syslog", "curly", "utf-16", "binary", "gzip"],
)
def test_a_log_file_in_any_form(tmp_path, capsys, content):
    log = tmp_path / ("job.log.gz" if content.startswith(b"\x1f\x8b") else "job.log")
    log.write_bytes(content)
    status, (match,) = ask(capsys, log)
    assert (status, match["id"], match["line"], match["state"]) == (0, PATCH, 3, "active")
    assert match["text"] == f"[rank1]: {ERROR}"


def test_a_paste_that_a_terminal_wrapped():
    for lines in textwrap.wrap(ERROR, 30), [ERROR[:20], ERROR[20:]]:
        assert list(find(PATCHES, ["".join(f"[rank0]: {line}\n" for line in lines)])) == [PATCH]


@pytest.mark.parametrize(
    ("words", "patch_id"),
    [("generate hangs", "sharded-generate"), ("the loss jumps after resuming", "resume-optimizer")],
)
def test_a_silent_fault_is_found_by_its_description(words, patch_id):
    assert patch_id in find(PATCHES, [words])


def test_a_long_log_is_read_in_pieces_and_a_match_may_straddle_two(tmp_path, capsys):
    lines = 16 * 2**20 // 64
    filler = ("x" * 63 + "\n") * lines
    (tmp_path / "job.log").write_text(filler[:-25] + ERROR)
    fsdp_compat.status(PATCH, load=True)
    tracemalloc.start()
    _, (match,) = ask(capsys, tmp_path / "job.log")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (match["id"], match["line"]) == (PATCH, lines)
    assert peak < len(filler) / 2


@pytest.mark.parametrize("words", [["ZeroDivisionError: division by zero"], ["ZeroDivisionError"], ["it", "is", "odd"]])
def test_no_match(capsys, words):
    assert ask(capsys, *words) == (1, [])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([" "], "no text"),
        *[
            ([name], f"no such file: {name}")
            for name in ("gone.log", "joblog", "logs/rank0", "job.log.1", "my job.log")
        ],
        (["/my logs/OutOfMemoryError.2"], "no such file: /my logs/"),
        (["job.log", "gone"], "no such file: gone"),
        (["gone.1", "job.log"], "no such file: gone.1"),
        (["checkpoint-2"], "inspect checkpoint-2"),
        (["job.gz"], "cannot read job.gz: Not a gzipped file"),
    ],
)
def test_bad_input_is_named(tmp_path, monkeypatch, capsys, words, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "checkpoint-2").mkdir()
    for name in ("job.log", "job.gz"):
        (tmp_path / name).write_text(LOG)
    status, message = ask(capsys, *words)
    assert status == 2 and cause in message


def test_a_message_that_holds_a_path_is_no_file(capsys):
    assert ask(capsys, f"/src/train.py: {ERROR}")[0] == ask(capsys, *ERROR.split())[0] == 0


def test_standard_input_and_an_answer_without_torch():
    code = "import sys, fsdp_compat.__main__ as m; status = m.main(); print(status, 'torch' in sys.modules)"
    command, text = [sys.executable, "-c", code, "why"], "OSError: No space left on device\n"
    done = subprocess.run(command, input=text, capture_output=True, text=True, cwd=stacks.ROOT)
    assert done.stdout.startswith("failed-write (not a patch)") and done.stdout.endswith("\n1 False\n")


def test_an_error_with_several_causes(capsys):
    assert why.main(argparse.Namespace(text=["RuntimeError: 'weight' must be 2-D"], json=False)) == 0
    out = capsys.readouterr().out
    assert out.startswith("Several causes fit.") and "\nother-sharding (not a patch)\n" in out
    assert "not needed: transformers" in out.partition("\ntrainer-keeps-wrapper\n")[2]


def test_no_message_from_a_public_thread_gets_a_wrong_answer():
    ids = [entry.id for entry in (*PATCHES, *LIMITS)]
    assert len(set(ids)) == len(ids)
    lines = (stacks.ROOT / "tests/tools/why_messages.tsv").read_text(encoding="utf-8").splitlines()
    right = 0
    for answer, thread, message in (line.split("\t") for line in lines if not line.startswith("#")):
        assert answer in (*ids, "none"), thread
        named = find(PATCHES, [message.replace("\\n", "\n")])
        assert answer in named or not named, thread
        right += answer in named
    assert right >= 44  # silence is never wrong, so it must not pass for an answer


def traceback_of(error, folder):
    frames = (frame.split(":") for frame in error.frames)
    stack = "".join(f'  File "/lib/{file}", line 7, in {name}\n' for file, name in frames)
    return f'  File "/{folder}/train.py", line 7, in main\n{stack}{error.message}'


def test_each_recorded_error_names_its_patch():
    distinct = {(error.patch_id, *error.clues()): error for error in stock_errors.recorded()}.values()
    assert [one for one in distinct if one.patch_id not in find(PATCHES, [traceback_of(one, "fsdp-job")])] == []


def test_the_recorded_errors_are_in_step_with_the_scenarios():
    """If this fails, run `python -m tests.matrix.errors ID` on the stack that it names."""
    recorded, found = stock_errors.load(), results.load()
    measured_stacks = {run["stack"] for runs in recorded.values() for run in runs.values()}
    assert recorded.keys() <= scenario_modules().keys()
    for patch_id in scenario_modules():
        cases, runs = {case.name: case for case in cases_of(patch_id)}, recorded.get(patch_id, {})
        for name, run in runs.items():
            assert name in cases, f"{patch_id} on {run['stack']}"
            text = f"{run.get('error')} {run.get('frames')}"
            assert "error" not in run or re.search(cases[name].fails_with, text), f"{patch_id} on {run['stack']}"
        for name in cases.keys() - runs.keys():
            for stack in measured_stacks.intersection(cases[name].proven_on):
                assert not errors.crashes(found, stack, patch_id, cases[name]), f"{patch_id} on {stack}"


@pytest.mark.parametrize(
    "message",
    [
        "KeyError: None",
        "KeyError: 'sum'",
        "TypeError: cannot pickle 'module' object",
        "cannot pickle 'module' object",
        "'NoneType' object is not callable",
        "object has no attribute",
        "With FSDP I get IndexError: index out of range in self",
        "RuntimeError: mat1 and mat2 must have the same dtype, but got Float and BFloat16",
        "The size of tensor a (17) must match the size of tensor b (16) at non-singleton dimension 3",
        "FileNotFoundError: [Errno 2] No such file or directory: 'data/train.json'",
        "FSDP: size mismatch for embed_tokens.weight: copying a param with shape torch.Size([32000, 4096]) from "
        "checkpoint, the shape in current model is torch.Size([32008, 4096])",
    ],
)
def test_a_generic_message_gets_no_answer(message):
    assert find(PATCHES, [message]) == {}


def test_a_generic_error_needs_its_traceback_and_a_job_with_fsdp():
    error = next(error for error in stock_errors.recorded() if "cannot pickle" in error.message)
    assert list(find(PATCHES, [traceback_of(error, "fsdp-job")])) == ["copy-sharded", "not-only-fsdp"]
    assert find(PATCHES, [traceback_of(error, "job")]) == {}
    assert find(PATCHES, [traceback_of(error, "fsdp-job").replace("swa_utils", "dataloader")]) == {}


def test_the_patch_whose_traceback_fits_comes_first(capsys):
    for patch_id in ("call-a-part", "diffusers-saving", "second-backward"):
        error = next(one for one in stock_errors.recorded() if one.patch_id == patch_id and "storage" in one.message)
        matches = find(PATCHES, [traceback_of(error, "fsdp-job")])
        assert len(matches) > 3 and matches[patch_id].weight == max(match.weight for match in matches.values())


DAMAGED = {
    "flat": ("flat-tensors", lambda name, tensor: (name, tensor.flatten())),
    "empty": ("flat-tensors", lambda name, tensor: (name, tensor.new_empty(0))),
    "a third": ("one-ranks-shards", lambda name, tensor: (name, tensor.chunk(3)[0])),
    "prefix": ("wrapper-in-keys", lambda name, tensor: (f"_fsdp_wrapped_module.{name}", tensor)),
}


def assert_it_points_to_inspect(capsys, text, limit):
    why.main(argparse.Namespace(text=[text], json=True))
    answer = json.loads(capsys.readouterr().out)
    assert ([one["id"] for one in answer["limits"]], answer["next"]) == ([limit], [INSPECT]), text
    assert INSPECT in answer["limits"][0]["way_out"] and "export PATH OUT" in answer["limits"][0]["way_out"]


def error_from(load, *args):
    """As in a later job, which knows nothing of FSDP."""
    with pytest.raises(Exception) as caught:  # each library has its own
        load(*args)
    text = "".join(traceback.format_exception(caught.value))
    return re.sub(r"(?<!_)fsdp", "", text)


@pytest.mark.parametrize(("limit", "damage"), DAMAGED.values(), ids=DAMAGED)
def test_damaged_weights(capsys, limit, damage):
    model = toys.llama()
    state = dict(damage(*entry) for entry in model.state_dict().items())
    assert_it_points_to_inspect(capsys, error_from(model.load_state_dict, state), limit)


@pytest.mark.parametrize("share", [0, 0.001, 0.9])
def test_truncated_files(tmp_path, capsys, share):
    from safetensors.torch import load_file, save_file

    for save, load in ((torch.save, torch.load), (save_file, load_file)):
        save({"weight": torch.ones(9999)}, file := tmp_path / "weights")
        file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
        assert_it_points_to_inspect(capsys, error_from(load, file), "truncated-file")


def test_a_checkpoint_without_weights(tmp_path, capsys):
    model = toys.llama()
    model.config.save_pretrained(folder := tmp_path / "checkpoint-2")
    assert_it_points_to_inspect(capsys, error_from(model.from_pretrained, folder), "missing-file")


def test_an_empty_adapter(tmp_path, capsys):
    import peft
    from safetensors.torch import save_file

    peft.LoraConfig(target_modules=["q_proj"]).save_pretrained(tmp_path)
    save_file({}, tmp_path / "adapter_model.safetensors")
    with pytest.warns(UserWarning) as warned:
        peft.PeftModel.from_pretrained(toys.llama(), tmp_path)
    assert_it_points_to_inspect(capsys, "\n".join(str(one.message) for one in warned), "empty-adapter")


def test_missing_optimizer_state_has_a_patch_and_a_way_to_recover():
    error = next(error for error in stock_errors.recorded() if error.patch_id == "resume-optimizer")
    assert {"resume-optimizer", "missing-optimizer-state"} <= find(PATCHES, [error.message]).keys()


def test_a_limit_is_no_patch(capsys):
    status = why.main(argparse.Namespace(text=["OSError: No space left on device"], json=True))
    answer = json.loads(capsys.readouterr().out)
    assert (status, answer["matches"], answer["next"]) == (1, [], [])
    assert answer["limits"][0]["id"] == "failed-write"


@pytest.mark.parametrize("make", [FsdpCompatError, GuardError, lambda message: error_like(OSError, message)])
def test_a_refusal_is_quoted_with_its_way_out(make):
    log = "".join(traceback.format_exception_only(make("It cannot go on. " * 20 + "Do this instead.")))
    (name, match), *others = find(PATCHES, [log]).items()
    assert (name, others) == ("refusal", []) and match.text.endswith("Do this instead.")


@pytest.mark.parametrize("file", ["deepspeed/runtime/engine.py", "torch/nn/parallel/distributed.py"])
def test_no_patch_is_named_for_another_engine(file):
    log = f"  File \"/lib/{file}\", line 9, in forward\nRuntimeError: 'weight' must be 2-D\n"
    assert list(find(PATCHES, [log])) == ["other-engine"]


@pytest.mark.parametrize(
    ("engine", "has_patch", "has_other"),
    [("DeepSpeed", False, True), ("ColossalAI", False, True), ("FSDP", True, False)],
)
def test_the_engine_that_the_text_names_narrows_the_answer(engine, has_patch, has_other):
    named = find(PATCHES, [f"Training with {engine}\nRuntimeError: 'weight' must be 2-D"])
    assert ("sharded-generate" in named, "other-sharding" in named) == (has_patch, has_other)


def test_with_no_match_it_says_what_to_run(capsys):
    assert why.main(argparse.Namespace(text=["AttributeError: 'Model' object has no attribute 'x'"], json=False)) == 1
    assert capsys.readouterr().out.splitlines()[1].strip() == "python -m fsdp_compat verify SCRIPT"


@pytest.mark.parametrize(
    "patch_id", ["scalar-parameters-fsdp1", "safe-fsdp2-units", "sharded-generate", "checkpointing-no-wrap"]
)
def test_a_real_failure_is_as_recorded_and_names_its_patch(launcher, patch_id):
    runs = stock_errors.load()[patch_id]
    case = next(
        case for case in cases_of(patch_id) if runs.get(case.name, {}).get("frames") and "latest" in case.proven_on
    )
    outcome = launcher.run(case.without(patch_id))
    if stacks.current() == runs[case.name]["stack"]:
        assert {"stack": stacks.current(), **errors.error_of(case, outcome)} == runs[case.name]
    named = find(PATCHES, [outcome.log])
    assert max(named, key=lambda name: named[name].weight) == patch_id
