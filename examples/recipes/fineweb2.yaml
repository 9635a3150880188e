# Build with fineweb2.sh. A document that the web has more often is repeated more, unless it is in a huge cluster.
data: out/fineweb2
repeats:
  out/fineweb2/*/from-1: 1
  out/fineweb2/*/from-2: 2
  out/fineweb2/*/from-3: 3
  out/fineweb2/*/from-5: 5
  out/fineweb2/*/from-100: 8
  out/fineweb2/*/from-1000: 1
