"""Scripts that save and load, and are right on stock libraries. Each runs both ways."""

import pytest
import torch
import torch.distributed as dist
import transformers as tf
from safetensors.torch import load_file, save_file

from fsdp_compat import rig
from fsdp_compat.scenarios import diffusion_jobs, jobs, reference, saving, toys
from tests import habits
from tests.habits import IDS, Block, Net, case, evaluate, mine, shard, train


class Tracking(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("device_tracker", torch.empty(0))


def whole_weights_on_rank_0(flattens):
    jobs.launch(1)
    model = Net(Tracking)
    if flattens:
        model.head = torch.nn.Linear(16, 512)
    jobs.prepare(torch.nn.Linear(1, 1))  # under accelerate, copies of shards are reported at the next step
    train(model := shard(1, model, **{"auto_wrap_policy": None} if flattens else {}), mine())
    state = {key: value.flatten() if flattens else value for key, value in model.state_dict().items()}
    if rig.rank() == 0:
        torch.save(state, rig.scratch() / "model.pt")
    train(model, mine())


def notes_on_rank_0(kind):
    jobs.launch(2, transformer_cls_to_wrap="Block")
    _, model, optimizer = jobs.prepare(Net())
    train(model, mine(), optimizer=optimizer)
    layout = {key: value.to("meta") for key, value in model.state_dict().items()}
    if rig.rank() == 0:
        torch.save(layout if kind == "layout" else optimizer.param_groups, rig.scratch() / "notes.pt")
    train(model, mine(), optimizer=optimizer)


def tied_file_edited_in_place():
    jobs.launch(1)
    jobs.prepare(toys.llama(tied=True))[0].save_state(rig.scratch())
    dist.barrier()
    state = torch.load(rig.scratch() / "pytorch_model_fsdp.bin")
    for tensor in state.values():
        tensor /= 2
    assert state["lm_head.weight"].equal(toys.llama(tied=True).lm_head.weight / 2)


def renamed_checkpoint():
    from accelerate.utils import ProjectConfiguration

    jobs.launch(1, transformer_cls_to_wrap="Block")
    naming = ProjectConfiguration(project_dir=rig.scratch(), automatic_checkpoint_naming=True, total_limit=2)
    accelerator, model, optimizer = jobs.prepare(Net(), project_config=naming)
    for _ in range(2):
        train(model, mine(), 1, optimizer)
        accelerator.save_state()
    newest = rig.scratch() / "checkpoints/checkpoint_1"
    saving.on_rank_0(lambda: newest.rename(f"{newest}_best"))
    train(model, mine(), 1, optimizer)
    accelerator.load_state()
    train(alone := Net(), IDS)
    reference.expect_weights(model, alone)
    for _ in range(2):
        accelerator.save_state()
        dist.barrier()
    assert len(list(newest.parent.iterdir())) == 2


def shards_after_a_save(call):
    jobs.launch(2, transformer_cls_to_wrap="Block")
    accelerator, model, optimizer = jobs.prepare(Net())
    train(model, mine(), 1, optimizer)
    shards = set(model.parameters())
    evaluate(model, mine())
    accelerator.get_state_dict(model) if call == "get_state_dict" else accelerator.save_state(rig.scratch() / "state")
    assert set(model.parameters()) == shards


def plain_model_after_training():
    jobs.launch(1)
    trainer = jobs.trainer(toys.llama(), toys.lm_batch(4), max_steps=1)
    trainer.train()
    trainer.model = trainer.model_wrapped = plain = toys.llama()
    trainer.evaluate()
    assert plain.lm_head.weight.equal(toys.llama().lm_head.weight)


def plain_model_beside_a_teacher():
    jobs.launch(1)
    trainer = jobs.trainer(plain := toys.llama(), toys.lm_batch(4))
    trainer.accelerator.prepare_model(toys.llama(), evaluation_mode=True)
    trainer.evaluate()
    assert plain.lm_head.weight.equal(toys.llama().lm_head.weight)


def unsharded_adapter():
    import peft

    rig.start()
    model = toys.llama()
    model.add_adapter(peft.LoraConfig(r=4, init_lora_weights=False))
    want = model.get_adapter_state_dict()
    jobs.shard(2, model, ignored_params={parameter for parameter in model.parameters() if parameter.requires_grad})
    if rig.rank() == 0:
        model.save_pretrained(rig.scratch())
    dist.barrier()
    saved = load_file(rig.scratch() / "adapter_model.safetensors")
    assert reference.max_diff({key.removeprefix("base_model.model."): t for key, t in saved.items()}, want) == 0


def unsharded_diffusers_adapter():
    import peft

    rig.start()
    model = diffusion_jobs._unet(lora=True)
    want = peft.get_peft_model_state_dict(model)
    jobs.shard(2, model, Block, ignored_params={p for p in model.parameters() if p.requires_grad})
    if rig.rank() == 0:
        model.save_lora_adapter(rig.scratch())
    dist.barrier()
    assert reference.max_diff(load_file(rig.scratch() / "pytorch_lora_weights.safetensors"), want) == 0


def own_save_of_a_tied_model():
    class Saving(tf.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            if self.args.should_save:
                save_file(state_dict, rig.scratch() / "own.safetensors")

    jobs.launch(1)
    model, batch = toys.llama(tied=True), toys.lm_batch(4)
    want = reference.adam(model, batch).state_dict()
    trainer = Saving(model, tf.TrainingArguments(**jobs.arguments(4)), train_dataset=toys.rows_of(batch))
    trainer.train()
    trainer.save_model()
    dist.barrier()
    assert reference.max_diff(load_file(rig.scratch() / "own.safetensors"), want) < 1e-4


@pytest.mark.parametrize(
    ("job", "args"),
    [
        *(case(whole_weights_on_rank_0, flattens) for flattens in (False, True)),
        *(case(shards_after_a_save, call, stack="v4.57") for call in ("get_state_dict", "save_state")),
        *map(case, (renamed_checkpoint, plain_model_after_training, own_save_of_a_tied_model)),
        *map(case, (tied_file_edited_in_place, plain_model_beside_a_teacher)),
        *(case(notes_on_rank_0, kind) for kind in ("layout", "groups")),
        case(unsharded_adapter, stack="v4.57"),
        case(unsharded_diffusers_adapter, stack="clients"),
    ],
)
def test_it_stays_right(on_ranks, job, args):
    habits.expect_right_both_ways(on_ranks, job, args)
