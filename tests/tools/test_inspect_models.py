"""`inspect` and `export` on other architectures, kinds of adapter and pretrained models."""

from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download

from fsdp_compat.scenarios import toys
from fsdp_compat.tools.commands.sweep import ARCHITECTURES
from fsdp_compat.tools.inspection.exporting import export
from fsdp_compat.tools.inspection.inspecting import inspect
from fsdp_compat.tools.sweep.zoo import Architecture

pytestmark = [pytest.mark.long, pytest.mark.stacks("latest", "v4.57", "v4.44")]
PRETRAINED = """
    HuggingFaceTB/SmolLM2-135M-Instruct distilbert/distilgpt2 google-t5/t5-small google/flan-t5-small
    sentence-transformers/all-MiniLM-L6-v2 google-bert/bert-base-uncased
""".split()  # noqa: SIM905
ADAPTERS = {
    "dora": ("LoraConfig", {"use_dora": True}),
    "head": ("LoraConfig", {"modules_to_save": ["lm_head"]}),
    "ia3": ("IA3Config", {}),
    "prompt": ("PromptTuningConfig", {"num_virtual_tokens": 3}),
    "prefix": ("PrefixTuningConfig", {"num_virtual_tokens": 3}),
}


def sound(path, model=None):
    report = inspect(path, model)
    assert report.status == 0, report
    return report


@pytest.mark.parametrize("name", PRETRAINED)
def test_a_pretrained_model_is_sound(name):
    folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    assert sound(Path(folder)).loads.answer


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_is_sound_under_both_its_namings(name, tmp_path):
    """save_pretrained renames and splits the tensors of some models, and a checkpoint has them as they run."""
    try:
        architecture = Architecture(name)
        model, batch = architecture.build().eval(), architecture.batch(0)
        loss = model(**batch).loss
        model.save_pretrained(tmp_path / "saved")
        assert torch.allclose(type(model).from_pretrained(tmp_path / "saved")(**batch).loss, loss)
    except Exception as error:
        pytest.skip(f"this transformers cannot run it, or reload its own save of it: {error}")
    torch.save(model.state_dict(), tmp_path / "state.pt")
    for path in (tmp_path / "saved", tmp_path / "state.pt"):
        assert not sound(path, str(tmp_path / "saved")).notes
        export(path, out := path.with_suffix(".out"), str(tmp_path / "saved"))
        assert torch.allclose(type(model).from_pretrained(out).eval()(**batch).loss, loss)


@pytest.mark.parametrize(("name", "adapter"), [*((name, "default") for name in ADAPTERS), ("head", "mine")])
def test_an_adapter_is_exported_from_a_whole_peft_model(name, adapter, tmp_path):
    import peft

    kind, options = ADAPTERS[name]
    model = peft.get_peft_model(toys.llama(), getattr(peft, kind)(task_type="CAUSAL_LM", **options), adapter).eval()
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "saved")
    saved = next((tmp_path / "saved").rglob("adapter_config.json")).parent
    model.config.save_pretrained(saved)
    torch.save(model.state_dict(), tmp_path / "state.pt")
    sound(saved)
    export(tmp_path / "state.pt", tmp_path / "out", str(saved))
    loaded = peft.PeftModel.from_pretrained(toys.llama(), tmp_path / "out")
    assert torch.equal(loaded(toys.tokens(2)).logits, model(toys.tokens(2)).logits)
