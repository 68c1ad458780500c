"""Train tiny models of many architectures under FSDP, and compare each with one process.

Scenarios: train (default wrap), load (RAM-efficient loading), size (size-based wrap), save (save_model, then
from_pretrained) and generate (ranks stop at different lengths). Exits with 1 unless every cell that ran is right.
"""

import argparse
import collections
import itertools
import json
from typing import TYPE_CHECKING

from fsdp_compat.engine import settings, versions
from fsdp_compat.engine.versions import Range

if TYPE_CHECKING:
    from fsdp_compat.rig.launcher import Launcher

SCENARIOS = ("train", "load", "size", "save", "generate")
ARCHITECTURES = """
    llama qwen2 gemma2 gpt2 gpt_neox bloom opt falcon phi3 mixtral qwen3_moe deepseek_v3 mamba mamba2 jamba
    t5 bart whisper bert albert modernbert deberta-v2:classify vit swin clip siglip llava wav2vec2
""".split()  # noqa: SIM905


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="ARCH", help="a transformers model_type, or model_type:task")
    parser.add_argument("--all", action="store_true", help="try every architecture that transformers has")
    parser.add_argument("--scenario", action="append", choices=SCENARIOS, help="repeatable; default: all")
    parser.add_argument("--fsdp", action="append", type=int, choices=(1, 2), help="default: those that run here")
    parser.add_argument("--ranks", type=int, default=2, choices=range(2, 9), metavar="N", help="2 to 8; default: 2")
    parser.add_argument("--stock", action="store_true", help="switch the patches off")
    parser.add_argument("--json", action="store_true", help="print one JSON line a cell, with the log of a failed one")
    parser.set_defaults(error=parser.error)


def main(options: argparse.Namespace) -> int:
    from fsdp_compat.rig.launcher import Job, Launcher
    from fsdp_compat.scenarios.case import FSDP2_TRAINER

    if not versions.matches(torch=Range(), transformers=Range(), accelerate=Range()):
        options.error("the sweep needs torch, transformers and accelerate")
    available = [1, 2] if versions.matches(**FSDP2_TRAINER) else [1]
    if set(options.fsdp or ()) - set(available):
        options.error(f"Trainer has FSDP2 only with {', '.join(f'{k}{v}' for k, v in FSDP2_TRAINER.items())}")
    env = {settings.DISABLE: "all" if options.stock else ""}
    counts = collections.Counter[str]()
    with Launcher() as launcher:
        names = architectures(options, launcher)
        for cell in itertools.product(names, options.scenario or SCENARIOS, options.fsdp or available):
            job = Job("fsdp_compat.tools.sweep.cell:run", cell, ranks=options.ranks, env=env, collective_timeout=30)
            outcome = launcher.run(job)
            kind = "skipped" if outcome.right and outcome.detail.startswith("skipped") else outcome.kind
            row = dict(zip(("architecture", "scenario", "fsdp"), cell, strict=True))
            row |= {"outcome": kind, "detail": outcome.detail.removeprefix("skipped: ")}
            line = "{architecture:22} {scenario:9} FSDP{fsdp} {outcome:8}{detail:.150}".format(**row)
            print(json.dumps(row | {"log": "" if outcome.right else outcome.log}) if options.json else line, flush=True)
            counts[kind] += 1
    ran = counts.total() - counts["skipped"]
    if not options.json:
        print(f"{counts['right']} of {ran} cells right; {counts['skipped']} skipped, which one process cannot run")
    return int(not ran or counts["right"] < ran)


def architectures(options: argparse.Namespace, launcher: "Launcher") -> list[str]:
    from fsdp_compat.rig.launcher import Job

    if not (options.names or options.all):
        return ARCHITECTURES
    listing = launcher.run(Job("fsdp_compat.tools.sweep.zoo:installed", ranks=1))
    if not listing.right:
        options.error(f"cannot list the architectures: {listing}")
    if unknown := [name for name in options.names if name.partition(":")[0] not in listing.values[0]]:
        options.error(f"the installed transformers has no model_type {unknown[0]!r} with a head that the sweep trains")
    return options.names or listing.values[0]
