"""Greedy text from SmolLM2 on Octile: `python examples/in_transformers.py`. It downloads 270 MB once."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from octile.compat.transformers import register

register()

name, device = "HuggingFaceTB/SmolLM2-135M-Instruct", "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="octile", dtype=torch.float32).to(device)
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")

prompts = tokenizer(["The capital of France is", "Water boils"], padding=True, return_tensors="pt").to(device)
tokens = model.generate(**prompts, max_new_tokens=10, do_sample=False)
print(*tokenizer.batch_decode(tokens, skip_special_tokens=True), sep="\n")
