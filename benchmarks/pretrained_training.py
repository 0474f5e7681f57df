"""Fine-tunes a pretrained language model for three steps. Arguments: the model, its attention, and optionally `bug`."""

import sys

import torch
from transformers import AutoModelForCausalLM

name, attention, *changes = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(name, attn_implementation=attention, attn_pdrop=0.0).train()
if "bug" in changes:
    model.transformer.h[3].ln_2.eps = 1e-6
optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
for tokens in torch.randint(model.config.vocab_size, (3, 2, 64), generator=torch.Generator().manual_seed(0)):
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
