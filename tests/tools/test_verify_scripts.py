"""`verify` flags every script with a fault and says where, and flags no right one. The first of each list run in CI."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.long

SCRIPTS = Path(__file__).with_name("user_scripts")
CONFIGS = {
    "v1": "fsdp_version: 1",
    "v2": "fsdp_version: 2",
    "sharded-files": "fsdp_state_dict_type: SHARDED_STATE_DICT",
    "recomputes": "fsdp_activation_checkpointing: true",
}
DEFAULTS = ["fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP", "fsdp_state_dict_type: FULL_STATE_DICT"]
DEFAULTS += ["fsdp_cpu_ram_efficient_loading: false", "fsdp_use_orig_params: true"]

RIGHT = [
    "loop fsdp1 llama bf16 dropout clips evaluates saves-whole",
    "loop fsdp2 meta accumulates saves-sharded",
    "loop fsdp1 unseeded summed-norm spawns",
    "accelerated v2 llama lora dropout recomputes clips",
    "trainer v1 bert bf16 dropout saves evaluates",
    "loop fsdp1",
    "loop fsdp2 sgd",
    "loop fsdp2 bf16 dropout clips evaluates",
    "loop fsdp2 llama tied bf16 generates",
    "loop fsdp1 llama generates samples",
    "loop fsdp1 llama tied sync saves-pretrained",
    "loop fsdp2 t5 dropout generates saves-pretrained",
    "loop fsdp1 flat accumulates clips saves-sharded",
    "loop fsdp1 batch-norm saves-whole",
    "loop fsdp1 fp16 sgd",
    "loop fsdp1 bf16-weights sgd",
    "loop fsdp1 offload",
    "loop fsdp2 offload clips",
    "loop fsdp2 checkpointing dropout unseeded",
    "loop fsdp2 summed-norm --ranks=3",
    "loop fsdp1 unused clips-by-torch --ranks=3",
    "loop fsdp2 skips",
    "loop fsdp2 decay-by-ndim --steps=6",
    "loop fsdp2 moe bf16",
    "loop fsdp1 bert bf16 dropout --stock",
    "accelerated v1 llama bf16 accumulates clips saves",
    "accelerated v2 bert bf16 dropout sharded-files",
    "accelerated v1 evaluates-before-step",
    "trainer own-fsdp llama bf16 warmup saves",
    "trainer v2 llama dropout checkpointing accumulates sharded-files saves",
    "trainer v1 llama lora bf16-weights bf16 saves",
    "trainer v2 llama bf16-weights bf16",
    "trainer v2 t5 dropout accumulates evaluates",
    "trainer v2 moe",
    "trainer v2 llama smoothing fp16",
    "trainer v1 llama tied compiles saves --ranks=3",
]
# A script, with `off=ID` for a patch that is turned off, and what the report must say. `@text` is that text's line.
FAULTY = {
    "loop fsdp2 shard-norm": r"step 1, in \d+ of \d+ gradients.*between @scaler.scale and @scaler.step",
    "loop fsdp1 evaluates-alone": r"hangs.*rank 0: loop.*rank 1: loop.*not the same on all ranks: @model.eval\(\)\(",
    "loop fsdp2 saves-as-it-is": r"saved tensors.*out/model.pt: \S+ has the shape",
    "loop fsdp1 unused off=unused-parameters-fsdp1": r"step 1, in \d of \d+ weights: spare\.",
    "trainer v1 llama sharded-files off=resume-optimizer,checkpoint-optimizer": r"resumed.*optimizer's state",
    "loop fsdp1 shard-norm": r"step 1, in \d+ of \d+ gradients.*between @scaler.scale and @scaler.step",
    "loop fsdp1 shard-norm bf16 dropout llama": r"gradients.*between @scaler.scale and @scaler.step",
    "loop fsdp2 centres": r"step 1, in \d+ of \d+ gradients.*between @scaler.scale and @scaler.step",
    "loop fsdp1 penalty": r"step 1, in 2 of 2 losses.*@scaler.scale",
    "loop fsdp2 no-root sgd": r"step 1, in 3 of 15 gradients: (head|embedding)\S+ differs between ranks",
    "loop fsdp1 ignores-head": r"step 1, in 2 of 15 gradients: head\S+ differs between ranks",
    "loop fsdp2 accumulates never-syncs": r"step 1, in 15 of 15 gradients.*is missing.*@scaler.scale",
    "loop fsdp2 early-optimizer": r"step 1, in 15 of 15 gradients.*is missing.*@scaler.step",
    "loop fsdp1 flat early-optimizer": r"step 1, in 15 of 15 gradients.*is missing.*@scaler.step",
    "loop fsdp1 decay-by-ndim off=parameter-groups": (
        r"after step 1, in 6 of 15 weights: \S+\.weight .*optimizer that steps at @scaler.step"
    ),
    "loop fsdp1 adafactor off=whole-matrix-optimizers": (
        r"after step 1, in \d+ of 15 weights.*optimizer that steps at @scaler.step"
    ),
    "loop fsdp2 loads-on-rank-0": r"before step 1, in 1 of 15 weights: head.weight",
    "loop fsdp1 no-shard unseeded off=replicas-start-apart": r"before step 1.*differs between ranks",
    "loop fsdp1 saves-alone": r"hangs.*rank 0: @state = model.state_dict",
    "loop fsdp2 evaluates-alone": r"hangs.*not the same on all ranks: @model.eval\(\)\(",
    "loop fsdp1 clips-by-torch off=clip-grad-norm": r"gradients.*between @scaler.scale and @scaler.step",
    "loop fsdp2 skips off=skipped-units": r"hangs.*blocks.1.*rank 1: common.py|hangs.*rank 0: common.py",
    "loop fsdp1 skips off=skipped-units-fsdp1": r"hangs.*blocks.1",
    "loop fsdp1 llama generates off=sharded-generate,call-a-part": r"crashes after step 2.*@model.eval\(\).generate",
    "loop fsdp1 llama saves-pretrained off=save-pretrained": r"saved tensors: out: |@model.save_pretrained",
    "loop fsdp1 llama tied sync off=tied-meta-init,ties-from-rank-zero": r"@return FSDP",
    "accelerated v2 llama dropout recomputes off=checkpointing-dropout": r"gradients: model.*@accelerator.backward",
    "accelerated v1 llama lora clips off=clip-grad-norm": r"gradients.*between @accelerator.backward",
    "accelerated v1 evaluates-before-step off=stale-after-eval,stale-after-step": r"step 2.*losses.*@accelerator.back",
    "accelerated v2 saves-alone": r"hangs.*rank 0: @accelerator.save_model",
    "trainer v1 t5 off=loss-times-ranks": r"step 1, in 2 of 2 losses",
    "trainer v2 moe off=router-loss-times-ranks": r"step 1, in 2 of 2 losses",
    "trainer v2 llama smoothing off=label-smoothing": r"step 1, in 2 of 2 losses",
    "trainer v2 llama sharded-files saves off=trainer-save-model": r"saved tensors: out/final: \S+ is missing",
    "trainer v1 llama lora off=resume-weights,checkpoint-weights,load-whole-weights": r"resumed from its checkpoint",
    "trainer v1 llama adafactor off=whole-matrix-optimizers": r"after step 1, in \d+ of 21 weights.*optimizer",
}


@pytest.fixture
def verify_line(verify, tmp_path, monkeypatch):
    def run(line):
        name, *words = line.split()
        options = [word for word in words if word.startswith("--")]
        if chosen := [CONFIGS[word] for word in words if word in CONFIGS]:
            fields = "".join(f"\n  {field}" for field in [*DEFAULTS, *chosen])
            (tmp_path / "fsdp.yaml").write_text(f"distributed_type: FSDP\nfsdp_config:{fields}")
            options += ["--config", "fsdp.yaml"]
        monkeypatch.setenv("FSDP_COMPAT_DISABLE", "".join(re.findall(r"off=(\S+)", line)))
        report = verify(*options, SCRIPTS / f"{name}.py", *words)
        assert not (tmp_path / "out").exists()
        return report

    return run


def with_lines(pattern, script):
    lines = (SCRIPTS / f"{script}.py").read_text().splitlines()

    def line_of(found):
        return f"{script}.py:{next(at for at, line in enumerate(lines, 1) if re.search(found[1], line))}"

    return re.sub(r"@((?:[\w.]*\w|\\[()]| = |(?<=return) )+)", line_of, pattern)


@pytest.mark.parametrize("script", RIGHT)
def test_a_right_script_is_not_flagged(verify_line, script):
    report = verify_line(script)
    assert report.status == 0
    assert any("resume" in part for part in report.compared) != script.startswith("loop")


@pytest.mark.parametrize("script", FAULTY)
def test_a_fault_is_flagged_and_placed(verify_line, script):
    report = verify_line(script)
    assert report.status == 1
    assert re.search(with_lines(FAULTY[script], script.split()[0]), " ".join(str(report).split()))
    assert len(str(report).splitlines()) <= 24


def test_a_script_that_hangs_unsharded_too_is_not_blamed_on_fsdp(verify_line):
    report = verify_line("loop fsdp2 fewer-batches")
    assert (report.status, len(report.places)) == (2, 2)
    assert "fails unsharded too" in report.reason


def test_stock_names_the_one_patch_that_the_script_needs(verify_line):
    report = verify_line("loop fsdp1 clips-by-torch --stock")
    assert (report.status, report.fixed_by) == (1, ["clip-grad-norm"])


def test_stock_names_no_patch_for_a_fault_of_the_scripts_own(verify_line):
    report = verify_line("loop fsdp2 shard-norm --stock")
    assert (report.status, report.fixed_by) == (1, [])


def test_a_trainable_tensor_that_never_moves_is_named(verify_line):
    report = verify_line("loop fsdp2 unused")
    assert report.status == 0
    assert report.warnings == ["Trainable, and never moved: spare.weight, spare.bias"]


@pytest.mark.stacks("v4.44")
def test_on_older_libraries(verify_line):
    assert verify_line("trainer own-fsdp llama dropout saves").status == 0
    assert verify_line("loop fsdp1 shard-norm").kind == "gradient"
