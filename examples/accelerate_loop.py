"""torchrun --nproc-per-node 2 -m lowrank_tools run examples/accelerate_loop.py

A stock Accelerate script that knows nothing of lowrank: `lowrank run` switches it on, with either plugin or none.
"""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from toy import make_data, make_model

accelerator, model = Accelerator(cpu=not torch.cuda.is_available()), make_model()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(make_data(), batch_size=8))
for batch in loader:
    loss = model(**batch).loss
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
print(f"loss {loss.item():.3f}, trained by {type(optimizer.optimizer).__name__}")
