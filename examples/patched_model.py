"""Generates text with a transformers model whose rotary embedding runs on tvm_rope.

python examples/patched_model.py [model name or folder]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tvm_rope

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)

before = model.generate(**prompt, max_new_tokens=20, do_sample=False)
tvm_rope.hf.patch(model)
after = model.generate(**prompt, max_new_tokens=20, do_sample=False)

print(tokenizer.decode(after[0], skip_special_tokens=True))
print("Same tokens as before patching:", torch.equal(before, after))
