"""Measure the tables of clients, of layouts, and of quantization and optimizers, on the installed libraries."""

import argparse
import datetime
import json
import sys
import tempfile
from collections.abc import Iterator

import stacks

PATH = stacks.ROOT / "tests" / "matrix" / "tables.json"
Rows = Iterator[tuple[str, list[str]]]
CLIENT_COLUMNS = [(1, ""), (1, "lora"), (2, ""), (2, "lora")]
PRELOAD = (
    "sentence_transformers",
    "diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion",
    "lightning",
    "datasets",
)
BASES = {
    "4-bit in uint8, the default": ("uint8",),
    "4-bit in float16, computing in bf16": ("float16", "bf16"),
    "4-bit in bfloat16, computing in bf16": ("bfloat16", "bf16"),
    "4-bit in float32, computing in bf16": ("float32", "bf16"),
    "8-bit": ("int8",),
}
OPTIMIZERS = {
    "bitsandbytes AdamW8bit": "bnb-adamw",
    "bitsandbytes LAMB": "bnb-lamb",
    "torchao AdamW8bit": "torchao-8bit",
    "transformers' Adafactor": "adafactor",
    "torch's Adafactor": "torch-adafactor",
    "Muon": "muon",
    "A LAMB of the user's own": "own-lamb",
    "The same with global clipping": "clipping-own-lamb",
    "Adagrad": "adagrad",
    "AdamWScheduleFree": "schedule-free",
}

LAYOUTS = {
    "accelerate's FSDP2": "launched",
    "accelerate's FSDP2 with tensor parallelism": "launched-tensors",
    "DistributedConfig's FSDP": "fsdp",
    "DistributedConfig with replicas": "replicas",
    "DistributedConfig with tensor parallelism": "tensors",
    "DistributedConfig with expert parallelism": "experts",
}
TASKS = {
    "Loss": "loss",
    "LoRA": "lora",
    "Clipping": "clipping",
    "Predict": "predict",
    "Best model": "best_model",
    "Save": "save",
    "Resume": "resume",
}
MIXTURE = "transformers.models.qwen3_moe.modeling_qwen3_moe"


def load() -> dict[str, dict[str, dict[str, list[str]]]]:
    """Table -> stack and date -> row -> cells."""
    return json.loads(PATH.read_text()) if PATH.exists() else {}


def cell(outcome, is_patched: bool = True) -> str:
    if outcome.right or not is_patched:
        return outcome.kind
    print(f"{outcome}\n{outcome.log[-3000:]}", file=sys.stderr)
    return "refused" if outcome.detail.startswith("FsdpCompatError") else "**broken**"


def lean(launcher, wanted: str) -> Rows:
    from fsdp_compat.rig.launcher import Job
    from fsdp_compat.scenarios import optimizing, qlora

    rows = {name: (qlora.job, (*flags, "resume", "merge")) for name, flags in BASES.items()}
    rows |= {name: (optimizing.job, (kind, "resume")) for name, kind in OPTIMIZERS.items()}
    for name, (job, arguments) in rows.items():
        sides = [(fsdp, off) for fsdp in (1, 2) for off in ("all", "")]
        jobs = [
            Job(job, (fsdp, *arguments), env={"FSDP_COMPAT_DISABLE": off}, collective_timeout=20) for fsdp, off in sides
        ]
        if wanted in name:
            yield name, [cell(launcher.run(one), not off) for one, (_, off) in zip(jobs, sides, strict=True)]


def clients(launcher, wanted: str) -> Rows:
    from fsdp_compat.rig.launcher import Job
    from fsdp_compat.scenarios import diffusion_jobs, embedding_jobs, lightning_jobs
    from tests.matrix import trl_jobs

    rows = {
        "sentence-transformers, cosine loss": (embedding_jobs.job, "cosine"),
        "sentence-transformers, cached loss": (embedding_jobs.job, "cached"),
        "sentence-transformers, softmax loss": (embedding_jobs.job, "softmax"),
        "sentence-transformers, cross-encoder": (embedding_jobs.job, "cross"),
        "diffusers": (diffusion_jobs.job,),
        "Lightning": (lightning_jobs.job,),
    }
    for name, (job, *arguments) in rows.items():
        if wanted in name and stacks.current() == "clients":
            yield name, [cell(launcher.run(Job(job, (fsdp, *arguments, lora)))) for fsdp, lora in CLIENT_COLUMNS]
    for kind in (kind for kind in trl_jobs.COLUMNS if trl_jobs.is_available(kind) and wanted in f"trl {kind}"):
        cells = {}
        for lora in ("", "lora"):
            with tempfile.TemporaryDirectory() as scratch:
                unsharded = launcher.run(trl_jobs.unsharded_job(kind, lora, scratch))
                for fsdp in (1, 2):
                    job = Job(trl_jobs.sharded, (kind, lora, fsdp), scratch=scratch)
                    cells[fsdp, lora] = cell(launcher.run(job)) if cell(unsharded) == "right" else "fails unsharded"
        yield f"trl {kind}", [cells[column] for column in CLIENT_COLUMNS]


def layout_cell(launcher, layout: str, task: str) -> str:
    """The outcome with the patches, and stock's if that is another."""
    from fsdp_compat.rig.launcher import Job
    from fsdp_compat.scenarios import layouts

    def run(off: str):
        env = {"FSDP_COMPAT_DISABLE": off}
        return launcher.run(Job(getattr(layouts, task), (layout,), ranks=layouts.RANKS, env=env, collective_timeout=40))

    stock, patched = cell(run("all"), is_patched=False), cell(run(""))
    return patched if patched == stock else f"{patched} (stock: {stock})"


def layouts(launcher, wanted: str) -> Rows:
    from fsdp_compat.engine import versions
    from fsdp_compat.scenarios.layouts import NEEDS

    for name, layout in LAYOUTS.items():
        if wanted in name and versions.matches(**NEEDS[layout]):
            yield name, [layout_cell(launcher, layout, task) for task in TASKS.values()]


def main() -> int:
    from fsdp_compat.rig.launcher import Launcher
    from tests.matrix import trl_jobs

    parser = argparse.ArgumentParser(prog="python -m tests.matrix.tables", description=__doc__)
    parser.add_argument("table", choices=("clients", "layouts", "lean"))
    parser.add_argument("rows", nargs="?", default="", help="only the rows whose name has this text")
    options, is_broken = parser.parse_args(), False
    trainers = [f"trl.trainer.{kind.lower()}_trainer" for kind in trl_jobs.COLUMNS]
    preload = {"clients": (*PRELOAD, *trainers), "layouts": (MIXTURE,), "lean": ()}[options.table]
    with Launcher("gloo", preload=preload) as launcher:
        for name, cells in globals()[options.table](launcher, options.rows):
            print(f"{name}: {', '.join(cells)}", flush=True)
            is_broken |= any("**broken**" in one for one in cells)
            found = load()
            rows = found.setdefault(options.table, {}).setdefault(stacks.current() or "unpinned", {})
            rows[name] = [*cells, str(datetime.date.today())]
            PATH.write_text(json.dumps(found, indent=1) + "\n")
    return int(is_broken)


if __name__ == "__main__":
    sys.exit(main())
