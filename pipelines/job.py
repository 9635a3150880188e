"""The job: the stages of a build, in order. Each has a file or a folder of its name in stages/.

Before them, launch/ lists the corpus, cuts it into tasks, and saves the tokenizer. beam_stages.py turns this
list into a Beam graph, and runners/dask_driver.py runs it on Dask.

A stage's actions (stage.py) take what the stage before has left. Tokenize makes a `Corpus`, which the stages
up to Count add to. Plan makes a `Plan` of it, and Write adds the shards' sizes and checksums for Commit.

Where the corpus is a user's PCollection, stages/spool.py comes first, and stores its elements in an order.
"""

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.stage import Stage
from shardmill.pipelines.stages import (
    commit,
    count,
    deduplicate,
    hold_out,
    index,
    list_dropped,
    merge,
    pack,
    partition,
    plan,
    tokenize,
    write,
)

STAGES = (
    # Read the records (sources/), drop those that a filter or a benchmark rules out (curation/), and
    # encode the rest as text or conversations (kinds/). The tokens go into cache files, called parts.
    Stage("Tokenize", tokenize.ACTIONS),
    # Mark each document that is equal to, or like, one that is kept before it, or in an earlier dataset.
    Stage("Deduplicate", deduplicate.ACTIONS, when=lambda context: context.settings.dedup != "none"),
    # Store the list of the duplicates, and of the documents that overlap a benchmark.
    Stage(
        "List dropped",
        list_dropped.ACTIONS,
        when=lambda context: context.settings.dedup != "none" or context.steps.benchmarks,
    ),
    # Learn the partitions' names and sizes.
    Stage("Partition", partition.ACTIONS, when=lambda context: context.settings.partition_by),
    # Choose the validation documents.
    Stage("Hold out", hold_out.ACTIONS, when=hold_out.is_needed),
    # Store the hashes of the documents that are kept, for a later --dedup-against.
    Stage("Index", index.ACTIONS, when=lambda context: context.settings.dedup != "none"),
    # Deal all the documents at random into buckets that fit in memory, and count each bucket's tokens.
    Stage("Count", count.ACTIONS),
    # Decide the number of shards, and which tokens each will hold.
    Stage("Plan", plan.ACTIONS),
    # In a very large corpus, regroup the parts, so that each shard is read from few of them.
    Stage("Merge", merge.ACTIONS),
    # Fit each bucket's documents into rows. Joined end to end, they need no fitting.
    Stage("Pack", pack.ACTIONS, when=lambda context: context.settings.packing != "concat"),
    # Shuffle each bucket, copy its tokens into rows, and store those as shards.
    Stage("Write", write.ACTIONS),
    # Check that every record and token is accounted for, put the files in place, and write the manifest.
    Stage("Commit", commit.ACTIONS),
)


def stages_for(context: BuildContext) -> list[Stage]:
    return [stage for stage in STAGES if stage.when(context)]
