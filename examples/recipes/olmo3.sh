#!/bin/sh
# In the manner of OLMo 3, whose corpus has a folder for each bucket, such as common_crawl-health-0019/ for a
# topic and a tier of quality, or stack_edu-Python/. Each becomes a partition: common_crawl/health/0019.
#
# sh examples/recipes/olmo3.sh CORPUS [FLAGS]
shardmill build --out out/olmo3 --max-seq-len 8192 --dedup exact --val-size 100 \
  --partition-by '{{ _file.split("/")[0] | replace("-", "/") }}' "$@"
