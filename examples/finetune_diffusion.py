"""accelerate and diffusers teach a small U-Net to draw clothes, in bf16 and with accumulation.

Each torchrun job is one peer. Start the first without --peers.

torchrun --standalone --nproc-per-node 2 examples/finetune_diffusion.py --peers ADDRESS

Half of the batches go without their labels, as classifier-free guidance needs. On those the class
embedding gets no gradient. --model starts from an earlier run's --output, not from random weights.
"""

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from diffusers import DDPMScheduler, UNet2DModel
from torch import nn

import zswarm
from zswarm.integrations.accelerate import prepare_loader

import flags
from corpora import fashion_mnist, scaled

BATCH, ACCUMULATION = 4, 2


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.unet = UNet2DModel(
            sample_size=14,
            in_channels=1,
            out_channels=1,
            block_out_channels=(8, 16),
            layers_per_block=1,
            norm_num_groups=4,
            down_block_types=("DownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "UpBlock2D"),
            class_embed_type="identity",
        )
        self.classes = nn.Embedding(10, self.unet.time_embedding.linear_2.out_features)

    def forward(self, noisy, times, labels=None):
        hint = noisy.new_zeros(1) if labels is None else self.classes(labels)
        return self.unet(noisy, times, class_labels=hint).sample


def denoising_loss(model, images, labels, generator=None):
    images = nn.functional.avg_pool2d(images[:, None], 2)
    noise = torch.randn(images.shape, generator=generator).to(images.device)
    times = torch.randint(1000, (len(images),), generator=generator)
    inputs = noising.add_noise(images, noise, times), times, labels
    guess = model(*(None if x is None else x.to(accelerator.device) for x in inputs))
    return nn.functional.mse_loss(guess.float(), noise.to(accelerator.device))


@torch.no_grad()
def held_out_loss(model):
    images, labels = (part[:32] for part in fashion_mnist(args.data, "t10k"))
    return denoising_loss(model, scaled(images), labels, torch.Generator().manual_seed(0)).item()


parser = flags.parser(__doc__, steps=200, epochs=1, images=True)
parser.add_argument("--model", help="the --output folder of an earlier run")
args = parser.parse_args()
accelerator = Accelerator(
    cpu=not torch.cuda.is_available(),
    mixed_precision="bf16",
    gradient_accumulation_steps=ACCUMULATION,
    kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)],
)
noising, denoiser = DDPMScheduler(), Denoiser().to(accelerator.device)
if args.model:
    denoiser.load_state_dict(torch.load(f"{args.model}/model.pt", "cpu", weights_only=True))

with flags.join(args) as swarm:
    torch.manual_seed(swarm.seed)  # so that peers and ranks draw different noise
    data = torch.utils.data.TensorDataset(*fashion_mnist(args.data, "train"))
    opt = zswarm.Optimizer(
        swarm,
        torch.optim.AdamW(denoiser.parameters(), lr=3e-3),
        run_id="diffusion",
        target_batch_size=32,
        max_steps=args.steps,  # the run ends here or with its epochs, whichever comes first
        model=denoiser,
        max_grad_norm=1.0,
        min_group_size=args.min_peers,
    )
    before = held_out_loss(denoiser)
    model, prepared = accelerator.prepare(denoiser, opt)
    loader = zswarm.DataLoader(opt, data, BATCH, epochs=args.epochs)
    for images, labels in prepare_loader(accelerator, loader):
        with accelerator.accumulate(model):
            loss = denoising_loss(model, scaled(images), labels if torch.rand(()) < 0.5 else None)
            accelerator.backward(loss)
            prepared.step()
            prepared.zero_grad()
        opt.report(loss=loss)

if accelerator.is_main_process:
    torch.save(denoiser.state_dict(), args.output / "model.pt")
    print(f"held-out loss {before:.3f} before, {held_out_loss(denoiser):.3f} after")
accelerator.end_training()
