"""A damaged checkpoint stops every rank with an error that names the damage, and changes nothing."""

import pickle
import shutil
from unittest import mock

import pytest
import torch

from fsdp_compat import FsdpCompatError, rig
from fsdp_compat.features.checkpoints import reading
from fsdp_compat.scenarios import reference, saving, toys

TENSOR = "layers.1.self_attn.v_proj"


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def remove_with_export(path):
    for file in (path, *path.parent.glob("*.safetensors")):
        file.unlink()


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def zero(path):
    """The size is right and the contents never arrived."""
    path.write_bytes(bytes(path.stat().st_size))


def drop_tensor(path):
    if path.suffix == ".bin":
        torch.save({key: value for key, value in torch.load(path).items() if TENSOR not in key}, path)
        return
    metadata = pickle.loads(path.read_bytes())
    for key in [key for key in metadata.state_dict_metadata if TENSOR in key]:
        del metadata.state_dict_metadata[key]
    path.write_bytes(pickle.dumps(metadata))


def damages(flags):
    """What to do to which file, and the words that the error must have."""
    if "sharded" in flags:
        weights, files = "pytorch_model_fsdp_0/.metadata", []
        for folder in ("pytorch_model_fsdp_0", "optimizer_0"):
            files += [f"{folder}/__1_0.distcp", f"{folder}/.metadata"]
            yield remove, folder, folder
    else:
        weights, files = "pytorch_model_fsdp.bin", ["pytorch_model_fsdp.bin", "optimizer.bin"]
    yield drop_tensor, weights, TENSOR
    for name in files:
        yield remove, name, name
        yield truncate, name, name


def damaged_copy(checkpoint, damage, name):
    copy = rig.scratch() / "damaged"

    def make():
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(checkpoint, copy)
        damage(copy / name)

    saving.on_rank_0(make)
    return str(copy)


def trainer_resumes(fsdp, flags):
    saving.launch(fsdp, flags)
    checkpoint = saving.checkpointed(flags)
    others = [(truncate, name, name) for name in ("scheduler.pt", "trainer_state.json", "rng_state_1.pth")]
    others += [(zero, "optimizer_0/__1_0.distcp", "optimizer_0 is damaged")] * ("sharded" in flags)
    for damage, name, words in (*damages(flags), *others):
        if (damage, name) == (remove, "pytorch_model_fsdp.bin"):  # the exported weights would serve
            saving.expect_resumed(flags, damaged_copy(checkpoint, remove, name))
            damage = remove_with_export
        trainer = saving.trainer(flags)
        with pytest.raises(FsdpCompatError, match=words):
            trainer.train(resume_from_checkpoint=damaged_copy(checkpoint, damage, name))
    return saving.expect_resumed(flags, checkpoint)


@pytest.mark.parametrize(
    ("fsdp", "flags"),
    [
        pytest.param(1, "full+lora", marks=pytest.mark.stacks("v4.45")),
        (2, "sharded+lora"),
    ],
)
def test_trainer_refuses(on_ranks, fsdp, flags):
    on_ranks(trainer_resumes, fsdp, flags)


def loop_loads(fsdp, flags):
    saving.launch(fsdp, flags)
    loop, checkpoint = saving.Loop(flags), rig.scratch() / "state"
    loop.train(1)
    loop.accelerator.save_state(str(checkpoint))
    loop.train(1)
    for damage, name, words in damages(flags):
        with pytest.raises(FsdpCompatError, match=words):
            loop.accelerator.load_state(damaged_copy(checkpoint, damage, name))
    loop.train(1)
    return loop.expect_steps(3)


@pytest.mark.parametrize(
    ("fsdp", "flags"), [pytest.param(1, "sharded", marks=pytest.mark.stacks("oldest")), (2, "full")]
)
def test_load_state_refuses_and_the_run_goes_on(on_ranks, fsdp, flags):
    on_ranks(loop_loads, fsdp, flags, ranks=3)


def zero_last_record(path):
    records = pickle.loads(path.with_name(".metadata").read_bytes()).storage_data
    record = next(
        at for index, at in records.items() if index.fqn.endswith("lm_head.weight") and at.relative_path == path.name
    )
    with path.open("r+b") as file:
        file.seek(record.offset)
        file.write(bytes(record.length))


def damage_in_a_late_batch(fsdp):
    saving.launch(fsdp, "sharded")
    loop, checkpoint = saving.Loop(""), rig.scratch() / "state"
    loop.train(1)
    loop.accelerator.save_state(str(checkpoint))
    loop.train(1)
    damaged = damaged_copy(checkpoint, zero_last_record, "pytorch_model_fsdp_0/__1_0.distcp")
    with mock.patch.object(reading, "_BATCH_BYTES", 4096):
        with pytest.raises(FsdpCompatError, match="pytorch_model_fsdp_0 is damaged"):
            loop.accelerator.load_state(damaged)
        loop.expect_steps(2)
        loop.accelerator.load_state(str(checkpoint))
    loop.train(2)
    loop.expect_steps(3)


@pytest.mark.parametrize("fsdp", [1, 2])
def test_a_record_that_cannot_be_read_changes_no_weight(on_ranks, fsdp):
    on_ranks(damage_in_a_late_batch, fsdp)


def another_model(fsdp):
    saving.launch(fsdp, "sharded+lora")
    checkpoint = str(saving.checkpointed("lora"))
    for config, words in (
        ({"r": 8}, r"lora_A.default.weight is \(4, 32\)"),
        ({"target_modules": ["o_proj"]}, "o_proj"),
    ):
        trainer = saving.trainer("lora")
        trainer.model = trainer.model_wrapped = toys.lora(saving.base(""), **config)
        with pytest.raises(FsdpCompatError, match=words):
            trainer.train(resume_from_checkpoint=checkpoint)
        assert not any(value.any() for name, value in reference.weights(trainer.model).items() if "lora_B" in name)


def test_checkpoint_of_another_adapter_is_refused(on_ranks):
    on_ranks(another_model, 1)
