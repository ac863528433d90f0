"""A plain loop with torch's own GradScaler, autocast and scheduler. Start it once for each peer.

python examples/train_amp.py
python examples/train_amp.py --peers ADDRESS
"""

import torch
from torch import nn

import zswarm

import flags
from corpora import endless_batches, fashion_mnist, scaled

args = flags.parser(__doc__, steps=1000, images=True).parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10)).to(device)
adam = torch.optim.AdamW(model.parameters(), lr=3e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(adam, T_max=args.steps)
scaler = torch.amp.GradScaler(device)

with flags.join(args) as swarm:
    torch.manual_seed(swarm.seed)  # so that peers draw different batches
    batches = endless_batches(*fashion_mnist(args.data, "train"), size=32)
    opt = zswarm.Optimizer(
        swarm,
        adam,
        run_id="amp",
        target_batch_size=128,
        model=model,
        scheduler=scheduler,  # zswarm steps it, once a global step
        max_grad_norm=1.0,
        min_group_size=args.min_peers,
    )
    while opt.local_epoch < args.steps:
        images, labels = (tensor.to(device) for tensor in next(batches))
        opt.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = nn.functional.cross_entropy(model(images), labels)
        scaler.scale(loss).backward()
        scaler.step(opt, batch_size=len(images))  # an overflow skips only this batch
        scaler.update()
        opt.report(loss=loss)

torch.save(model.state_dict(), args.output / "model.pt")
images, labels = fashion_mnist(args.data, "t10k")
right = model(scaled(images).to(device)).argmax(1).cpu() == labels
print(f"step {opt.local_epoch}: test accuracy {right.float().mean():.2%}")
