"""Hugging Face's Trainer.

torchrun --standalone --nproc-per-node 2 examples/with_trainer.py out/demo --checkpoint out/run
"""

from pathlib import Path

import torch
from tiny import arguments, tiny_gpt2
from transformers import TrainingArguments

from shardmill.loader import ShardLoader, ShardTrainer

if __name__ == "__main__":
    args = arguments(__doc__)
    settings = TrainingArguments(
        args.checkpoint or "out/trainer",
        max_steps=args.steps,
        save_strategy="steps" if args.checkpoint else "no",
        save_steps=args.save_every,
        learning_rate=3e-3,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
    )
    loader = ShardLoader(args.data, args.batch_size, num_workers=args.num_workers, isolate_documents=True)
    trainer = ShardTrainer(tiny_gpt2(args.data), settings, train_dataset=loader)
    trainer.train(resume_from_checkpoint=any(Path(settings.output_dir).glob("checkpoint-*")))
    trainer.accelerator.end_training()
