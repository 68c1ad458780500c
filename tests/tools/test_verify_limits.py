"""`verify` flags the jobs that docs/limits.md marks "No error", and passes each once it is put right.

The other such rows are in test_verify_{layouts,rounding,scripts,wrapping}.py and optimizers/test_left_to_verify.py.
"""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.long

SCRIPT = Path(__file__).with_name("user_scripts") / "limits.py"
LOSSES = r"in step 1, in 2 of 2 losses.*gradients differ too, most of all "
EDITS = r"the script edits block\.linear\.weight,"
SHARD = r"model\.pt: table\.weight has the shape \[8, 8\]"
# A job of the script's, with any options for `verify`, and what the report must say.
FAULTS = {
    # Wrapping
    "class_behind_own_unit": LOSSES + r".*block\.linear",
    "class_behind_own_checkpointing": LOSSES + r".*block\.linear",
    "class_behind_accelerates_checkpointing": LOSSES + r".*block\.linear",
    "root_edits_a_dict": LOSSES + r"table\.weight\.",
    "root_removes_a_key": LOSSES + r"\S+\.(weight|bias)",
    "teacher_tied_to_its_student": r"1 of 6 gradients: head\.weight",
    # Loading
    "buffers_drawn_apart": r"block\.phases differs between ranks",
    "unsaved_buffers_drawn_apart": r"1 of 2 losses.*buffer block\.phases on rank 1 differs",
    "frozen_replicas_drawn_apart": r"1 of 5 weights: table\.weight differs between ranks",
    "hooked_replicas_drawn_apart": r"5 of 5 weights: \S+ differs between ranks",
    "buffer_loaded_on_rank_0": r"1 of 2 losses.*buffer block\.phases on rank 1 differs",
    "emptied_before_the_plugin": r"1 of 2 losses.*buffer block\.phases on rank 1 differs",
    "rows_written_in_inference_mode": r"before step 1, in 1 of 5 weights: table\.weight",
    "rows_written_through_a_view": r"before step 1, in 1 of 5 weights: table\.weight",
    # Training
    "flat_step_count_after_a_resume": r"resumed from its checkpoint.*2 of 7 weights: gain\.",
    "ignored_weights_drawn_apart": r"head\.weight differs between ranks",
    "clipping_beside_an_ignored_head": r"gradients: head\.weight differs between ranks",
    "declared_fp32_weights": LOSSES + r".*angles",
    "average_that_16_bits_hold_still": r"1 of 6 weights: block\.level never changes",
    "cache_that_the_model_overwrites": r"in step 1, in 3 of 5 gradients:.*block\.linear\.weight",
    # Optimizers
    "norm_with_all_parameters_on_one_rank": r"after step 1, in 1 of 5 weights: table\.weight",
    "norm_inside_the_backward_pass": r"after step 1, in 2 of 5 weights: table\.weight",
    # Weights
    "first_edit_in_the_fourth_pass --steps=5": r"step 4.*" + EDITS,
    "edit_by_a_kernel_of_its_own": EDITS,
    "rows_renormalized_on_each_rank": r"1 of 5 weights: table\.weight.*the script edits table\.weight,",
    "data_assigned_in_forward": EDITS,
    "edit_of_a_weight_with_an_attribute": EDITS,
    "edit_of_a_weight_whose_module_keeps_a_copy": EDITS,
    "two_edits_in_bf16": EDITS,
    "slow_average_in_bf16": EDITS,
    "foreach_edit_after_an_evaluation": r"step 2.*the script edits table\.weight",
    "data_edit_after_a_pass_with_gradients": r"step 2.*the script edits table\.weight,",
    "copy_frozen_after_an_evaluation": r"1 of 5 weights: table\.weight",
    "copy_edited_before_a_reshard": r"1 of 5 weights: table\.weight.*the script edits table\.weight",
    "copy_edited_after_a_pass_with_gradients --steps=5": r"step 4.*the script edits table\.weight,",
    # Checkpoints
    "unwrapped_state_with_a_frozen_root": r"model\.pt: table\.weight has the shape \[82\]",
    "lone_save_of_a_small_part": r"model\.pt: head\.weight has the shape \[2, 8\]",
    "lone_save_in_a_thread": SHARD,
    "lone_save_through_a_buffer": SHARD,
    "lone_save_with_pickle": r"model\.pkl: table\.weight has the shape \[8, 8\]",
    "lone_save_after_the_group_has_gone": SHARD,
    "lone_save_of_an_earlier_copy": r"model\.pt: \S*table\.weight has the shape \[82\]",
    "lone_save_beside_each_ranks_optimizer": SHARD,
}
OLDER = {"root_edits_a_dict": pytest.mark.stacks("v4.57")}  # the newest torch leaves the root's dict as it is
JOBS = [pytest.param(job, marks=OLDER.get(job, ())) for job in FAULTS]


@pytest.fixture
def report_on(verify):
    def run(job, *words):
        name, *options = job.split()
        return verify(*options, SCRIPT, name, *words)

    return run


@pytest.mark.parametrize("job", JOBS)
def test_the_fault_is_flagged_and_named(report_on, job):
    report = report_on(job)
    assert report.verdict == "different" and re.search(FAULTS[job], " ".join(str(report).split()))


@pytest.mark.parametrize("job", JOBS)
def test_the_cured_job_is_not_flagged(report_on, job):
    assert report_on(job, "cured").verdict == "same"


@pytest.mark.parametrize("job", ["reaches_into_its_own_unit", "counts_its_blocks", "keeps_a_setting_on_its_own_unit"])
def test_a_model_that_knows_of_its_wrappers_is_not_flagged(report_on, job):
    report = report_on(job)
    assert report.verdict == "same"
    assert any("own wrappers" in gap for gap in report.not_checked) == (job == "reaches_into_its_own_unit")
