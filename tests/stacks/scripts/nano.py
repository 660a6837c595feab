"""The shape of nanoGPT's script: a fused AdamW that is made and loaded first, then compile, then DDP. Rank 0 saves."""

import common
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import GPT2Config, GPT2LMHeadModel

args, rank = common.arguments(), dist.get_rank()
torch.manual_seed(0)
no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
config = GPT2Config(vocab_size=256, n_positions=32, n_embd=128, n_layer=2, n_head=4, use_cache=False, **no_dropout)
raw = GPT2LMHeadModel(config)
matrices, vectors = ([p for p in raw.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
optimizer = torch.optim.AdamW(groups, lr=common.RATE, betas=(0.9, 0.95), fused=True)
scaler, first = torch.amp.GradScaler("cpu", init_scale=256.0), 1
if args.resume:
    saved = torch.load(args.resume / "ckpt.pt")
    raw.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first = common.SAVED_AT + 1
model = DistributedDataParallel(torch.compile(raw, backend=args.variant))

data = common.windows(common.STEPS * 16).view(common.STEPS, dist.get_world_size(), 2, -1, 32)
for step in range(first, common.STEPS + 1):
    for group in optimizer.param_groups:
        group["lr"] = common.RATE * min(1, step / 3)
    for index, tokens in enumerate(data[step - 1, rank]):
        model.require_backward_grad_sync = index == 1
        logits = model(tokens[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        scaler.scale(loss / 2).backward()
    scaler.unscale_(optimizer)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)
    common.record(args.folder, step, loss.item(), norm.item())
    if step == common.SAVED_AT and rank == 0:
        torch.save({"model": raw.state_dict(), "optimizer": optimizer.state_dict()}, args.folder / "ckpt.pt")
