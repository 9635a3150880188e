"""Write: gather one stretch of the shuffled token stream from the parts, and store it as shards."""

from shardmill.pipelines.stage import Round
from shardmill.pipelines.stages.write.shards import Written, list_writers, with_written, write

ACTIONS = (Round(list_writers, write, with_written, total=Written),)
