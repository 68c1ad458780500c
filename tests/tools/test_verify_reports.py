"""`verify` reaches a script's end, says what it has not checked, and names the weights and patches that matter."""

import pytest

from tests.tools.small_scripts import SHARDS, START, TINY, TRAINER, TRAINS, USES_CUDA

pytestmark = pytest.mark.long

STEP = "model(torch.randn(2, 4, device='cuda')).square().sum().backward(); optimizer.step()"
READY = START + SHARDS + "optimizer = torch.optim.AdamW(model.parameters(), 0.1)\n"
WHOLE = "{name: value.full_tensor() for name, value in model.state_dict().items()}"
SAVES = """
def save(path, state):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if dist.get_rank() == 0:
        torch.save(state, path)
"""
LOOPS = {
    "while": f"while True:\n    {STEP}\nsave('out/model', STATE)",
    "epochs": f"for epoch in range(99):\n    for _ in iter(int, 1):\n        {STEP}\nsave('lora-rank16/a', STATE)",
    "last step": f"for step in range(10**6):\n    {STEP}\n    if step == 10**6 - 1: save('out/a.pt', STATE)",
    "random folder": f"for _ in iter(int, 1):\n    {STEP}\nsave(os.urandom(4).hex() + '/a.pt', STATE)",
    "endless evaluation": f"while 1:\n    {STEP}\nwhile 1:\n    model(torch.ones(4)).detach()\nsave('out/a.pt', STATE)",
}
OWN_LOSS = """
class Model(tf.LlamaForCausalLM):
    def forward(self, input_ids, labels, **kwargs):
        logits = self.lm_head(self.model(input_ids).last_hidden_state).flatten(0, 1)
        return {{"loss": torch.nn.functional.cross_entropy(logits, labels.flatten(), reduction={reduction!r})}}
"""
LLAMA = "Model(tf.LlamaConfig(vocab_size=32, hidden_size=64, intermediate_size=8, num_hidden_layers=1))"


@pytest.mark.parametrize("loop", [*list(LOOPS)[1:4], "while", "endless evaluation"])
def test_the_final_save_is_reached_and_compared(verify, script, loop):
    right = verify(script(READY + SAVES + LOOPS[loop].replace("STATE", WHOLE)))
    assert right.status == 0 and "2 saved tensors" in right.compared
    wrong = verify(script(READY + SAVES + LOOPS[loop].replace("STATE", "model.state_dict()")))
    assert (wrong.status, wrong.kind) == (1, "saved")


def test_a_final_save_that_hangs_is_found(verify, script):
    report = verify(script(START + SHARDS + TRAINS + f"dist.get_rank() or {WHOLE}\ndist.barrier()"))
    assert report.verdict == "hang"


def test_saved_optimizer_state_is_compared(verify, script):
    saves = f"save('out/a.pt', [{WHOLE}, optimizer.state_dict(), SimpleNamespace(rate=1)])"
    report = verify(script(START + SHARDS + SAVES + TRAINS + "from types import SimpleNamespace\n" + saves))
    assert report.kind == "saved" and all("momentum_buffer" in one.name for one in report.differences)


def test_the_scripts_own_file_in_a_checkpoints_folder_is_compared(verify, script):
    own = "dist.get_rank() or torch.save(dict(model.named_parameters()), 'out/checkpoint-1/mine.pt')"
    report = verify(
        "--steps=1", script(TRAINER.format(arguments="save_steps=1", model=TINY) + "dist = torch.distributed\n" + own)
    )
    assert report.kind == "saved" and all("mine.pt" in one.name for one in report.differences)


def test_same_lists_what_was_not_checked(verify, script):
    own_files = "torch.save(model.state_dict(), f'{dist.get_rank()}.pt')"
    report = verify(script(START + SHARDS + TRAINS + own_files))
    assert report.status == 0
    assert report.not_checked[0].startswith("each rank's own files") and "a resume" in report.not_checked
    assert "Unchecked each rank's own files" in str(report)


def test_a_script_that_cannot_be_ended_is_stopped_and_that_is_said(verify, script):
    report = verify(script(READY + f"[exec({STEP!r}) for _ in iter(int, 1)]"))
    assert report.status == 0 and report.not_checked[0].startswith("the script's end")


def test_a_weight_that_is_edited_between_steps_is_named(verify, script):
    edits = "    own = getattr(model.weight.data, '_local_tensor', model.weight.data); own -= own.mean()\n"
    report = verify(script(START + SHARDS + TRAINS + edits))
    assert (report.step, report.kind, [one.name for one in report.differences]) == (1, "weight", ["weight"])
    assert "Between the steps the script edits weight." in report.hints


def test_the_unsharded_run_passes_for_sharded_and_has_cuda(verify, script):
    checks = """
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
assert model.weight.placements == (Shard(0),)
if not isinstance(model.weight, DTensor):
    raise TypeError
[unit] = [module for module in model.modules() if isinstance(module, FSDPModule)]
weight = distribute_tensor(torch.eye(4), model.weight.device_mesh, model.weight.placements)
unit.load_state_dict({"weight": weight}, strict=False)
"""
    assert verify(script(START + SHARDS + USES_CUDA + checks + TRAINS)).status == 0


@pytest.mark.parametrize(("reduction", "status"), [("mean", 1), ("sum", 0)])
def test_the_reference_knows_one_processs_loss_without_the_patches(verify, script, monkeypatch, reduction, status):
    monkeypatch.setenv("FSDP_COMPAT_DISABLE", "loss-times-ranks")
    trainer = TRAINER.format(arguments="", model=LLAMA).replace(
        "model = ", OWN_LOSS.format(reduction=reduction) + "model = "
    )
    report = verify("--no-resume", "--steps=1", script(trainer))
    assert (report.status, report.kind) == (status, "loss" if status else None)


def test_needed_patches_are_told_from_those_that_only_acted(verify, script):
    arguments = "fsdp_config={'activation_checkpointing': True}, learning_rate=0.01"
    report = verify("--no-resume", script(TRAINER.format(arguments=arguments, model=TINY + ".train()")), bisects=True)
    assert (report.status, report.needed) == (0, ["checkpointing-dropout"]) and len(report.patches) > 1
    assert report.loss_change > 0 and "FSDP_COMPAT_ONLY=checkpointing-dropout" in str(report)


def test_a_patch_that_makes_the_job_worse_is_named(verify, script):
    """The script makes up for each rank's partial norm in a way that no patch can see."""
    fsdp1 = "model = torch.distributed.fsdp.FullyShardedDataParallel(model, device_id=0)\n"
    corrects = """
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(3):
    model(torch.randn(2, 4)).square().sum().backward()
    square = torch.tensor(torch.nn.utils.clip_grad_norm_(model.parameters(), 1000.0).item() ** 2)
    dist.all_reduce(square)
    for parameter in model.parameters():
        parameter.grad /= square.sqrt()
    optimizer.step()
"""
    report = verify(script(START + fsdp1 + corrects), bisects=True)
    assert (report.status, report.harmed_by) == (1, ["clip-grad-norm"])
    assert "FSDP_COMPAT_DISABLE=clip-grad-norm" in str(report)


@pytest.mark.parametrize(("error", "status"), [("1.1 if model.weight.dtype == torch.bfloat16 else 1", 0), ("1.1", 1)])
def test_a_near_miss_in_bf16_is_settled_in_float32(verify, script, error, status):
    """The sharded gradients are off by twice what rounding explains, in bf16 alone or in any precision."""
    start = START.replace("4, 4).cuda()", "4, 4).cuda().bfloat16()") + SHARDS
    off = f"    for p in model.parameters():\n        p.grad *= ({error}) if type(p).__name__ == 'DTensor' else 1\n"
    trains = TRAINS.replace('device="cuda"', "dtype=torch.bfloat16").replace(
        "    optimizer.step", off + "    optimizer.step"
    )
    report = verify("--steps=1", script(start + trains.replace("10**9", "1")))
    assert report.status == status and any("in float32" in part for part in report.compared)
    assert status or "only 16 bits have" in report.not_checked[0]
