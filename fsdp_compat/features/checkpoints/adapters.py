"""The keys under which peft stores a model's adapter weights."""

import sys
import warnings

from fsdp_compat.engine.library_types import Module
from fsdp_compat.fsdp.units import bare
from fsdp_compat.fsdp.weights.index import Layout, Weight, is_split
from fsdp_compat.fsdp.weights.unsharded_copy import UnshardedCopy


def is_peft(model: Module) -> bool:
    """Is this unwrapped model a PeftModel?"""
    return isinstance(model, getattr(sys.modules.get("peft.peft_model"), "PeftModel", ()))


def adapter_keys(layout: Layout, adapter: str | None = None, embeddings: bool | str = False) -> dict[str, Weight]:
    """peft picks an adapter, by default the active one, from an unsharded copy without data. One rank may ask."""
    from peft import get_peft_model_state_dict

    unsharded = UnshardedCopy(layout)
    model = unsharded.model
    # peft would run the prompt encoder; the table that it loads the result into stands for it here.
    vars(model)["get_prompt_embedding_to_save"] = lambda name: model.prompt_encoder[name].embedding.weight
    adapter = adapter or model.active_adapters[0]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting `save_embedding_layers`")
        picked = get_peft_model_state_dict(
            model, model.state_dict(keep_vars=True), adapter, save_embedding_layers=embeddings
        )
    return {key: weight for key, value in picked.items() if (weight := unsharded.weight_of(value))}


def weights_peft_may_save(layout: Layout, embeddings: bool = True) -> list[Weight]:
    """List everything but the frozen matrices that no adapter stores."""
    unsharded = UnshardedCopy(layout)
    adapters = set(unsharded.model.peft_config)
    stored = {weight for name in adapters for weight in adapter_keys(layout, name).values()}
    if embeddings:
        stored |= _embedding_weights(unsharded)
    return [
        weight
        for weight in layout.weights
        if weight in stored or weight.trainable or len(weight.shape) < 2 or adapters & set(weight.name.split("."))
    ]


def stores_embeddings(layout: Layout) -> bool:
    """Does peft add them to some adapter by default? It may ask the Hub, so one rank should answer for all."""
    adapters = bare(layout.model).peft_config
    return any(adapter_keys(layout, name, "auto").keys() != adapter_keys(layout, name).keys() for name in adapters)


def _embedding_weights(unsharded: UnshardedCopy) -> set[Weight]:
    """peft stores the input and output embeddings too, if they were resized or have an adapter."""
    layers = []
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        try:
            layers.append(getattr(unsharded.model, getter)())
        except (AttributeError, NotImplementedError):  # not every model has them
            pass
    tensors = [value for layer in layers if layer is not None for value in layer.state_dict(keep_vars=True).values()]
    return {weight for tensor in tensors if (weight := unsharded.weight_of(tensor))}


def weights_to_save(layout: Layout, embeddings: bool | str) -> list[Weight]:
    """As `weights_peft_may_save`, but with no split weight if peft stores none, so that one rank can save alone."""
    weights = weights_peft_may_save(layout)
    if any(is_split(weight) and weight.trainable for weight in weights) or not any(map(is_split, weights)):
        return weights
    for choice in (False, embeddings):  # with "auto" peft may ask the Hub, so that comes last
        stored = [adapter_keys(layout, name, choice).values() for name in layout.model.peft_config]
        if any(is_split(weight) for adapter in stored for weight in adapter):
            return weights
    is_learnt_prompt = any(config.is_prompt_learning for config in layout.model.peft_config.values())
    return weights if is_learnt_prompt else [weight for weight in weights if not is_split(weight)]
