"""A job under transformers' Trainer."""

import os
from typing import Any

import transformers as tf

from fsdp_compat.scenarios import jobs, toys
from tests.differential import models
from tests.differential.recipe import STEPS
from tests.differential.script import STEADY, Script, log_into


class TrainerJob(Script):
    def run(self) -> None:
        recipe = self.recipe
        self.join()
        if not self.alone and recipe.route in ("trainer", "trainer-config") and recipe.fsdp:
            os.environ["FSDP_VERSION"] = str(recipe.fsdp)  # transformers 4 takes it from nowhere else
        if recipe.saving == "resume":
            for _ in range(2):  # the second run overwrites the first one's checkpoint
                self.trainer(max_steps=1, save_strategy="steps", save_steps=1).train()
                self.wait()
        trainer = self.trainer()
        if recipe.evaluation == "first":
            self.numbers["loss first"] = trainer.evaluate()["eval_loss"]
        trainer.add_callback(EndsSteps(self, trainer))
        self.seen["loss"] = trainer.train(resume_from_checkpoint=recipe.saving == "resume" or None).training_loss
        for entry in trainer.state.log_history:
            self.numbers |= {f"loss {entry['step']}": entry["eval_loss"]} if "eval_loss" in entry else {}
        if self.has("generates"):
            self.generate(trainer.model)
        if recipe.saving == "model":
            trainer.save_model(str(self.folder / "final"))
        elif recipe.saving in ("pretrained", "by-rank-0"):
            self.save_pretrained(trainer.model, trainer.accelerator)
        self.finish(trainer.model_wrapped)

    def trainer(self, **options: Any) -> Any:
        recipe = self.recipe
        options.setdefault("max_steps", STEPS)
        count = recipe.ranks * recipe.accumulation
        rows = [row for number in range(count) for row in toys.rows_of(models.batch(recipe, number))]
        options |= {"gradient_accumulation_steps": recipe.accumulation, "bf16": recipe.bf16, "adam_epsilon": 1e-2}
        options |= {"max_grad_norm": 0.2 * self.has("clips"), "remove_unused_columns": False}
        if recipe.optimizer == "sgd":
            options |= {"optim": "sgd", "learning_rate": 0.1}
        elif recipe.optimizer == "groups":
            options["weight_decay"] = 0.5
        elif recipe.optimizer != "adam":
            names = {"bnb": "adamw_bnb_8bit", "torchao": "adamw_torch_8bit", "fused": "adamw_torch_fused"}
            options["optim"] = names.get(recipe.optimizer, recipe.optimizer)
        if recipe.evaluation == "between":
            options |= {"eval_strategy": "steps", "eval_steps": 2, "prediction_loss_only": True}
        if recipe.evaluation == "first":
            options["prediction_loss_only"] = True
        if recipe.checkpointing == "gradient":
            options |= {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}}
        if recipe.route == "trainer-config" and not self.alone:
            options |= {"fsdp": "full_shard auto_wrap", "fsdp_config": self.config()}
        arguments = tf.TrainingArguments(**jobs.arguments(len(rows) // recipe.accumulation, **options))
        bases = [own for own, habit in ((OwnLoss, "own-loss"), (OwnSave, "own-save")) if self.has(habit)]
        kind = type("Trainer", (*bases, tf.Trainer), {})
        trainer = kind(model=self.build(), args=arguments, train_dataset=rows, eval_dataset=rows)
        if recipe.optimizer in ("adafactor", "adagrad"):
            kind, settings = trainer.get_optimizer_cls_and_kwargs(arguments)
            trainer.optimizer_cls_and_kwargs = kind, settings | STEADY[recipe.optimizer]
        if (
            (self.alone or not recipe.fsdp)
            and recipe.model in ("t5", "bert")
            and not (recipe.model == "t5" and self.has("own-loss"))
        ):
            trainer.model_accepts_loss_kwargs = False  # or one process adds their accumulated means up
        self.gauges.units.clear()
        return trainer

    def config(self) -> dict[str, Any]:
        config = self.settings() | {"version": self.recipe.fsdp}
        if names := config.pop("transformer_cls_to_wrap", None):
            config["transformer_layer_cls_to_wrap"] = names.split(",")
        return config


class EndsSteps(tf.TrainerCallback):
    def __init__(self, job: Script, trainer: Any) -> None:
        self.job, self.trainer = job, trainer

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.job.end_step(self.trainer.model_wrapped, state.global_step - 1)


class OwnLoss(tf.Trainer):
    """Makes the loss a share of `num_items_in_batch` where the model does not, and adds a term of its own."""

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        labels = inputs["labels"]
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        if self.model.config.is_encoder_decoder and num_items_in_batch is not None:
            loss = loss * labels.ne(-100).sum() / num_items_in_batch
        loss = loss + 0.1 * outputs.logits.float().square().mean()
        return (loss, outputs) if return_outputs else loss


class OwnSave(tf.Trainer):
    def _save(self, output_dir: Any = None, state_dict: Any = None) -> None:
        super()._save(output_dir, state_dict)
        log_into(output_dir)
