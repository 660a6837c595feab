"""deepspeed --num_accelerators 2 examples/deepspeed_loop.py"""

import deepspeed
from torch.utils.data import DataLoader, DistributedSampler
from toy import make_data, make_model

import ds_lowrank  # noqa: F401

model = make_model()
engine, optimizer, _, _ = deepspeed.initialize(
    model=model, model_parameters=model.parameters(), config="configs/zero2.json"
)
data = make_data()
for batch in DataLoader(data, batch_size=8, sampler=DistributedSampler(data)):
    loss = engine(**{key: value.to(engine.device) for key, value in batch.items()}).loss
    engine.backward(loss)
    engine.step()
print(f"loss {loss.item():.3f}, {optimizer.stats.saving:.0f}× fewer bytes")
