"""Which modules accelerate's and peft's automatic wrap makes units of."""

import copy
import dataclasses
import inspect
import os
import sys
import weakref
from typing import Any

from fsdp_compat.engine import marks, versions
from fsdp_compat.engine.library_types import FsdpPlugin, Module
from fsdp_compat.engine.messages import announce, note, warn_once
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.wrapping import policies
from fsdp_compat.fsdp import wrap_policies
from fsdp_compat.fsdp.targets import CHECKPOINT_WRAPPER, FSDP2, HAS_FSDP2
from fsdp_compat.fsdp.units import bare, modules_in


def prepare_policy(original: Original, fsdp2_plugin: FsdpPlugin, *args: Any, **kwargs: Any) -> Any:
    policy = fsdp2_plugin.auto_wrap_policy
    if policy is None or (is_imitated(fsdp2_plugin) and versions.matches(accelerate=Range("1.8"))):
        return original(fsdp2_plugin, *args, **kwargs)
    model = kwargs["model"] if "model" in kwargs else args[-1]
    picks = wrap_policies.as_function(policy, model)
    try:
        inspect.signature(picks).bind(module=None, recurse=False, nonwrapped_numel=0)
    except TypeError:
        warn_once("auto_wrap_policy is not called, since it does not take module, recurse and nonwrapped_numel")
        return original(fsdp2_plugin, *args, **kwargs)
    say = note if is_imitated(fsdp2_plugin) or hasattr(policy, "is_default") else announce
    say(CUSTOM_POLICY.id, "the plugin's own wrap policy picks the FSDP2 units; accelerate would ignore it")

    def asks(module: Module, recurse: bool) -> bool:
        return picks(module=bare(module), recurse=recurse, nonwrapped_numel=sum(p.numel() for p in module.parameters()))

    skipped: set[Module] = set()
    if asks(model, recurse=True):  # a policy that does not even enter the root pays no heed to `recurse`
        closed = [bare(module) for module in modules_in(model) if module._modules and not asks(module, recurse=True)]
        skipped.update(inner for module in closed for inner in modules_in(module)[1:])
    return lambda module: module not in skipped and asks(module, recurse=False)


def is_imitated(plugin: FsdpPlugin) -> bool:
    """Do the plugin's fields say the same as its policy?"""
    if policies.unresolved_policy(plugin):
        return True
    keywords = getattr(plugin.auto_wrap_policy, "keywords", {})
    if keywords.keys() == {"transformer_layer_cls"}:
        names = {cls.__name__ for cls in keywords["transformer_layer_cls"]}
        return names == set(plugin.transformer_cls_names_to_wrap or ())
    return keywords == {"min_num_params": plugin.min_num_params}


CUSTOM_POLICY = Patch(
    id="custom-policy-fsdp2",
    fixes="accelerate follows a wrap policy of the user's own under FSDP2",
    symptom=(
        "With auto_wrap_policy set to a function or a ModuleWrapPolicy, FSDP2 makes one unit and saves no memory\n"
        "TypeError: '>' not supported between instances of 'int' and 'NoneType'"
    ),
    needs=policies.MAKE_NEW_UNITS_SAFE,
    cause="""
        Under FSDP2 accelerate never calls the plugin's wrap policy. It imitates the two that it knows by name. Any
        other policy gives one unit, and so does one of those two that carries its own classes; one that carries its
        own size crashes. Before 1.8 the imitations are broken too. Delete this patch when accelerate calls the
        policy.
    """,
    kind=Kind.REPAIR,
    harm=Harm.MEMORY,
    affects={"accelerate": Range("1.6"), "torch": Range("2.6")},
    targets=(Wrap("accelerate.utils.fsdp_utils", "fsdp2_prepare_auto_wrap_policy", prepare_policy),),
)


_IMPLIED = "_fsdp_compat_implied_policy"
_unnamed: "weakref.WeakSet[Module]" = weakref.WeakSet()  # the blocks that are no units on stock, and their parts


def set_auto_wrap_policy(original: Original, plugin: FsdpPlugin, model: Module) -> Any:
    # Stock would not read the names of an implied policy, which may be meant for another model.
    if nothing_names_the_layers(plugin) or (_IMPLIED in vars(plugin) and policies.absent_classes(plugin, model)):
        from fsdp_compat.features.wrapping.blocks import block_classes

        classes = block_classes(model)
        names = [cls.__name__ for cls in classes]
        plugin.auto_wrap_policy = wrap_policies.by_class(classes)
        marks.mark(DEFAULT_BLOCKS.id, plugin.auto_wrap_policy, "is_default")
        if hasattr(plugin, "transformer_cls_names_to_wrap"):
            plugin.transformer_cls_names_to_wrap = names
        if not classes:
            warn_once(
                f"{type(model).__name__} has no repeated blocks, or uses their parameters() outside them, so "
                "auto wrap makes it one unit, which is gathered whole. To shard it, name its layers in "
                "transformer_layer_cls_to_wrap, or set min_num_params."
            )
        elif set(names) != (declared := set(getattr(model, "_no_split_modules", None) or ())):
            say = announce if declared.isdisjoint(names) else note
            say(DEFAULT_BLOCKS.id, f"auto wrap makes a unit of each {', '.join(names)}, although nothing names them")
            on_stock = tuple(cls for cls in classes if cls.__name__ in declared)
            blocks = [module for module in modules_in(model) if type(module) in classes]
            parts = (part for block in blocks if not isinstance(block, on_stock) for part in modules_in(block))
            _unnamed.update(part for part in parts if not isinstance(part, on_stock))
    return original(plugin, model)


def shard_without_casts(original: Original, module: Any, *args: Any, **kwargs: Any) -> Any:
    """An added FSDP2 unit must not round what the model hands it in fp32, such as rotary angles."""
    if not isinstance(module, list) and "mp_policy" in kwargs and bare(module) in _unnamed:
        kwargs["mp_policy"] = dataclasses.replace(kwargs["mp_policy"], cast_forward_inputs=False, output_dtype=None)
    return original(module, *args, **kwargs)


def nothing_names_the_layers(plugin: FsdpPlugin) -> bool:
    if getattr(plugin.auto_wrap_policy, "is_default", False):
        return True
    return policies.unresolved_policy(plugin) == "TRANSFORMER_BASED_WRAP" and not policies.named_classes(plugin)


DEFAULT_BLOCKS = Patch(
    id="default-blocks",
    fixes="auto wrap with no layer named makes a unit of each of the model's blocks",
    symptom=(
        "ValueError: Could not find the transformer layer class ... in the model.\n"
        "Auto wrap makes one unit of a plain nn.Module, and FSDP saves no memory"
    ),
    needs=policies.MAKE_NEW_UNITS_SAFE,
    cause="""
        When no layer class is named, accelerate wraps those in the model's `_no_split_modules`. A model without that
        list becomes one unit and saves no memory, a list that names a class the model lacks is an error, and a second
        model gets the classes of the first. Delete this patch when accelerate finds the blocks by itself.
    """,
    kind=Kind.REPAIR,
    harm=Harm.MEMORY,
    affects={"accelerate": Range()},
    upstream="https://github.com/huggingface/accelerate/issues/2947",
    targets=(
        Wrap(
            "accelerate.utils.dataclasses", "FullyShardedDataParallelPlugin.set_auto_wrap_policy", set_auto_wrap_policy
        ),
        Wrap(FSDP2, "fully_shard", shard_without_casts, when=HAS_FSDP2),
    ),
)


UNSET_SIZES = ("0", "100000000")  # `accelerate launch` exports the second when the user has set none


def post_init(original: Original, plugin: FsdpPlugin) -> None:
    if plugin.auto_wrap_policy is None and "FSDP_AUTO_WRAP_POLICY" not in os.environ:
        if plugin.transformer_cls_names_to_wrap or os.environ.get("FSDP_TRANSFORMER_CLS_TO_WRAP"):
            plugin.auto_wrap_policy = "TRANSFORMER_BASED_WRAP"
        elif plugin.min_num_params or os.environ.get("FSDP_MIN_NUM_PARAMS", "0") not in UNSET_SIZES:
            plugin.auto_wrap_policy = "SIZE_BASED_WRAP"
        if plugin.auto_wrap_policy:
            marks.mark(IMPLIED_POLICY.id, plugin, _IMPLIED)
            announce(
                IMPLIED_POLICY.id, f"no wrap policy is named, so the plugin's settings select {plugin.auto_wrap_policy}"
            )
    original(plugin)


IMPLIED_POLICY = Patch(
    id="implied-wrap-policy",
    fixes="the FSDP plugin's min_num_params or layer names take effect when no policy is named",
    symptom="FullyShardedDataParallelPlugin(min_num_params=...) makes one unit, and FSDP saves no memory",
    needs=policies.MAKE_NEW_UNITS_SAFE,
    after=("launched-strategy",),
    cause="""
        accelerate's FSDP plugin reads `min_num_params` and the layer names only if their policy is named as well.
        Otherwise the model becomes one unit and saves no memory. Delete this patch when each setting implies its
        policy.
    """,
    kind=Kind.REPAIR,
    harm=Harm.MEMORY,
    affects={"accelerate": Range("0.34")},
    targets=(Wrap("accelerate.utils.dataclasses", "FullyShardedDataParallelPlugin.__post_init__", post_init),),
)


def auto_wrap_policy(original: Original, model: Module) -> Any:
    from torch import nn

    if os.environ.get("FSDP_TRANSFORMER_CLS_TO_WRAP"):  # peft follows this
        return original(model)

    class NoLayers(nn.Module):
        _no_split_modules = ("NoLayers",)

    from fsdp_compat.features.wrapping.blocks import block_classes

    note(PEFT_POLICY.id, "peft's wrap policy takes the layers from the FSDP settings or the model's structure")
    classes, declared = block_classes(model), getattr(model, "_no_split_modules", None) or ()
    adapters, blocks = original(NoLayers()), wrap_policies.by_class(classes)
    for part in adapters.keywords["policies"]:
        part.keywords.get("transformer_layer_cls", set()).discard(NoLayers)  # the plugin keeps this policy
    chosen = users_policy(model)
    by_size = "min_num_params" in getattr(chosen, "keywords", ())
    policy = wrap_policies.any_of(adapters, chosen or blocks)
    if by_size:  # a size only adds units, so that no more is gathered at once than on stock
        policy = wrap_policies.any_of(policy, blocks)
        marks.mark(PEFT_POLICY.id, policy, "for_checkpointing", wrap_policies.any_of(adapters, blocks))
    if chosen and getattr(chosen, "keywords", None) != getattr(blocks, "keywords", None):
        announce(
            PEFT_POLICY.id, "the peft model is wrapped by the layers or the size that you set, which peft would ignore"
        )
    elif classes and not any(kind.__name__ in declared for kind in classes):
        announce(PEFT_POLICY.id, "the peft model's blocks are units, which peft would leave in one")
    marks.mark(PEFT_POLICY.id, policy, "is_pefts")
    return policy


def users_policy(model: Module) -> Any:
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    if plugin := copy.copy(state and state._shared_state.get("fsdp_plugin")):
        is_by_class = policies.unresolved_policy(plugin) == "TRANSFORMER_BASED_WRAP"
        if is_by_class and (absent := policies.absent_classes(plugin, model)):
            return warn_once(f"the peft model has no layer named {min(absent)}, so it is wrapped by its blocks")
        plugin.set_auto_wrap_policy(model)
        if plugin.auto_wrap_policy and not hasattr(plugin.auto_wrap_policy, "is_pefts"):
            return wrap_policies.as_function(plugin.auto_wrap_policy, model)
    return None


def apply_checkpointing(original: Original, *args: Any, **kwargs: Any) -> Any:
    """accelerate uses the wrap policy again here. By now a size would be that of this rank's own shards."""
    if blocks := getattr(kwargs.get("auto_wrap_policy"), "for_checkpointing", None):
        kwargs["auto_wrap_policy"] = blocks
    return original(*args, **kwargs)


PEFT_POLICY = Patch(
    id="peft-wrap-policy",
    fixes="a peft model under Trainer is wrapped by the layers or the size that were named, or else by its blocks",
    symptom=(
        "Exception: Could not find the transformer layer class to wrap in the model.\n"
        "With LoRA, min_num_params does nothing and the frozen weights are gathered all at once"
    ),
    needs=("default-blocks",),
    cause="""
        Under FSDP1, Trainer replaces the wrap policy of a peft model with peft's, which finds the layers by itself.
        It knows only `_no_split_modules`: it fails on a class that the model lacks, leaves the blocks of a plain
        nn.Module in one unit, and drops the size or the layers that the user named. Here peft picks the adapters
        only, and the layers are found as for any model. Delete this patch when peft's policy adds to the plugin's.
    """,
    kind=Kind.REPAIR,
    harm=Harm.MEMORY,
    affects={"peft": Range(), "accelerate": Range()},
    upstream="https://github.com/huggingface/peft/issues/2166",
    targets=(
        Wrap("peft.utils.other", "fsdp_auto_wrap_policy", auto_wrap_policy),
        Wrap(CHECKPOINT_WRAPPER, "apply_activation_checkpointing", apply_checkpointing),
    ),
)
