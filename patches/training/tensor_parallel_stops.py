"""Set-ups in which FSDP with tensor parallelism trains something other than what was asked for."""

from typing import Any

from fsdp_compat.engine import marks
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Module, Trainer
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.loading.checksums import checksum
from fsdp_compat.features.training.token_counts import keeps_rows_whole, tensor_ranks
from fsdp_compat.fsdp.tensors import is_dtensor, tensors_in
from fsdp_compat.ranks.agreement import from_every_rank


def check_loader(original: Original, trainer: Trainer, args: Any, dataloader: Any, *others: Any, **kwargs: Any) -> Any:
    from accelerate.data_loader import DataLoaderDispatcher

    is_dispatched = isinstance(dataloader, DataLoaderDispatcher) and not dataloader.split_batches
    if is_dispatched and 1 < tensor_ranks(trainer) < args.world_size and keeps_rows_whole(trainer):
        check_first_batch(trainer.model, args.world_size // tensor_ranks(trainer))
    return original(trainer, args, dataloader, *others, **kwargs)


def check_first_batch(model: Module, data_ranks: int) -> None:
    """The script may take each rank's own rows on the way, so only what reaches the model tells."""

    def check(module: Module, args: Any, kwargs: Any) -> None:
        if not module.training:
            return
        hook.remove()
        if len(set(from_every_rank(checksum(tensors_in((args, kwargs)))))) == 1:
            note(DISPATCH.id, "a loader that gives all ranks the same batch is refused")
            raise FsdpCompatError(
                "With tensor parallelism, accelerate sends each batch of an iterable dataset to all the ranks, so a "
                f"step would see {data_ranks} times fewer rows than Trainer reports. Pass "
                "accelerator_config={'dispatch_batches': False}, and let the dataset yield the same rows on every "
                f"rank. If the smaller batch is what you mean, set FSDP_COMPAT_DISABLE={DISPATCH.id}."
            )

    hook = model.register_forward_pre_hook(check, prepend=True, with_kwargs=True)
    marks.on_undo(DISPATCH.id, model, lambda _: hook.remove())


DISPATCH = Patch(
    id="tensor-parallel-dispatch",
    fixes="under FSDP with tensor parallelism, Trainer stops before all ranks train on the same batch",
    symptom="With an iterable dataset, fsdp_size and tp_size, a step sees only one rank's batch",
    cause="""
        For an iterable dataset, rank 0 reads the batches and deals them out. With tensor parallelism it gives the same
        one to every rank, which is right only without data parallelism. accelerate means to refuse that, but looks
        for mesh dimensions under names that it no longer uses. Delete this patch when it refuses, or deals rightly.
    """,
    kind=Kind.STOP,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range("4.56.0")},
    targets=(Wrap("transformers.trainer", "Trainer.set_initial_training_values", check_loader),),
    collective="with an iterable dataset and tensor parallelism, one small exchange in the first pass",
)


def check_adapters(original: Original, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    if tensor_ranks(trainer) > 1 and keeps_rows_whole(trainer) and (name := _cut_adapter(trainer.model)):
        note(ADAPTERS.id, "an adapter that was sized for a part of its layer is refused")
        raise FsdpCompatError(
            f"This peft has sized the adapter of {name} for one tensor-parallel rank's part of the layer. The ranks "
            "would train different adapters, and the saved one would not fit the model. Use peft 0.22 or later with "
            "DistributedConfig, or leave out tensor parallelism. If you reduce and join the adapters yourself, set "
            f"FSDP_COMPAT_DISABLE={ADAPTERS.id}."
        )
    return original(trainer, *args, **kwargs)


def _cut_adapter(model: Module) -> str | None:
    """Name the first LoRA layer that has a trainable adapter of another shape than its weight."""
    import torch
    from peft.tuners.lora import Linear

    for name, layer in model.named_modules():
        if isinstance(layer, Linear) and isinstance(base := layer.get_base_layer(), torch.nn.Linear):
            for adapter in layer.lora_A:
                down, up = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
                if up.requires_grad and is_dtensor(base.weight) and (up.shape[0], down.shape[1]) != base.weight.shape:
                    return name
    return None


ADAPTERS = Patch(
    id="tensor-parallel-adapters",
    fixes="under FSDP with tensor parallelism, Trainer stops before it trains an adapter for a part of each layer",
    symptom="A LoRA adapter that was trained with tensor parallelism has too few rows to load",
    cause="""
        An older peft sizes an adapter for this rank's part of a tensor-parallel layer, and tells nobody that it is a
        part. Nothing then reduces the factor that the ranks share, and a save keeps only rank 0's part of the other.
        Delete this patch when those releases are no longer supported.
    """,
    kind=Kind.STOP,
    harm=Harm.SILENTLY_WRONG,
    affects={"peft": Range("0.18.0", "0.22.0"), "transformers": Range("4.56.0")},
    upstream="https://github.com/huggingface/peft/pull/3614",
    targets=(Wrap("transformers.trainer", "Trainer.train", check_adapters),),
)
