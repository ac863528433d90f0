"""peft's LoRA on a frozen language model. Only the adapters travel. Start it once for each peer.

python examples/train_lora.py
python examples/train_lora.py --peers ADDRESS
"""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import zswarm

import flags
from corpora import language_loss, python_source

parser = flags.parser(__doc__, steps=100)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
args = parser.parse_args()
base = AutoModelForCausalLM.from_pretrained(args.model)
model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32)).train()
model.to("cuda" if torch.cuda.is_available() else "cpu")
rows, held_out = python_source(AutoTokenizer.from_pretrained(args.model), length=64)
before = language_loss(model, held_out[:16])

with flags.join(args) as swarm:
    torch.manual_seed(swarm.seed)  # so that peers draw different dropout masks
    opt = zswarm.Optimizer(
        swarm,
        torch.optim.AdamW(model.parameters(), lr=2e-3),
        run_id="lora",
        target_batch_size=16,
        max_steps=args.steps,
        model=model,  # its frozen weights are compared with the run's once, and never sent
        min_group_size=args.min_peers,
    )
    for batch in zswarm.DataLoader(opt, rows, batch_size=4, epochs=None):
        batch = batch.to(model.device)
        opt.zero_grad()
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        opt.step()
        opt.report(loss=loss)

model.save_pretrained(args.output)
print(f"held-out loss {before:.3f} before, {language_loss(model, held_out[:16]):.3f} after")
if opt.last_round is not None:
    size = sum(parameter.nbytes for parameter in model.parameters())
    print(f"the last round sent {opt.last_round.bytes_sent:,} bytes; the model has {size:,}")
