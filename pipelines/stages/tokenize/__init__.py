"""Tokenize: read the records, clean and encode them, and store their tokens in the cache as parts.

waves.py chooses the tasks, and encode.py runs one, with the records that reading.py gives it. prefix.py then
puts the parts in the corpus's order, up to the limits, which gives each record its id.
"""

from shardmill.pipelines.stage import Round
from shardmill.pipelines.stages.tokenize import waves
from shardmill.pipelines.stages.tokenize.encode import tokenize

ACTIONS = (Round(waves.list_tasks, tokenize, waves.next_wave, repeats=waves.count_waves), waves.end_waves)
