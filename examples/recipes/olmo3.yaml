# Build with olmo3.sh. The lowest 40% of the web's twenty tiers are dropped, and the best is repeated 7 times.
# The steps between are an example, not the published curve. Sources that no key matches are read once.
data: out/olmo3
repeats: # The last key that matches wins.
  out/olmo3/common_crawl: 0
  out/olmo3/common_crawl/*/000[89]: 0.3
  out/olmo3/common_crawl/*/001[0-5]: 1
  out/olmo3/common_crawl/*/001[67]: 2
  out/olmo3/common_crawl/*/0018: 4
  out/olmo3/common_crawl/*/0019: 7
