#!/bin/sh
# FineWeb-2 kept one document of each cluster of near duplicates, and gives the cluster's size. This makes a
# partition for each language and range of sizes, such as fra/from-5.
#
# sh examples/recipes/fineweb2.sh CORPUS [FLAGS]
shardmill build --out out/fineweb2 --partition-by \
  '{{ language }}/from-{{ [1, 2, 3, 5, 100, 1000] | select("le", minhash_cluster_size) | max }}' "$@"
