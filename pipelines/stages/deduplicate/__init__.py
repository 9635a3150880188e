"""Deduplicate: drop a document if an earlier one that is kept is equal to it, or like it.

The corpus is cut into *blocks* of consecutive records (sign.py), and one task decides a block's documents in
order (decide.py). To learn of other blocks, it *offers* the first document that has each of its keys, and is
answered with the first in the whole corpus (match.py). A document whose fate hangs on one that is not yet
decided waits for the next *pass* of offers and answers (rounds.py). drop.py then marks the dropped ones.

Under --dedup-against, the indexes of earlier datasets are the first blocks, whose documents are all kept
already. They also decide the split of a conversation whose question they have (questions.py).

Everything waits in storage (runs.py). A block offers a key once, however many copies of a page it holds.
"""

from shardmill.pipelines.stage import Round
from shardmill.pipelines.stages.deduplicate import drop, rounds, sign

ACTIONS = (
    Round(sign.list_signers, sign.sign, rounds.first_matches),
    Round(rounds.list_round, rounds.run_round, rounds.end_round, repeats=rounds.count_rounds),
    rounds.finish,
    Round(drop.list_drops, drop.drop, drop.use_revised),
)
