"""An optimizer that needs a parameter's shape or norm trains, saves and resumes as on one process."""

from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios.case import FSDP2_ACCELERATE, Case
from fsdp_compat.scenarios.optimizing import job

OFF, MAIN = "wrong: .*the update is off", ("latest", "v4.57")
IN_PLACE = f"{OFF}|in-place operations that require placement"
ADAFACTOR, MUON, BNB = {"torch": Range("2.5")}, {"torch": Range("2.9")}, {"bitsandbytes": Range()}
GATHERS_STATE = {"torch": Range("2.2")}  # torch 2.1 gathers optimizer state in a way that gloo cannot
CASES = [
    Case(job, (1, "adafactor", "late"), fails_with=OFF, proven_on=(*MAIN, "oldest"), ranks=3),
    Case(job, (1, "adafactor", "flat", "sharded", "resume"), fails_with=OFF, proven_on=MAIN),
    Case(
        job,
        (1, "adafactor", "raw", "late", "resume"),
        fails_with=f"{OFF}|different values for RMS",
        proven_on=MAIN,
        needs=GATHERS_STATE,
    ),
    Case(job, (1, "torch-adafactor", "resume"), fails_with=OFF, proven_on=MAIN, needs=ADAFACTOR),
    Case(job, (1, "own-lamb", "late", "resume"), fails_with=OFF, proven_on=(*MAIN, "oldest")),
    Case(job, (2, "own-numbers", "resume"), fails_with=OFF, proven_on=MAIN, needs=FSDP2_ACCELERATE, ranks=3),
    Case(job, (2, "own-in-place", "sharded", "resume"), fails_with=IN_PLACE, proven_on=MAIN, needs=FSDP2_ACCELERATE),
    Case(job, (1, "muon", "late", "resume"), fails_with="only supports 2D", proven_on=("latest",), needs=MUON),
    Case(job, (1, "bnb-lamb", "resume"), fails_with="Boolean value", proven_on=("clients",), needs=BNB),
    Case(job, (2, "adafactor", "resume"), fails_with="got mixed", proven_on=MAIN, needs=FSDP2_ACCELERATE, ranks=3),
    Case(
        job,
        (2, "torch-adafactor", "sharded", "resume"),
        fails_with=f"{IN_PLACE}|got mixed",
        proven_on=MAIN,
        needs=FSDP2_ACCELERATE,
    ),
]
