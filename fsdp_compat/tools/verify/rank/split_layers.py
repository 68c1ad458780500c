"""Models that `from_pretrained` shards or splits for tensor parallelism. The unsharded run loads them whole.

Ranks that shared a batch still do, so the mean over all ranks is one process's gradient.
"""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
import transformers as tf
from accelerate import Accelerator

from fsdp_compat import rig
from fsdp_compat.engine.overriding import intercept
from fsdp_compat.engine.record import Original
from fsdp_compat.features.generate.shared_batches import each_row_once
from fsdp_compat.fsdp.distributed_config import data_ranks, size_of
from fsdp_compat.rig.callers import is_called_by_script

_MESH_ARGUMENTS = ("tp_plan", "tp_size", "device_mesh")  # before there was DistributedConfig


def _config_in(options: dict[str, Any]) -> Any:
    config = options.get("distributed_config")
    return tf.distributed.DistributedConfig.from_dict(config) if isinstance(config, dict) else config


def leave_out_dropout(stood_in: dict[str, None]) -> None:
    """For both runs, once a model has tensor parallelism: a part of a layer draws other masks than the whole."""
    is_split = False

    def from_pretrained(original: Original, *args: Any, **options: Any) -> Any:
        nonlocal is_split
        is_split |= size_of(_config_in(options), "tp") > 1 or options.get("tp_plan") is not None
        return original(*args, **options)

    def without(share: float) -> float:
        if not (is_split and share):
            return share
        stood_in["no dropout, because of tensor parallelism"] = None
        return 0.0

    def dropout(original: Original, input: Any, p: float = 0.5, *args: Any, **kwargs: Any) -> Any:
        return original(input, without(p), *args, **kwargs)

    def attention(original: Original, *args: Any, **kwargs: Any) -> Any:
        if "dropout_p" in kwargs:
            kwargs["dropout_p"] = without(kwargs["dropout_p"])
        return original(*args, **kwargs)

    intercept(tf.PreTrainedModel, "from_pretrained", from_pretrained)
    intercept(F, "dropout", dropout, with_aliases=False)
    intercept(F, "scaled_dot_product_attention", attention, with_aliases=False)


def load_whole(take: Callable[[Any, bool], None]) -> None:
    """`take` gets each model that FSDP would have had, and whether it would have computed in bf16."""
    tensor_ranks = 1

    def from_pretrained(original: Original, kind: Any, *args: Any, **options: Any) -> Any:
        nonlocal tensor_ranks
        config = _config_in(options)
        if data_ranks(config) > 1:
            kind.prepare_distribute_model(config)  # it starts the process group, as the script expects
            model = original(kind, *args, **(options | {"distributed_config": None})).to(rig.device())
            tensor_ranks = size_of(config, "tp")
            take(model, config.fsdp_mixed_precision)
            return model
        if options.get("device_mesh") is not None:
            options = {key: value for key, value in options.items() if key not in _MESH_ARGUMENTS}
        return original(kind, *args, **options)

    def accelerator_arguments(original: Original, *args: Any, **kwargs: Any) -> Any:
        """Trainer would have read these sizes from the model."""
        arguments = original(*args, **kwargs)
        if tensor_ranks > 1:
            from accelerate import ParallelismConfig

            sizes = {"tp_size": tensor_ranks, "dp_shard_size": rig.world() // tensor_ranks}
            arguments["parallelism_config"] = ParallelismConfig(**sizes)
        return arguments

    intercept(tf.PreTrainedModel, "from_pretrained", from_pretrained)
    if hasattr(tf.Trainer, "_build_accelerator_args"):
        intercept(tf.Trainer, "_build_accelerator_args", accelerator_arguments)
    if hasattr(Accelerator, "parallelism_config"):
        _hide_tensor_parallelism()


def _hide_tensor_parallelism() -> None:
    """From the libraries, once the accelerator has the mesh by which it deals out batches. The script still sees it."""
    hidden: dict[Accelerator, int] = {}

    def init(original: Original, accelerator: Accelerator, *args: Any, **kwargs: Any) -> None:
        original(accelerator, *args, **kwargs)
        config = accelerator.state.parallelism_config
        if config is not None and 1 < config.tp_size == config.non_data_parallel_size:
            hidden[accelerator] = config.tp_size

    def config_of(accelerator: Accelerator) -> Any:
        return None if accelerator in hidden and not is_called_by_script() else accelerator.state.parallelism_config

    def evaluation_loop(original: Original, trainer: Any, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if trainer.accelerator not in hidden:
            return original(trainer, dataloader, *args, **kwargs)
        with each_row_once(trainer, dataloader, hidden[trainer.accelerator]):
            return original(trainer, dataloader, *args, **kwargs)

    Accelerator.parallelism_config = property(config_of)
    intercept(Accelerator, "__init__", init)
    intercept(tf.Trainer, "evaluation_loop", evaluation_loop)
