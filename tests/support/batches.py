"""Tell which rows of a `make_dataset` dataset a loader delivered."""

LAST, MASKED = -1, None


def numbers(batch):
    rows = zip(batch["input_ids"].tolist(), batch["attention_mask"].sum(1).tolist(), strict=True)
    return [int(bytes(ids[4:9])) if filled == 16 else LAST if filled else MASKED for ids, filled in rows]


def steps(loader):
    return [numbers(batch) for batch in loader]


def flatten(batches):
    return [number for batch in batches for number in batch]
