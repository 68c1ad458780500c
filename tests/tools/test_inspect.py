"""`inspect` and `export` on files that one process writes and then damages."""

import errno
import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from fsdp_compat import status
from fsdp_compat.scenarios import saving, toys
from fsdp_compat.tools.inspection import exporting, writing
from fsdp_compat.tools.inspection.exporting import export
from fsdp_compat.tools.inspection.faults import Fault, Flaw, Refusal, Role
from fsdp_compat.tools.inspection.inspecting import inspect
from fsdp_compat.tools.inspection.stored import StoredPiece, StoredTensor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUERY = "model.layers.0.self_attn.q_proj.weight"
SHARD, METADATA = "pytorch_model_fsdp_0/__0_0.distcp", "pytorch_model_fsdp_0/.metadata"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A Trainer checkpoint of step 2 with a sharded model, a whole optimizer and a copy for from_pretrained."""
    folder, model = tmp_path_factory.mktemp("written"), toys.llama(tied=True)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        model(**toys.lm_batch(2)).loss.backward()
        optimizer.step()
    model.save_pretrained(folder, max_shard_size="60KB")
    dcp.save({"model": model.state_dict()}, checkpoint_id=folder / "pytorch_model_fsdp_0")
    state = {name: optimizer.state[parameter] for name, parameter in model.named_parameters()}
    groups = [optimizer.param_groups[0] | {"params": list(state)}]
    torch.save({"state": state, "param_groups": groups}, folder / "optimizer.bin")
    torch.save({"last_epoch": 2}, folder / "scheduler.pt")
    torch.save({"cpu": torch.get_rng_state()}, folder / "rng_state_0.pth")
    (folder / "trainer_state.json").write_text('{"global_step": 2}')
    return folder, model.state_dict()


@pytest.fixture
def checkpoint(written, tmp_path):
    return shutil.copytree(written[0], tmp_path / "run" / "checkpoint-2")


@pytest.fixture
def state(written):
    return dict(written[1])


def kinds(report):
    return {fault.kind for fault in report.faults}


def model_folder(written, folder, state, name="pytorch_model.bin"):
    folder.mkdir(exist_ok=True)
    shutil.copy(written[0] / "config.json", folder)
    torch.save(state, folder / name)
    return folder


def expect_export(path, out, state, **options):
    export(path, out, **options)
    got = saving.tensors_in(out)
    assert got.keys() == state.keys() - {"lm_head.weight"}
    assert all(torch.equal(got[name], state[name]) for name in got)


def remove(file):
    shutil.rmtree(file) if file.is_dir() else file.unlink()


def halve(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def flip(file, data):
    """Change the lowest bit of the first of these bytes."""
    content = bytearray(file.read_bytes())
    content[content.index(data)] ^= 1
    file.write_bytes(content)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_metadata(checkpoint, change):
    metadata = pickle.loads((checkpoint / METADATA).read_bytes())
    change(metadata)
    (checkpoint / METADATA).write_bytes(pickle.dumps(metadata))


def test_a_sound_checkpoint_loads_resumes_and_exports_unchanged(checkpoint, state, tmp_path):
    before, report = saving.files_in(checkpoint), inspect(checkpoint)
    assert (report.status, report.loads.answer, report.resumes.answer, report.exports.answer) == (0, True, True, True)
    expect_export(checkpoint, tmp_path / "out", state)
    assert saving.files_in(checkpoint) == before
    assert inspect(tmp_path / "out").status == 0


@pytest.mark.parametrize(
    ("damage", "file", "kind", "loads", "resumes"),
    [
        (remove, SHARD, Flaw.MISSING_FILE, True, False),
        (halve, SHARD, Flaw.TRUNCATED, True, False),
        (remove, METADATA, Flaw.UNFINISHED, True, False),
        (halve, METADATA, Flaw.TRUNCATED, True, False),
        (remove, "pytorch_model_fsdp_0", Flaw.MISSING_FILE, True, False),
        (remove, "model-00002-of-*", Flaw.MISSING_FILE, False, True),
        (halve, "model-00002-of-*", Flaw.TRUNCATED, False, True),
        (remove, "*.index.json", Flaw.MISSING_FILE, False, True),
        (halve, "*.index.json", Flaw.TRUNCATED, False, True),
        (remove, "optimizer.bin", Flaw.NO_OPTIMIZER, True, False),
        (halve, "optimizer.bin", Flaw.TRUNCATED, True, False),
        (remove, "scheduler.pt", Flaw.MISSING_FILE, True, False),
        (halve, "rng_state_0.pth", Flaw.TRUNCATED, True, False),
        (remove, "trainer_state.json", Flaw.UNFINISHED, True, False),
        (halve, "trainer_state.json", Flaw.UNFINISHED, True, False),
    ],
)
def test_a_lost_file_is_named_and_the_other_copy_exported(checkpoint, state, damage, file, kind, loads, resumes):
    damage(next(checkpoint.glob(file)))
    report = inspect(checkpoint)
    assert (kinds(report), report.loads.answer, report.resumes.answer) == ({kind}, loads, resumes)
    expect_export(checkpoint, checkpoint.with_name("out"), state)


def test_a_damaged_config_stops_only_what_reads_it(checkpoint, written, state, tmp_path):
    halve(checkpoint / "config.json")
    report = inspect(checkpoint)
    assert [fault.file for fault in report.faults] == ["config.json"]
    assert (report.loads.answer, report.resumes.answer) == (False, True)
    expect_export(checkpoint, tmp_path / "out", state, model=str(written[0]))


def test_a_changed_bit_is_traced_to_its_tensor(checkpoint, written, state, tmp_path):
    whole = model_folder(written, tmp_path / "whole", state)
    for file in (checkpoint / SHARD, whole / "pytorch_model.bin"):
        flip(file, state[QUERY].numpy().tobytes())
        (fault,) = inspect(file.parent).faults
        assert (fault.kind, fault.tensors) == (Flaw.CHANGED, [QUERY])
        with pytest.raises(Refusal, match="changed bytes"):
            export(file.parent, tmp_path / "out")
        assert sorted(os.listdir(tmp_path)) == ["run", "whole"]
    expect_export(checkpoint, tmp_path / "out", state)
    flip(checkpoint / "optimizer.bin", b"exp_avg")
    assert kinds(inspect(checkpoint / "optimizer.bin")) == {Flaw.CHANGED}


def test_a_file_without_checksums_is_sound(written, state, tmp_path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        model_folder(written, tmp_path, state)
    assert inspect(tmp_path).status == 0


def test_a_marked_folder_is_not_exported(checkpoint, tmp_path):
    (checkpoint / "UNFINISHED.txt").write_text("begun")
    for path in (checkpoint, checkpoint / "pytorch_model_fsdp_0"):
        assert kinds(inspect(path)) == {Flaw.UNFINISHED}
        with pytest.raises(Refusal, match="mix two"):
            export(path, tmp_path / "out")


def test_a_run_names_the_newest_checkpoint_that_resumes(checkpoint):
    for step in (1, 10):
        halve(shutil.copytree(checkpoint, checkpoint.with_name(f"checkpoint-{step}")) / SHARD)
    report = inspect(checkpoint.parent)
    assert (report.status, report.resume_from) == (1, str(checkpoint))
    assert [os.path.basename(part.path) for part in report.checkpoints] == ["checkpoint-10", "checkpoint-2"]


@pytest.mark.parametrize(
    ("step", "scheduled", "has_scaler", "found"),
    [(20, 20, False, {Flaw.RESTARTED}), (20, 2, False, {Flaw.UNKNOWN}), (20, 2, True, set())],
)
def test_steps_that_fp16_skipped_are_no_restart(checkpoint, step, scheduled, has_scaler, found):
    edit(checkpoint / "trainer_state.json", global_step=step)
    torch.save({"last_epoch": scheduled}, checkpoint / "scheduler.pt")
    if has_scaler:
        torch.save({"scale": 1.0}, checkpoint / "scaler.pt")
    assert kinds(inspect(checkpoint)) == found


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda saved: saved["state"].clear(), Flaw.NO_OPTIMIZER),
        (lambda saved: saved["state"][QUERY].update(exp_avg=torch.ones(512)), Flaw.FLAT),
        (lambda saved: saved["state"][QUERY]["exp_avg_sq"].fill_(torch.inf), Flaw.NOT_FINITE),
    ],
)
def test_an_optimizer_that_cannot_resume(checkpoint, change, kind):
    change(saved := torch.load(checkpoint / "optimizer.bin"))
    torch.save(saved, checkpoint / "optimizer.bin")
    report = inspect(checkpoint)
    assert (kinds(report), report.resumes.answer) == ({kind}, False)


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda state: state.pop(QUERY), Flaw.MISSING_TENSORS),
        (lambda state: state.update({QUERY: state[QUERY].flatten()[1:]}), Flaw.FLAT),
        (lambda state: state.update({key: value.chunk(2)[0] for key, value in state.items()}), Flaw.FLAT),
        (lambda state: state.update({QUERY: state[QUERY][:, 1:]}), Flaw.SHAPE),
        (lambda state: state.update({QUERY: state[QUERY].log()}), Flaw.NOT_FINITE),
        (lambda state: state.update({QUERY: state[QUERY][:1].expand(10**12, 32)}), Flaw.ABSURD),
        (lambda state: state.update({"lm_head.weight": -state["lm_head.weight"]}), Flaw.TIE),
        (lambda state: state.clear(), Flaw.MISSING_TENSORS),
    ],
)
def test_export_invents_nothing(written, state, tmp_path, change, kind):
    change(state)
    folder = model_folder(written, tmp_path / "model", state)
    assert kinds(inspect(folder)) == {kind}
    with pytest.raises(Refusal, match=kind.value):
        export(folder, tmp_path / "out")
    assert os.listdir(tmp_path) == ["model"]


def test_a_copy_that_hides_a_broken_tie_is_not_exported(checkpoint, state, tmp_path):
    state["lm_head.weight"] = -state["lm_head.weight"]
    dcp.save({"model": state}, checkpoint_id=checkpoint / "pytorch_model_fsdp_0")
    with pytest.raises(Refusal, match="tie came apart"):
        export(checkpoint, tmp_path / "out")


def test_a_scripts_own_checkpoint_needs_no_file_of_trainers(checkpoint):
    remove(checkpoint / "pytorch_model_fsdp_0")
    remove(checkpoint / "trainer_state.json")
    assert inspect(checkpoint).resumes.answer


def test_a_config_without_the_tie_keeps_both_tensors(written, state, tmp_path):
    state["lm_head.weight"] = -state["lm_head.weight"]
    folder = model_folder(written, tmp_path / "model", state)
    edit(shutil.copytree(folder, tmp_path / "untied") / "config.json", tie_word_embeddings=False)
    export(folder, tmp_path / "out", str(tmp_path / "untied"))
    assert torch.equal(saving.tensors_in(tmp_path / "out")["lm_head.weight"], state["lm_head.weight"])


@pytest.mark.parametrize(
    ("saved", "found"),
    [
        (lambda state: {key: value.flatten() for key, value in state.items()}, {Flaw.FLAT}),
        (lambda state: {"state_dict": {f"model.{key}": value for key, value in state.items()}, "epoch": 1}, set()),
        (lambda state: {key: value for key, value in state.items() if "embed" not in key}, set()),
    ],
)
def test_export_restores_shapes_and_names(written, state, tmp_path, saved, found):
    folder = model_folder(written, tmp_path / "model", saved(state), "last.ckpt")
    assert kinds(inspect(folder)) == found
    expect_export(folder, tmp_path / "out", state)


def test_ranks_slices_are_joined_only_if_all_are_there_and_agree(written, state, tmp_path):
    folder = tmp_path / "model"
    for rank in range(12):  # two replicas, and more ranks than sort by their digits
        slices = {key: value.flatten().tensor_split(6)[rank % 6].clone() for key, value in state.items()}
        model_folder(written, folder, slices, f"model_rank{rank}.pt")
    expect_export(folder, tmp_path / "out", state)
    torch.save(slices | {QUERY: -slices[QUERY]}, folder / "model_rank11.pt")
    assert kinds(inspect(folder)) == {Flaw.RANKS_DIFFER}
    (folder / "model_rank11.pt").unlink()
    assert kinds(inspect(folder)) == {Flaw.ONE_RANK}


@pytest.mark.parametrize(("start", "is_whole"), [(2, True), (1, False), (3, False)])
def test_pieces_must_leave_no_gap_though_their_sizes_add_up(start, is_whole):
    places = {(0, 0): (1, 4), (1, 0): (1, 2), (1, start): (1, 2)}
    stored = StoredTensor((2, 4), torch.float32, [StoredPiece(place, shape, None) for place, shape in places.items()])
    assert (stored.boxes is not None) == is_whole


def test_two_saves_in_a_folder_are_not_merged(written, state, tmp_path):
    for epoch in range(2):
        model_folder(written, tmp_path / "model", state, f"epoch_{epoch}.pt")
    with pytest.raises(Refusal, match="several models"):
        export(tmp_path / "model", tmp_path / "out")


def test_without_the_right_config_there_is_doubt_and_no_export(written, state, tmp_path):
    torch.save(state, file := tmp_path / "model.pt")
    toys.llama(tied=True, layers=1).config.save_pretrained(tmp_path / "smaller")
    toys.t5().config.save_pretrained(tmp_path / "other")
    for model in (None, str(tmp_path / "smaller"), str(tmp_path / "other")):
        assert inspect(file, model).status == 2
        with pytest.raises(Refusal, match=r"trained model|--model"):
            export(file, tmp_path / "out", model)


def test_an_adapter_that_never_moved_is_empty(tmp_path):
    model = toys.lora(toys.llama())
    model.save_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path / "base")
    assert inspect(tmp_path, str(tmp_path / "base")).status == 0
    (tmp_path / "trainer_state.json").write_text('{"global_step": 9}')
    assert kinds(inspect(tmp_path, str(tmp_path / "base"))) == {Flaw.EMPTY_ADAPTER}


class Runs:
    def __init__(self, witness):
        self.witness = witness

    def __reduce__(self):
        return os.mkdir, (str(self.witness),)


def test_no_code_in_a_file_runs(checkpoint, state, tmp_path):
    runs = Runs(tmp_path / "ran")
    torch.save({"last_epoch": 2, "hook": runs}, checkpoint / "scheduler.pt")
    dcp.save({"model": state, "hook": runs}, checkpoint_id=checkpoint / "pytorch_model_fsdp_0")
    edit_metadata(checkpoint, lambda metadata: setattr(metadata, "storage_meta", runs))
    (checkpoint / "own.py").write_text(f"import os; os.mkdir({str(runs.witness)!r})")
    edit(checkpoint / "config.json", auto_map={"AutoConfig": "own.Config"})
    expect_export(checkpoint, tmp_path / "out", state)
    edit(checkpoint / "config.json", model_type="own")
    assert "cannot be built" in str(inspect(checkpoint))
    with zipfile.ZipFile(checkpoint / "scheduler.pt", "a") as archive:
        archive.writestr("scheduler/constants.pkl", pickle.dumps(runs))
    assert "TorchScript" in str(inspect(checkpoint / "scheduler.pt"))
    assert not runs.witness.exists()


def test_an_adapters_config_imports_nothing(tmp_path, monkeypatch):
    model = toys.lora(toys.llama())
    model.save_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path)
    (tmp_path / "planted.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    edit(tmp_path / "adapter_config.json", megatron_config={"any": 1}, megatron_core="planted")
    assert inspect(tmp_path).status == 0
    assert "planted" not in sys.modules


def test_absurd_sizes_are_refused_before_anything_is_allocated(checkpoint):
    def enlarge(metadata):
        metadata.state_dict_metadata[f"model.{QUERY}"].size = torch.Size([10**12, 32])

    edit_metadata(checkpoint, enlarge)
    assert kinds(inspect(checkpoint)) == {Flaw.ABSURD}
    edit(checkpoint / "config.json", num_hidden_layers=10**9)
    assert kinds(inspect(checkpoint / "model.safetensors.index.json")) == {Flaw.ABSURD}


def test_an_index_reaches_no_file_outside_its_folder(checkpoint, state):
    save_file({QUERY: state[QUERY]}, checkpoint.parent / "secret.safetensors")
    edit(checkpoint / "model.safetensors.index.json", weight_map={QUERY: "../secret.safetensors"})
    assert "outside its folder" in inspect(checkpoint).faults[0].detail


def test_a_report_is_one_screen_of_plain_text(checkpoint):
    for number in range(20):
        torch.save({f"\x1b[2J{at}": torch.full((2,), torch.nan) for at in range(9)}, checkpoint / f"\x1b{number}.pt")
    text = str(inspect(checkpoint))
    assert "\x1b" not in text and "?[2J0" in text and len(text.splitlines()) <= 30


def test_every_patch_that_a_report_names_exists():
    named = {patch for kind in Flaw for role in Role for patch in Fault(kind, "", role=role).patches}
    assert len(status(*named)) == len(named)


def test_export_overwrites_nothing_and_leaves_no_half(checkpoint, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(checkpoint)
    for out, reason in ((tmp_path / "run", "exists"), (tmp_path / "link" / "out", "inside")):
        with pytest.raises(Refusal, match=reason):
            export(checkpoint, out)

    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(exporting.shutil, "copyfile", full_disk)
    with pytest.raises(OSError, match="No space"):
        export(checkpoint, tmp_path / "out")
    assert sorted(os.listdir(tmp_path)) == ["link", "run"]


def test_a_large_export_in_another_dtype_loads(checkpoint, written, state, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "FILE_BYTES", 20_000)
    export(checkpoint, tmp_path / "out", dtype=torch.bfloat16)
    loaded = type(toys.llama()).from_pretrained(tmp_path / "out").state_dict()
    assert all(torch.equal(loaded[name], value.bfloat16()) for name, value in state.items())
    assert len(load_file(next((tmp_path / "out").glob("model-00002-*")))) > 0
    large = model_folder(written, tmp_path / "large", state | {QUERY: state[QUERY] + 1e6})
    with pytest.raises(Refusal, match="too large"):
        export(large, tmp_path / "half", dtype=torch.float16)


@pytest.mark.long
def test_the_commands_from_inside_a_checkpoint(checkpoint, tmp_path):
    def run(*words):
        command = [sys.executable, "-m", "fsdp_compat", *map(str, words)]
        return subprocess.run(command, cwd=checkpoint, capture_output=True, text=True)

    (checkpoint / "torch.py").write_text("raise SystemExit(9)")
    halve(checkpoint / SHARD)
    done = run("inspect", "--json", ".")
    (fault,) = json.loads(done.stdout)["faults"]
    assert (done.returncode, fault["patches"], fault["export_recovers"]) == (1, ["failed-save"], True)
    assert [run("export", ".", tmp_path / "out").returncode for _ in range(2)] == [0, 1]
    assert [run("inspect", path).returncode for path in (tmp_path / "out", tmp_path / "none")] == [0, 2]
