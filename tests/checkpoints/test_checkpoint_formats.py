"""Checkpoints pass between stock libraries and patched ones, in both directions."""

import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader

from fsdp_compat import rig
from fsdp_compat.engine import settings
from fsdp_compat.rig.launcher import Job
from fsdp_compat.scenarios import reference, saving

STOCK = {settings.DISABLE: "all"}


def write(fsdp, flags, folder, *then_resume):
    saving.launch(fsdp, flags)
    saving.checkpointed(flags, folder=folder)
    return [resume(fsdp, flags, name) for name in then_resume]


def resume(fsdp, flags, folder):
    """How far the run ends from one process's."""
    saving.launch(fsdp, flags)
    trainer = saving.trainer(flags)
    trainer.train(resume_from_checkpoint=str(rig.scratch() / folder / "checkpoint-2"))
    got, want = reference.weights(trainer.model), reference.adam(saving.build(flags), saving.batch(flags))
    return reference.max_diff(got, reference.weights(want))


def shapes(checkpoint):
    """The files, and the key, shape and dtype of each tensor in FSDP's."""
    found = {str(file.relative_to(checkpoint)): None for file in checkpoint.rglob("*")}

    def add(key, value):
        if isinstance(value, dict):
            for name, item in value.items():
                add(f"{key}/{name}", item)
        elif torch.is_tensor(value):
            found[key] = (tuple(value.shape), value.dtype)

    for name in ("pytorch_model_fsdp", "optimizer"):
        if (checkpoint / f"{name}.bin").exists():
            add(name, torch.load(checkpoint / f"{name}.bin"))
        else:
            for key, entry in FileSystemReader(checkpoint / f"{name}_0").read_metadata().state_dict_metadata.items():
                found[key] = (tuple(entry.size), entry.properties.dtype) if hasattr(entry, "size") else None
    return found


def on(stacks, *values):
    return pytest.param(*values, marks=pytest.mark.stacks(*stacks.split()))


@pytest.mark.parametrize(
    ("fsdp", "flags", "stock_is_right"),
    [
        on("latest", 1, "full+tied", True),
        on("v4.44", 1, "full+flat", True),
        on("v4.44", 1, "full+lora", True),
        on("latest", 1, "sharded+head", False),  # stock restarts Adam, and loads no adapter
        on("v4.57", 2, "full+tied", True),
        on("latest", 2, "full+lora", True),
        on("latest", 2, "sharded+lora+compile", True),
    ],
)
def test_both_directions(on_ranks, tmp_path, fsdp, flags, stock_is_right):
    def run(function, *folders, **options):
        return on_ranks(function, fsdp, flags, *folders, scratch=str(tmp_path), **options)[0]

    run(write, "patched")
    from_ours, from_its_own = run(write, "stock", "patched", "stock", env=STOCK)
    expected = shapes(tmp_path / "stock/checkpoint-2")
    if "sharded" in flags:  # each has an adapter, which stock writes in peft's format only into a full checkpoint
        expected |= dict.fromkeys(("README.md", "adapter_config.json", "adapter_model.safetensors"))
    assert shapes(tmp_path / "patched/checkpoint-2") == expected
    # Where stock resumes wrongly from its own checkpoint, it must do just the same from ours.
    assert from_ours == pytest.approx(0 if stock_is_right else from_its_own, abs=1e-5)
    assert run(resume, "stock") < 1e-5


@pytest.mark.stacks("v4.57")
def test_stock_checkpoint_with_one_ranks_adapter_is_rescued(launcher, on_ranks, tmp_path):
    """Stock FSDP2 writes rank 0's shard to FSDP's file, and the whole adapter beside it."""
    on_ranks(write, 2, "lora", "stock", env=STOCK, scratch=str(tmp_path))
    job = Job(resume, (2, "lora", "stock"), scratch=str(tmp_path))
    rescued = launcher.run(job)
    assert rescued.right and rescued.values[0] < 1e-5, rescued.log
    assert "adapter_model.safetensors is loaded in its place" in rescued.log
    (tmp_path / "stock/checkpoint-2/adapter_model.safetensors").unlink()
    assert "holds only one rank's part" in launcher.run(job).detail


def test_stock_checkpoint_of_a_compiled_peft_model_loads(on_ranks, tmp_path):
    """Stock FSDP1 writes shards of the frozen embedding, and cannot load them again."""
    on_ranks(write, 1, "lora+compile", "stock", env=STOCK, scratch=str(tmp_path))
    assert max(on_ranks(resume, 1, "lora+compile", "stock", scratch=str(tmp_path))) < 1e-5
