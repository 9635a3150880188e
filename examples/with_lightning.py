"""Lightning.

torchrun --standalone --nproc-per-node 2 examples/with_lightning.py out/demo --checkpoint out/run
"""

import os
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from tiny import arguments, tiny_gpt2

from shardmill.loader import StreamingTextDataModule


class LanguageModel(lightning.LightningModule):
    def __init__(self, data: str) -> None:
        super().__init__()
        self.model = tiny_gpt2(data)

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = self.model(**batch).loss
        self.print(f"step {self.global_step + 1} loss {loss.item():.3f}")
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


if __name__ == "__main__":
    args = arguments(__doc__)
    saving = ModelCheckpoint(
        args.checkpoint, "latest", every_n_train_steps=args.save_every, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        max_steps=args.steps,
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        callbacks=[saving] if args.checkpoint else [],
        enable_checkpointing=bool(args.checkpoint),
        enable_progress_bar=False,
        logger=False,
    )
    latest = next(Path(args.checkpoint).glob("latest.ckpt"), None) if args.checkpoint else None
    data = StreamingTextDataModule(args.data, args.batch_size, num_workers=args.num_workers, endless=True)
    trainer.fit(LanguageModel(args.data), datamodule=data, ckpt_path=latest)
