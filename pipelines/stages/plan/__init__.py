"""Plan: decide the shards from the counts alone, and where in the parts each bucket lies."""

from shardmill.pipelines.stages.plan.planning import make_plan

ACTIONS = (make_plan,)
