"""Models that `from_pretrained` has sharded, and the right jobs that pass through the patches for them."""

import copy
import logging

import pytest
import torch
import torch.distributed as dist
import transformers as tf

import fsdp_compat
from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, layouts, reference, toys
from fsdp_compat.scenarios.training.tensor_parallel_dispatch import StreamedRows
from tests.matrix import tables

pytestmark = pytest.mark.long
EACH_STEP = {"save_strategy": "steps", "save_steps": 1}


@pytest.mark.parametrize(
    "words",
    [
        "loss tensors",
        "loss experts",
        "predict tensors objects",
        "resume tensors mixture",
        "resume tensors fsdp tied",
        "resume tensors lora",
        "resume experts replicas mixture",
    ],
)
def test_a_task_gives_the_result_of_one_process(on_ranks, words):
    task, *arguments = words.split()
    on_ranks(getattr(layouts, task), *arguments, ranks=layouts.RANKS)


def test_a_cell_of_the_table_tells_the_import_from_stock(launcher):
    assert tables.layout_cell(launcher, "replicas", "loss") == "right (stock: wrong)"


def test_the_table_has_every_layout():
    assert {row for rows in tables.load()["layouts"].values() for row in rows} == set(tables.LAYOUTS)


def test_three_ranks_resume(on_ranks):
    on_ranks(resumes_unevenly, ranks=3)


def resumes_unevenly():
    base, batch = toys.llama(), toys.lm_batch(6)
    jobs.trainer(layouts.loaded("fsdp", base), batch, max_steps=2, save_total_limit=1, **EACH_STEP).train()
    trainer = jobs.trainer(layouts.loaded("fsdp", base), batch, max_steps=3)
    trainer.train(resume_from_checkpoint=True)
    return reference.expect_weights(trainer.model, reference.adam(base, batch, 3))


def saves_adapter_alone():
    from safetensors.torch import load_file

    trainer = layouts.trainer_of("fsdp", toys.lora(layouts.loaded("fsdp", toys.llama())), toys.lm_batch(8))
    trainer.train()
    if rig.rank() == 0:
        trainer.save_model(str(rig.scratch() / "adapter"))
        assert len(load_file(rig.scratch() / "adapter" / "adapter_model.safetensors")) == 8
    dist.barrier()


def test_one_rank_may_still_save_an_adapter(on_ranks):
    on_ranks(saves_adapter_alone, env={"FSDP_COMPAT_SAVE_WAIT": "5"})


def resumes_adapter_from_ddp():
    rig.start()
    base, batch = toys.llama(), toys.lm_batch(8)
    start = layouts.with_lora(copy.deepcopy(base))
    layouts.trainer_of("fsdp", copy.deepcopy(start), batch, max_steps=1, **EACH_STEP).train()
    dist.barrier()
    trainer = layouts.trainer_of("fsdp", layouts.with_lora(layouts.loaded("fsdp", base)), batch)
    trainer.train(resume_from_checkpoint=True)
    return reference.expect_weights(trainer.model, reference.adam(start, batch, 2))


def test_an_adapter_still_resumes_from_a_checkpoint_made_without_fsdp(on_ranks):
    on_ranks(resumes_adapter_from_ddp)


def settings_seen_by_a_callback():
    seen = []

    class Looking(tf.TrainerCallback):
        def on_init_end(self, args, *others, **options):
            seen.append(args.save_only_model)

    model = layouts.loaded("fsdp", toys.llama())
    trainer = tf.Trainer(model, tf.TrainingArguments(**jobs.arguments(4, **EACH_STEP)), callbacks=[Looking])
    return [*seen, trainer.args.save_only_model]


def test_the_script_never_sees_its_settings_changed(on_ranks):
    assert on_ranks(settings_seen_by_a_callback) == [[False, False]] * 2


def resumes_without_optimizer():
    base, batch = toys.llama(), toys.lm_batch(8)
    layouts.trainer_of("fsdp", layouts.loaded("fsdp", base), batch, max_steps=1, **EACH_STEP).train()
    if rig.rank() == 0:
        (rig.scratch() / "out" / "checkpoint-1" / "optimizer.bin").unlink()
    trainer = layouts.trainer_of("fsdp", layouts.loaded("fsdp", base), batch)
    with pytest.raises(fsdp_compat.FsdpCompatError, match="has no optimizer"):
        trainer.train(resume_from_checkpoint=True)


def test_a_checkpoint_that_has_lost_its_optimizer_is_refused(on_ranks):
    on_ranks(resumes_without_optimizer)


def patches_that_act(dimension):
    from transformers.distributed import DistributedConfig

    acted = []
    logging.getLogger("fsdp_compat").addFilter(lambda record: acted.append(record.getMessage()))
    logging.getLogger("fsdp_compat").setLevel(logging.INFO)
    rig.start()
    base, batch = toys.llama(), toys.lm_batch(4)
    model = type(base).from_pretrained(jobs.on_disk(base), distributed_config=DistributedConfig(**{dimension: 2}))
    if dimension == "pp_size":
        with torch.no_grad():
            model(input_ids=toys.tokens(1))
    else:
        trainer = jobs.trainer(model, batch, per_device_train_batch_size=4, save_only_model=True, **EACH_STEP)
        trainer.train()
        trainer.evaluate()
        reference.expect_weights(trainer.model, reference.adam(base, batch))
    return acted


@pytest.mark.parametrize("dimension", ["tp_size", "pp_size"])
def test_no_patch_acts_on_a_layout_without_fsdp(on_ranks, dimension):
    assert on_ranks(patches_that_act, dimension) == [[], []]


def edits_and_loads(layout):
    base = layouts.base_model(layout, "mixture")
    model = layouts.loaded(layout, base)
    whole = {name: tensor + 1 for name, tensor in base.state_dict().items()}
    model.load_state_dict(whole)
    reference.expect_weights(model, whole)
    if layout == "fsdp":
        copied = copy.deepcopy(model)
        with fsdp_compat.gathered(model, write=True), torch.no_grad():
            model.lm_head.weight.zero_()
        reference.expect_weights(model, {"lm_head.weight": torch.zeros_like(base.lm_head.weight)})
        reference.expect_weights(copied, whole)


@pytest.mark.parametrize("layout", ["fsdp", "tensors"])
def test_whole_tensors_reach_the_shards(on_ranks, layout):
    on_ranks(edits_and_loads, layout, ranks=2 * layouts.sharing(layout))


def counts_in_bf16():
    model = layouts.loaded("fsdp", toys.llama(), fsdp_mixed_precision=True)
    counts = []
    model.loss_function = lambda logits, num_items_in_batch, **_: counts.append(num_items_in_batch) or logits.mean()
    ids = toys.tokens(2, length=258)
    ids = {"input_ids": ids, "labels": ids}
    jobs.trainer(model, ids, max_steps=1).train()
    return int(counts[0])


def test_mixed_precision_does_not_round_the_token_count(on_ranks):
    assert on_ranks(counts_in_bf16) == [514, 514]


def evaluates_in_bf16(trains_first):
    trainer = layouts.trainer_of("fsdp", layouts.loaded("fsdp", toys.llama()), toys.lm_batch(8), bf16_full_eval=True)
    if trains_first:
        trainer.train()
    assert 3 < trainer.evaluate()["eval_loss"] < 5
    return str(trainer.model.dtype)


@pytest.mark.parametrize(("trains_first", "dtype"), [(False, "torch.bfloat16"), (True, "torch.float32")])
def test_full_evaluation_casts_only_a_model_that_has_not_run(on_ranks, trains_first, dtype):
    assert on_ranks(evaluates_in_bf16, trains_first) == [dtype] * 2


def generates_for_each_row():
    base, batch = toys.llama().eval(), toys.lm_batch(layouts.ROWS)
    want = base.generate(batch["input_ids"], max_length=14)
    settings = {"seq2seq": True, "predict_with_generate": True, "generation_max_length": 14}
    trainer = layouts.trainer_of("tensors", layouts.loaded("tensors", base), batch, **settings)
    return trainer.predict(toys.rows_of(batch)).predictions[:, :14].tolist() == want.tolist()


def test_generated_predictions_come_once_with_tensor_parallelism(on_ranks):
    assert on_ranks(generates_for_each_row, ranks=layouts.RANKS) == [True] * layouts.RANKS


def saves_its_own_shards():
    base, batch = toys.llama(), toys.lm_batch(8)
    model = layouts.loaded("fsdp", base)
    trainer = layouts.trainer_of("fsdp", model, batch, max_steps=1, save_only_model=True, **EACH_STEP)
    trainer._save = lambda folder, **_: trainer.model.save_pretrained(folder, distributed_checkpoint=True)
    trainer.train()
    dist.barrier()
    saved = type(base).from_pretrained(rig.scratch() / "out" / "checkpoint-1")
    return reference.expect_weights(saved, reference.adam(base, batch, 1))


def test_an_override_of_save_still_gets_the_shards(on_ranks):
    on_ranks(saves_its_own_shards)


def drops_the_copies_itself():
    base, batch = toys.llama().eval(), toys.lm_batch(layouts.ROWS)
    trainer = layouts.trainer_of("tensors", layouts.loaded("tensors", base), batch)
    trainer.gather_function = lambda rows: torch.cat(trainer.accelerator.gather(rows).chunk(rig.world())[::2])
    got = trainer.predict(toys.rows_of(batch)).predictions
    torch.testing.assert_close(torch.as_tensor(got), base(**batch).logits, atol=1e-4, rtol=0)


def test_a_gather_of_the_users_own_loses_no_rows(on_ranks):
    on_ranks(drops_the_copies_itself, ranks=layouts.RANKS)


def takes_its_part_of_each_batch():
    base, batch = toys.llama(), toys.lm_batch(layouts.ROWS)
    model = layouts.loaded("tensors", base)
    trainer = layouts.trainer_of("tensors", model, batch, max_steps=1, per_device_train_batch_size=layouts.ROWS)
    usual = trainer.get_batch_samples

    def get_batch_samples(batches, *args):
        parts = ({key: rows.chunk(2)[rig.rank() // 2] for key, rows in whole.items()} for whole in batches)
        return usual(parts, *args)

    trainer.train_dataset, trainer.get_batch_samples = StreamedRows(), get_batch_samples
    trainer.train()
    return reference.expect_weights(model, reference.adam(base, batch, 1))


def test_a_trainer_that_splits_a_dispatched_batch_is_not_refused(on_ranks):
    on_ranks(takes_its_part_of_each_batch, ranks=layouts.RANKS)


def scales_its_own_loss():
    base, batch = toys.llama(), toys.lm_batch(2)
    model = layouts.loaded("launched-tensors", base)
    trainer = layouts.trainer_of("launched-tensors", model, toys.lm_batch(layouts.ROWS), max_steps=1)
    ranks = trainer.accelerator.parallelism_config.data_parallel_size
    trainer.compute_loss = lambda model, inputs, **count: model(**inputs, **count).loss * ranks
    trainer.data_collator = lambda rows: dict(batch)
    assert trainer.train().training_loss == pytest.approx(base(**batch).loss.item(), abs=1e-4)


@pytest.mark.stacks("v4.57")
def test_a_loss_of_the_users_own_gets_the_true_count(on_ranks):
    on_ranks(scales_its_own_loss, ranks=layouts.RANKS)


@pytest.mark.stacks("v4.57")
def test_an_older_trainer_does_not_multiply_a_mean_under_tensor_parallelism(on_ranks):
    on_ranks(layouts.loss, "launched-tensors", ranks=layouts.RANKS)
