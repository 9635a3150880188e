"""Fine-tune a chat model on conversations, with Hugging Face's Trainer.

shardmill build chats.jsonl --chat --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --out out/sft
python examples/fine_tune.py out/sft --out out/model
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from shardmill.loader import ShardLoader, ShardTrainer


@torch.no_grad()
def prepare_base_model(model, tokenizer, stop_ids):
    """A base model may lack the chat markers, and has never seen the one that ends a turn.

    That token is slow to learn, so it starts as a copy of the model's own EOS.
    """
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer))
    eos = model.generation_config.eos_token_id
    own = torch.tensor(tokenizer.eos_token_id if eos is None else eos).flatten().tolist()
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight[[id_ for id_ in stop_ids if id_ not in own]] = layer.weight[own[0]].clone()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="the folder that `shardmill build --chat` wrote, or a recipe")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", default="out/model", help="the folder for the trained model")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--epochs", type=float, help="in place of --steps")
    parser.add_argument("--batch-size", type=int, default=1)
    args = parser.parse_args()

    settings = TrainingArguments(
        args.out,
        max_steps=-1 if args.epochs else args.steps,
        num_train_epochs=args.epochs or 1,
        save_strategy="no",
        learning_rate=5e-5,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
    )
    # The labels leave out all but the assistant's turns, and no conversation sees another.
    loader = ShardLoader(args.data, args.batch_size, drop_last=False)
    manifest, folder = loader.reader.manifest, loader.reader.folder.location
    # It has the template that the dataset was built with, and is saved with the model.
    tokenizer = AutoTokenizer.from_pretrained(f"{folder}/{manifest.at_top('tokenizer')}")
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    prepare_base_model(model, tokenizer, manifest.stop_ids or [])
    trainer = ShardTrainer(model, settings, train_dataset=loader, processing_class=tokenizer)
    trainer.train()
    if any("validation" in reader.manifest.splits for reader in loader.readers):
        losses = trainer.evaluate(ShardLoader(args.data, args.batch_size, split="validation"))
        trainer.log_metrics("eval", {name: loss for name, loss in losses.items() if name.endswith("loss")})
    trainer.save_model()
    trainer.accelerator.end_training()
