"""What `fit` has found, as plain data and as one screen of text."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from fsdp_compat.tools.explain import result
from fsdp_compat.tools.explain.result import listed, size, wrapped
from fsdp_compat.tools.fit.plan import FitPlan

_CONTEXT, _FRAGMENTATION = 2 << 30, 0.1  # allowances, which no GPU has confirmed
_PARTS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer",
    "gathered": "gathered weights",
    "activations": "activations",
    "logits": "  of which the logits and their copies",
}


@dataclass(frozen=True)
class Estimate:
    bytes: dict[str, int]  # the peak, its parts at that moment, and the host's peaks
    most_bytes: dict[str, int]  # each part at its own largest
    when: str
    optimizer: str
    explain: dict[str, Any]

    @property
    def margin(self) -> int:
        return _CONTEXT + round(_FRAGMENTATION * self.bytes["peak"])

    @property
    def needed(self) -> int:
        return self.bytes["peak"] + self.margin


@dataclass(frozen=True)
class Change:
    """One or more changes that make the job fit together."""

    changes: list[str]
    peak: int
    needed: int


@dataclass(frozen=True)
class FitReport:
    plan: FitPlan
    estimate: Estimate
    gpu_memory: int | None
    changes: list[Change] = field(default_factory=list)

    @property
    def fits(self) -> bool | None:
        return self.estimate.needed <= self.gpu_memory if self.gpu_memory else None

    def to_json(self) -> str:
        verdict = {"fits": self.fits, "gpu_memory": self.gpu_memory}
        verdict |= {"margin": self.estimate.margin, "needed": self.estimate.needed}
        job = {"job": vars(self.plan), "changes": list(map(dataclasses.asdict, self.changes))}
        return json.dumps(verdict | vars(self.estimate) | job, indent=2)

    def __str__(self) -> str:
        job = result.Report.from_dict(self.estimate.explain)
        sections = [self._verdict(), result.heading_lines(job) + self._job(), self._memory(), self._notes()]
        sections += [result.finding_lines(job) if job.findings else [], self._changes()]
        return "\n\n".join("\n".join(lines) for lines in sections if lines)

    def _verdict(self) -> list[str]:
        estimate = self.estimate
        text = f"A rank's peak is {size(estimate.bytes['peak'])}, {estimate.when}."
        if not self.gpu_memory:
            return wrapped(text)
        need = f"the job needs {size(estimate.needed)} of each GPU's {size(self.gpu_memory)}."
        return [f"{'FITS' if self.fits else 'DOES NOT FIT'}: {need}", *wrapped(text)]

    def _job(self) -> list[str]:
        plan = self.plan
        items = [f"batch={plan.batch_size} x {plan.sequence_length} tokens", f"optimizer={self.estimate.optimizer}"]
        return listed([*items, f"patches={'off' if plan.stock else 'on'}"], "  ")

    def _memory(self) -> list[str]:
        held, most = self.estimate.bytes, self.estimate.most_bytes
        rows = [("ONE GPU", "AT THE PEAK", "AT MOST")]
        rows += [(label, size(held[name]), size(most[name])) for name, label in _PARTS.items()]
        rows += [("peak", size(held["peak"]), ""), ("margin", size(self.estimate.margin), "")]
        rows += [("needed", size(self.estimate.needed), ""), ("", "", ""), ("HOST, FOR RANK 0", "", "")]
        rows += [
            ("loading and sharding", "", size(held["host_loading"])),
            ("training", "", size(held["host_training"])),
        ]
        return [f"{name:54}{now:>13}{largest:>13}".rstrip() for name, now, largest in rows]

    def _notes(self) -> list[str]:
        return wrapped(
            "Not counted: the CUDA context, NCCL's buffers, kernels' workspaces and fragmentation. The margin allows "
            f"{size(_CONTEXT)} and {_FRAGMENTATION:.0%} of the peak for them. Nor are evaluation and saving counted."
        )

    def _changes(self) -> list[str]:
        if self.fits is not False:
            return []
        if not self.changes:
            return ["None of the changes that fit tries would make it fit, alone or together."]
        lines = [f"{'IT WOULD FIT WITH':54}{'PEAK':>13}{'NEEDED':>13}"]
        for change in self.changes:
            *others, last = [f"{'and ' * bool(at)}{words}" for at, words in enumerate(change.changes)]
            lines += [*others, f"{last:54}{size(change.peak):>13}{size(change.needed):>13}"]
        return lines
