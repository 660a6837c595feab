"""deepspeed --num_accelerators 2 examples/deepspeed_loop.py"""

import deepspeed
from toy import make_data, make_model

import ds_lowrank  # noqa: F401

model = make_model()
engine, optimizer, loader, _ = deepspeed.initialize(
    model=model, model_parameters=model.parameters(), training_data=make_data(), config="configs/zero2.json"
)
for batch in loader:
    loss = engine(**{key: value.to(engine.device) for key, value in batch.items()}).loss
    engine.backward(loss)
    engine.step()
print(f"loss {loss.item():.3f}, {optimizer.stats.saving:.0f}× fewer bytes")
