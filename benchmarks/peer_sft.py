"""`peer_sft.py CORPUS WORK TOKENIZER MAX_LENGTH`: have TRL's SFTTrainer tokenize, mask and pack chats."""

import os
import sys
from pathlib import Path

from datasets import load_dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import SFTConfig, SFTTrainer

if __name__ == "__main__":
    corpus, work, name, length = sys.argv[1:]
    files = sorted(map(str, Path(corpus).iterdir()))
    tokenizer = AutoTokenizer.from_pretrained(name)
    # Nothing is trained, so the model is as small as it can be.
    sizes = dict.fromkeys(("hidden_size", "intermediate_size"), 16)
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, num_attention_heads=1, **sizes)
    )
    settings = SFTConfig(
        work,
        assistant_only_loss=True,
        packing=True,
        max_length=int(length),
        dataset_num_proc=len(os.sched_getaffinity(0)),
        use_cpu=True,
        bf16=False,
    )
    chats = load_dataset("json", data_files=files, split="train", cache_dir=work)
    trainer = SFTTrainer(model, settings, train_dataset=chats, processing_class=tokenizer)
    print(trainer.train_dataset)
