"""What torch's FSDPMemTracker and `accelerate estimate-memory` say of a job."""

import argparse
from typing import Any

import torch
import transformers as tf
from accelerate.commands import estimate

from fsdp_compat import rig
from fsdp_compat.tools.fit import script
from fsdp_compat.tools.fit.plan import FitPlan
from tests.benchmarks.fit import real


def tracked(fields: dict[str, Any]) -> int:
    """The tracker gets the model and optimizer as Trainer prepares them, on CPU ranks, and watches the second step."""
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker

    plan = FitPlan(**fields)
    rig.start()
    arguments = script.arguments(plan, str(rig.scratch()), 2, use_cpu=True)
    trainer = script.trainer(plan, real.pretrained(plan), arguments)
    if plan.gradient_checkpointing:
        trainer.model.gradient_checkpointing_enable()
    model, optimizer = trainer.accelerator.prepare(trainer.model.train(), trainer.create_optimizer())
    batch = next(iter(trainer.get_train_dataloader()))
    tracker = FSDPMemTracker(model, optimizer.optimizer)
    tracker.track_inputs((batch,))
    with tracker:
        for _ in range(2):
            for number in range(plan.accumulation):
                model.set_requires_gradient_sync(number == plan.accumulation - 1)
                tracker.reset_mod_stats()
                model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return max(snapshot["Total"] for snapshot in tracker.get_tracker_snapshot("peak").values())


def estimated(plan: FitPlan) -> int:
    """Its column "Training using Adam". It reads models only from the Hub, so it is handed the one it would build."""
    with torch.device("meta"):
        model = tf.AutoModel.from_config(tf.AutoConfig.from_pretrained(plan.model)).float()
    estimate.create_empty_model = lambda *args, **kwargs: model
    dtype = "float32" if plan.launch.get("ACCELERATE_MIXED_PRECISION") == "no" else "float16"
    options = argparse.Namespace(model_name=plan.model, library_name=None, trust_remote_code=False, dtypes=[dtype])
    return max(estimate.gather_data(options)[0][-1].values())
