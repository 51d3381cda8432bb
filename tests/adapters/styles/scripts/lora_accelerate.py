"""Low-rank adapters on a frozen language model, in a loop under Accelerate with accumulation."""

import json

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)


class LowRank(nn.Module):
    def __init__(self, base, rank=4):
        super().__init__()
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        self.base = base
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + 4 * self.up(self.down(x))


sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=20, initializer_range=0.2, **sizes)).requires_grad_(False)
attention = model.model.layers[0].self_attn
attention.q_proj, attention.v_proj = LowRank(attention.q_proj), LowRank(attention.v_proj)
rows = [{"input_ids": ids, "labels": ids} for ids in (torch.arange(6) + torch.randint(4, (68, 1)))]
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-2)
accelerator = Accelerator(gradient_accumulation_steps=2, cpu=True)
model, optimizer, loader, held_out = accelerator.prepare(
    model, optimizer, DataLoader(rows[:58], 4, shuffle=True), DataLoader(rows[58:], 4)
)

truth = {mode: {"loss": [], "batch_size": []} for mode in ("train", "eval")}
total = samples = 0
for _ in range(3):
    model.train()
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            total, samples = total + loss.item() / 2, samples + len(batch["labels"])
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
                truth["train"]["loss"].append(total)
                truth["train"]["batch_size"].append(samples)
                total = samples = 0
            optimizer.step()
            optimizer.zero_grad()
    model.eval()
    for batch in held_out:
        with torch.no_grad():
            truth["eval"]["loss"].append(model(**batch).loss.item())
        truth["eval"]["batch_size"].append(len(batch["labels"]))

model.generate(torch.tensor([[0, 1]]), min_new_tokens=4, max_new_tokens=4, do_sample=False, pad_token_id=0)
print(json.dumps({**truth, "predict": {"batch_size": [1] * 4}}))
