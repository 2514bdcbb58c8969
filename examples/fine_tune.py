"""Fine-tune SmolLM2 with LoRA for a few steps on Octile: `python examples/fine_tune.py`.

It needs `pip install peft`, and downloads 270 MB once.
"""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from octile.compat.transformers import register

register()

NAME, DEVICE = "HuggingFaceTB/SmolLM2-135M-Instruct", "cuda" if torch.cuda.is_available() else "cpu"
TEXTS = ["The ferry to Orrin leaves from pier nine at dawn.", "Orrin's lighthouse is green."]


def fine_tune(attention="octile", steps=5):
    """Return each step's loss."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(NAME, attn_implementation=attention, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "k_proj", "v_proj"])).to(DEVICE).train()
    batch = AutoTokenizer.from_pretrained(NAME, padding_side="right")(TEXTS, padding=True, return_tensors="pt").to(
        DEVICE
    )
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=2e-3)
    losses = []
    for _ in range(steps):
        loss = model(**batch, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    print("losses:", *(f"{loss:.3f}" for loss in fine_tune()))
