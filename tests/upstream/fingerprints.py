"""Add the installed releases' targets to verified.json. Run it on releases whose scenarios are right."""

import collections
import importlib
import json

import torch

import fsdp_compat
from fsdp_compat.engine import this_process, verified, versions
from fsdp_compat.engine.registry import records
from tests.upstream import private_names

FSDP = "torch.distributed.fsdp"


def private_names_by_patch() -> dict[str, dict[str, str]]:
    importlib.import_module(FSDP)
    # FSDP may stop using a name that belongs to another part of torch.
    foreign = (torch, torch._C, torch.nn.Module(), torch.distributed.ProcessGroup, collections.namedtuple("_", ""))
    known, found = verified.names_in(FSDP).difference(*map(dir, foreign), ["_dynamo", "_tensor"]), {}
    for module, name, patch in records():
        if names := private_names.reached_from(module.__name__, name) & known:
            found[patch.id] = {FSDP: " ".join(sorted(names))}
    return found


def main() -> None:
    data = verified.load()
    if str(versions.installed("torch")).partition("+")[0] == versions.NEWEST_VERIFIED["torch"]:
        data["private_names"] = private_names_by_patch()
    fsdp_compat.apply(*(status.id for status in fsdp_compat.status()))
    fsdp_compat.status(load=True)
    for slot in this_process.registry.targets():
        release = (versions.version_text(slot.label.partition(".")[0]) or "").partition("+")[0]
        data["targets"].setdefault(slot.label, {})[release] = verified.fingerprint(slot.original)
    rows = {
        part: ",\n".join(f'  "{key}": {json.dumps(table[key], sort_keys=True)}' for key in sorted(table))
        for part, table in data.items()
    }
    verified.PATH.write_text("{\n" + ",\n".join(f' "{part}": {{\n{text}\n }}' for part, text in rows.items()) + "\n}\n")


if __name__ == "__main__":
    main()
