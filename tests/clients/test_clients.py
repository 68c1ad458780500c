"""A pretrained embedding model is fine-tuned with an evaluator, killed, resumed and saved."""

import os
import signal
import subprocess
import sys

import pytest
import transformers as tf

from fsdp_compat import rig
from fsdp_compat.rig.launcher import Job
from fsdp_compat.scenarios import jobs

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LEFT = ["A cat sleeps.", "It rains today.", "He plays the piano.", "The shop is closed."] * 2
RIGHT = ["A kitten naps.", "The sun shines.", "She makes music.", "Prices rose.", *LEFT[1:5]]
SCORES = [0.2, 0.9, 0.1, 0.8, 0.5, 0.6, 0.7, 0.4]
COMPARE = """
import sys
from sentence_transformers import SentenceTransformer
got, want, start = (SentenceTransformer(name).encode(["A dog barks.", "It rains."]) for name in sys.argv[1:])
assert "fsdp_compat" not in sys.modules
print(abs(got - want).max(), abs(start - want).max())
"""


class Kill(tf.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3:
            os.kill(os.getpid(), signal.SIGKILL)


def finetune(fsdp, stage):
    import datasets
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import evaluation, losses

    jobs.launch(fsdp) if fsdp else os.environ.pop("LOCAL_RANK")
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model, name = st.SentenceTransformer(MODEL, config_kwargs=still), f"fsdp{fsdp}"
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2 // rig.world(), "label_names": None}
    options |= {
        "learning_rate": 1e-4,
        "save_strategy": "steps",
        "save_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 1,
    }
    trainer = st.SentenceTransformerTrainer(
        model,
        st.SentenceTransformerTrainingArguments(**jobs.arguments(4, name, **options)),
        datasets.Dataset.from_dict({"left": LEFT, "right": RIGHT, "score": SCORES}),
        loss=losses.CosineSimilarityLoss(model),
        evaluator=evaluation.EmbeddingSimilarityEvaluator(LEFT, RIGHT, SCORES),
        callbacks=[Kill] * (stage == "killed"),
    )
    trainer.train(resume_from_checkpoint=stage == "resumed" or None)
    trainer.save_model(str(rig.scratch() / f"{name}-final"))


@pytest.mark.long
@pytest.mark.stacks("clients")
@pytest.mark.parametrize("fsdp", [1, 2])
def test_minilm_is_killed_and_resumed(launcher, on_ranks, tmp_path, fsdp):
    on_ranks(finetune, 0, "straight", ranks=1, scratch=str(tmp_path), env={"FSDP_COMPAT_DISABLE": "all"})
    assert not launcher.run(Job(finetune, (fsdp, "killed"), scratch=str(tmp_path))).right
    assert (tmp_path / f"fsdp{fsdp}" / "checkpoint-2").is_dir()
    on_ranks(finetune, fsdp, "resumed", scratch=str(tmp_path))
    folders = [tmp_path / f"fsdp{fsdp}-final", tmp_path / "fsdp0-final", MODEL]
    gap, moved = map(float, subprocess.check_output([sys.executable, "-c", COMPARE, *folders], text=True).split())
    print(f"off by {gap:.1e}; training moved the embeddings by {moved:.1e}")
    assert gap < 1e-4 < moved / 100
