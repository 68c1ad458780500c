"""Models and data for the scripts beside it. Each script takes its habits and mistakes as words."""

import sys

import torch
import transformers as tf
from torch import nn

has = set(sys.argv[1:]).__contains__
VOCAB = 96
SIZES = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 64}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(12) if has("batch-norm") else nn.LayerNorm(32)
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)
        self.dropout = nn.Dropout(0.1 * has("dropout"))

    def forward(self, hidden):
        return hidden + self.dropout(self.down(self.up(self.norm(hidden)).relu()))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(VOCAB, 32), nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(32, VOCAB)
        if has("unused"):
            self.spare = nn.Linear(32, 8)

    def forward(self, input_ids, labels):
        hidden = self.embedding(input_ids)
        for number, block in enumerate(self.blocks):
            if not (has("skips") and number == 1 and torch.distributed.get_rank() == 1):
                hidden = block(hidden)
        logits = self.head(hidden)
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten()), "logits": logits}


def build():
    dropout = 0.1 * has("dropout")
    if has("llama"):
        config = tf.LlamaConfig(**SIZES, attention_dropout=dropout, tie_word_embeddings=has("tied"))
        model = tf.LlamaForCausalLM(config)
    elif has("moe"):
        config = tf.MixtralConfig(**SIZES, num_key_value_heads=4, num_local_experts=4, output_router_logits=True)
        config.router_aux_loss_coef = 0.5
        model = tf.MixtralForCausalLM(config)
    elif has("bert"):
        model = tf.BertForMaskedLM(tf.BertConfig(**SIZES, hidden_dropout_prob=dropout))
    elif has("t5"):
        sizes = {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 2, "num_heads": 4}
        config = tf.T5Config(vocab_size=VOCAB, **sizes, dropout_rate=dropout, decoder_start_token_id=0)
        model = tf.T5ForConditionalGeneration(config)
    else:
        model = Net()
    model = model.bfloat16() if has("bf16-weights") else model
    if has("lora"):
        import peft

        options = {"target_modules": ["q_proj", "v_proj"], "lora_dropout": dropout, "task_type": "CAUSAL_LM"}
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, **options))
    return model


def block_classes(model):
    names = ("Block", "DecoderLayer", "BertLayer")
    return {type(module) for module in model.modules() if type(module).__name__.endswith(names)}


def rows(count=64):
    tokens = torch.randint(3, VOCAB, (count, 12), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in tokens]
