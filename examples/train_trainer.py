"""The transformers Trainer fine-tunes a language model on Python source. Start it for each peer.

python examples/train_trainer.py
python examples/train_trainer.py --peers ADDRESS
"""

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import zswarm
from zswarm.integrations.transformers import SwarmCallback

import flags
from corpora import python_source

parser = flags.parser(__doc__, epochs=1)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
args = parser.parse_args()
model = AutoModelForCausalLM.from_pretrained(args.model)
rows, held_out = python_source(AutoTokenizer.from_pretrained(args.model), length=64)

with flags.join(args) as swarm:
    settings = TrainingArguments(
        str(args.output),
        num_train_epochs=args.epochs,  # each sample counts so often, on whichever peer
        max_steps=args.steps or -1,  # this, and all that is named *_steps, counts global steps
        warmup_steps=5,
        logging_steps=5,
        eval_strategy="steps",
        eval_steps=25,
        save_steps=50,
        per_device_train_batch_size=4,
        learning_rate=1e-4,
        max_grad_norm=0,  # zswarm clips the global gradient
        seed=swarm.seed,  # for dropout. The order of the samples is the run's.
        report_to="none",
    )
    trainer = Trainer(
        model,
        settings,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        eval_dataset=[{"input_ids": row, "labels": row} for row in held_out[:32]],
    )
    opt = zswarm.Optimizer(
        swarm,
        trainer.create_optimizer(),
        run_id="trainer",
        target_batch_size=16,
        model=model,
        max_grad_norm=1.0,
        min_group_size=args.min_peers,
    )
    SwarmCallback.attach(trainer, opt, exact_epochs=True)
    trainer.train()

print(f"{opt.total_samples} samples of {len(rows)} in {opt.local_epoch} global steps")
