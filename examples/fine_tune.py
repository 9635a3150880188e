"""Fine-tune a chat model on conversations, with Hugging Face's Trainer.

shardmill build chats.jsonl --chat --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --out out/sft
python examples/fine_tune.py out/sft --out out/model
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from shardmill.loader import ShardLoader, ShardTrainer

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="the folder that `shardmill build --chat` wrote")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", default="out/model", help="the folder for the trained model")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=1)
    args = parser.parse_args()

    settings = TrainingArguments(
        args.out,
        max_steps=args.steps,
        save_strategy="no",
        learning_rate=5e-5,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = ShardTrainer(
        AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
        settings,
        # The labels leave out all but the assistant's turns, and no conversation sees another.
        train_dataset=ShardLoader(args.data, args.batch_size),
        # It has the template that the dataset was built with, and is saved with the model.
        processing_class=AutoTokenizer.from_pretrained(f"{args.data}/tokenizer"),
    )
    trainer.train()
    trainer.save_model()
    trainer.accelerator.end_training()
