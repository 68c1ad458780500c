"""`verify` on models that `from_pretrained` shards, also with replicas and with tensor or expert parallelism."""

from pathlib import Path

import pytest

from fsdp_compat.scenarios import layouts

pytestmark = pytest.mark.long
SCRIPT = Path(__file__).with_name("user_scripts") / "loaded_sharded.py"
CONFIG = """
distributed_type: FSDP
fsdp_config: {fsdp_version: 2, fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP, fsdp_cpu_ram_efficient_loading: false}
parallelism_config: {parallelism_config_dp_shard_size: 2, parallelism_config_tp_size: 2}
"""


@pytest.fixture
def verdict(verify, tmp_path):
    def run(words, *options):
        layouts.base_model("fsdp", *words.split()).save_pretrained(tmp_path / "base")
        ranks = 4 if {"tensors", "replicas"} & set(words.split()) else 2
        return verify(f"--ranks={ranks}", "--steps=2", *options, SCRIPT, *words.split())

    return run


@pytest.mark.parametrize("words", ["experts mixture", "tensors mixture", "tensors lora"])
def test_a_right_job_is_the_same_and_resumes(verdict, words):
    report = verdict(words)
    assert report.verdict == "same" and "a resume after step 1" in report.compared


def test_a_right_loop_on_replicas_is_the_same(verdict):
    assert verdict("replicas own-loop").verdict == "same"


def test_an_adapter_that_nothing_averages_is_named(verdict):
    report = verdict("lora own-loop")
    assert report.verdict == "different" and "lora_B" in report.differences[0].name


@pytest.mark.stacks("v4.57")
def test_tensor_parallelism_from_a_config_file_gets_a_verdict(verdict, tmp_path):
    (tmp_path / "fsdp.yaml").write_text(CONFIG)
    assert verdict("launched tensors", "--config=fsdp.yaml").verdict == "same"


@pytest.fixture
def launched(verdict, tmp_path):
    (tmp_path / "fsdp.yaml").write_text(CONFIG)
    return lambda words: verdict(f"launched tensors {words}", "--config=fsdp.yaml", "--no-resume")


@pytest.mark.stacks("v4.57")
def test_an_adapter_that_is_sized_for_a_part_of_its_layer_is_named(launched):
    report = launched("accelerated lora")
    assert report.verdict == "different" and "q_proj.lora_B" in report.differences[0].name


@pytest.mark.stacks("v4.57")
def test_a_loss_that_is_multiplied_by_the_tensor_ranks_too_is_flagged(launched):
    report = launched("scales-loss")
    assert (report.verdict, report.kind) == ("different", "loss")
    assert report.differences[0].error == pytest.approx(1, abs=1e-3)


@pytest.mark.stacks("v4.57")
def test_one_batch_that_is_dealt_to_all_ranks_draws_a_warning(launched):
    """The unsharded run deals the batches in the same way, so the runs agree."""
    assert launched("accelerated iterable").warnings == ["All ranks train on the same batches."]
    assert launched("accelerated").warnings == []
