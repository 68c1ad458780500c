"""sentence-transformers' trainers on a tiny BERT, beside one process that takes the batches that the ranks took."""

import copy
import os
from typing import Any

import torch
import transformers as tf

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.ranks.agreement import from_every_rank
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import FSDP2_TRAINER

NEEDS = {"sentence-transformers": Range("6.0")} | FSDP2_TRAINER


def _base(kind: str) -> str:
    folder = str(rig.scratch() / f"base{rig.rank()}")
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "num_labels": 1}
    model = tf.BertForSequenceClassification if kind == "cross" else tf.BertModel
    model(tf.BertConfig(vocab_size=toys.VOCAB, **shape, **still)).save_pretrained(folder)
    toys.tokenizer().save_pretrained(folder)
    return folder


def _loss(kind: str, folder: str, lora: bool) -> Any:
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses

    model = (st.CrossEncoder if kind == "cross" else st.SentenceTransformer)(folder, device=str(rig.device()))
    if kind == "cached":
        model.append(st.sentence_transformer.modules.Normalize())  # accelerate takes it for the final norm
    torch.manual_seed(1)
    if lora:
        import peft

        model.add_adapter(peft.LoraConfig(r=4, target_modules=["query"], init_lora_weights=False))
    makers = {
        "cosine": losses.CosineSimilarityLoss,
        "cached": lambda model: losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=1),
        "softmax": lambda model: losses.SoftmaxLoss(model, 32, 3).to(rig.device()),
        "cross": st.cross_encoder.losses.BinaryCrossEntropyLoss,
    }
    return makers[kind](model)


def job(fsdp: int, kind: str, *flags: str) -> str:
    """Trains two steps with an evaluator, resumes for two more, and saves. Kinds: cosine, cached, softmax, cross."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    import datasets
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator

    folder, rows, seen = _base(kind), 2 * int(os.environ["WORLD_SIZE"]), []
    left, right = ([" ".join(f"w{i}" for i in row) for row in toys.tokens(rows, seed=s).tolist()] for s in (1, 2))
    labels = [row % 3 if kind == "softmax" else row / rows for row in range(rows)]
    data = datasets.Dataset.from_dict({"left": left, "right": right} | ({} if kind == "cached" else {"label": labels}))
    alone, first, second = (_loss(kind, folder, "lora" in flags) for _ in range(3))
    jobs.launch(fsdp, use_orig_params="flat" not in flags)
    name = "CrossEncoder" if kind == "cross" else "SentenceTransformer"

    class Trainer(getattr(st, f"{name}Trainer")):  # type: ignore[misc]
        def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            seen.append(self.collect_features(copy.deepcopy(inputs)))
            return super().compute_loss(model, inputs, *args, **kwargs)

    def train(loss: Any, steps: int, resume: bool) -> Any:
        evaluator = None if kind == "cross" else EmbeddingSimilarityEvaluator(left, right, labels)
        options = jobs.arguments(rows, max_steps=steps, save_strategy="steps", save_steps=2, eval_steps=2)
        options |= {"eval_strategy": "steps" if evaluator else "no", "label_names": None}
        args = getattr(st, f"{name}TrainingArguments")(**options)
        trainer = Trainer(model=loss.model, args=args, train_dataset=data, loss=loss, evaluator=evaluator)
        trainer.train(resume_from_checkpoint=resume or None)
        return trainer

    train(first, 2, resume=False)
    torch.distributed.barrier()
    if kind == "softmax":  # no checkpoint holds a loss's own weights, on one process either
        second.classifier.load_state_dict(first.classifier.state_dict())
    trainer = train(second, 4, resume=True)
    trainer.save_model(str(rig.scratch() / "final"))
    optimizer = torch.optim.AdamW([p for p in alone.parameters() if p.requires_grad], **reference.ADAM)
    for batches in zip(*from_every_rank(seen), strict=True):
        for batch in batches:
            (alone.train()(*batch) / rig.world()).backward()
        optimizer.step()
        optimizer.zero_grad()
    reference.expect_weights(trainer.model, alone.model)
    with jobs.alone():
        saved = getattr(st, name)(str(rig.scratch() / "final"), device=str(rig.device()))
    got, want = (
        m.predict([*zip(left, right, strict=True)]) if kind == "cross" else m.encode(left) for m in (saved, alone.model)
    )
    gap = abs(got - want).max()
    return rig.expect(gap < 1e-3, f"the saved model's outputs are off by {gap:.1e}")
