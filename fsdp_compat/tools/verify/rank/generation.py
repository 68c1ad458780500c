"""Records `generate` by each token's scores. A near tie may fall either way, and then only ends the comparison."""

import zlib
from typing import Any

import torch
import transformers as tf

from fsdp_compat import rig
from fsdp_compat.engine.overriding import intercept
from fsdp_compat.engine.record import Original
from fsdp_compat.fsdp.weights.parts import Part
from fsdp_compat.rig.callers import script_line
from fsdp_compat.tools.verify.rank.watcher import Watcher

_TOKENS_A_STEP = 64


def watch(watcher: Watcher) -> None:
    call = ""

    def generate(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal call
        if watcher.is_generating:
            return original(model, *args, **kwargs)
        watcher.enter(model, None)
        call = f"call {watcher.count('generate')} on rank {rig.rank()} at {script_line()}"
        watcher.is_generating = True
        try:
            result = original(model, *args, **kwargs)
        finally:
            watcher.is_generating = False
        tokens = result if torch.is_tensor(result) else result.sequences
        watcher.writer.write("generated", {(watcher.steps, call): tokens.tolist()})
        return result

    def process(original: Original, processors: Any, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        if watcher.is_generating and watcher.count("tokens", watcher.steps) <= _TOKENS_A_STEP:
            prefix = zlib.crc32(str(input_ids.tolist()).encode())
            name = f"token {input_ids.shape[-1] + 1} of {call} (after {prefix:08x})"
            watcher.measure(watcher.steps, "scores", {name: Part(scores.nan_to_num(neginf=0))})
        return original(processors, input_ids, scores, **kwargs)

    intercept(tf.GenerationMixin, "generate", generate)
    intercept(tf.LogitsProcessorList, "__call__", process)
