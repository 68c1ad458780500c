"""Prints how far the logits of exported models are from the expected ones. It never imports fsdp_compat.

python load_exports.py EXPORT JOB_FOLDER [EXPORT JOB_FOLDER ...]
"""

import json
import sys
from pathlib import Path

import torch
import transformers as tf


def loaded(folder):
    kind = getattr(tf, json.loads((folder / "config.json").read_text())["architectures"][0])
    model, info = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), (folder, info)
    return model


def gap(export, job):
    if (export / "adapter_config.json").exists():
        import peft

        model = peft.PeftModel.from_pretrained(loaded(job / "base"), export)
    else:
        model = loaded(export)
    batch, logits = torch.load(job / "logits.pt", weights_only=True)
    return (model.eval()(**batch).logits - logits).abs().max().item()


paths = list(map(Path, sys.argv[1:]))
gaps = {str(export): gap(export, job) for export, job in zip(paths[::2], paths[1::2], strict=True)}
assert "fsdp_compat" not in sys.modules
print(json.dumps(gaps))
