#!/bin/sh
# In the manner of Tulu 3: conversations with a column `source`, such as team/math. Each source becomes a
# partition, named by what follows the last slash. Name your own model with --tokenizer.
#
# sh examples/recipes/tulu.sh CORPUS [FLAGS]
shardmill build --out out/tulu --chat --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --max-seq-len 4096 \
  --dedup exact --val-size 50 --partition-by '{{ source.split("/")[-1] }}' "$@"
