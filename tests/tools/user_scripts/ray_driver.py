"""A Ray Train job whose only import of the package is the driver's: `ray_driver.py FOLDER [tune] [undo]`."""

import fsdp_compat  # isort: skip

import copy
import json
import os
import sys
from pathlib import Path

import ray
import torch
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

FOLDER, FLAGS = Path(sys.argv[1]), sys.argv[2:]


def gradient_norm(model, batch):
    model(batch).square().mean().backward()
    return torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()


def train():
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
    from torch.nn.parallel import DistributedDataParallel as DDP

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))
    batch, rank = torch.randn(4, 8), torch.distributed.get_rank()
    package = sys.modules.get("fsdp_compat")
    found = {
        "alone": gradient_norm(copy.deepcopy(model), batch),
        "ddp": gradient_norm(DDP(copy.deepcopy(model)), batch.chunk(2)[rank]),
        "fsdp": gradient_norm(FSDP(model, device_id=torch.device("cpu")), batch.chunk(2)[rank]),
        "machine": ray.get_runtime_context().get_node_id(),
        "states": package and {status.id: status.state.value for status in package.status()},
    }
    (FOLDER / f"rank{rank}.json").write_text(json.dumps(found))


def fit(config=None):
    scaling = ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0, "card": 1})
    TorchTrainer(train, scaling_config=scaling, run_config=RunConfig(storage_path=str(FOLDER / "runs"))).fit()


if "undo" in FLAGS:
    fsdp_compat.undo("second-backward")
    fsdp_compat.apply("sharded-accumulation")
before = dict(os.environ)
if "tune" in FLAGS:
    from ray import tune

    tune.Tuner(fit, run_config=tune.RunConfig(storage_path=str(FOLDER / "runs"))).fit()
else:
    fit()
assert not [name for name, value in os.environ.items() if "FSDP_COMPAT" in name and before.get(name) != value]
