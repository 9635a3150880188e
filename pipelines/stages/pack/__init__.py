"""Pack: for `best-fit` and `pad`, work out each bucket's rows once, and store them for its writers."""

from shardmill.pipelines.stage import Round
from shardmill.pipelines.stages.pack.rows import list_buckets, pack, resize_buckets

ACTIONS = (Round(list_buckets, pack, resize_buckets),)
