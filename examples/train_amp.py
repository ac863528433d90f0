"""A plain loop with torch's own GradScaler, autocast and scheduler. Start it once for each peer.

python examples/train_amp.py
python examples/train_amp.py --peers ADDRESS
"""

import torch
from torch import nn

import zswarm

import flags
from corpora import fashion_mnist, scaled

args = flags.parser(__doc__, steps=1000, images=True).parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10)).to(device)
adam = torch.optim.AdamW(model.parameters(), lr=3e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(adam, T_max=args.steps)
scaler = torch.amp.GradScaler(device)

with flags.join(args) as swarm:
    data = torch.utils.data.TensorDataset(*fashion_mnist(args.data, "train"))
    opt = zswarm.Optimizer(
        swarm,
        adam,
        run_id="amp",
        target_batch_size=128,
        max_steps=args.steps,
        model=model,
        scheduler=scheduler,  # zswarm steps it, once a global step
        max_grad_norm=1.0,
        min_group_size=args.min_peers,
    )
    for images, labels in zswarm.DataLoader(opt, data, batch_size=32, epochs=None):
        images, labels = scaled(images.to(device)), labels.to(device)
        opt.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = nn.functional.cross_entropy(model(images), labels)
        scaler.scale(loss).backward()
        scaler.step(opt)  # after an overflow, the loader hands this batch out again
        scaler.update()
        opt.report(loss=loss)

torch.save(model.state_dict(), args.output / "model.pt")
images, labels = fashion_mnist(args.data, "t10k")
right = model(scaled(images).to(device)).argmax(1).cpu() == labels
print(f"step {opt.local_epoch}: test accuracy {right.float().mean():.2%}")
