# Build with tulu.sh, and put your sources' names below. Then train for exactly two epochs:
# python examples/fine_tune.py examples/recipes/tulu.yaml --epochs 2
data: out/tulu
repeats:
  out/tulu/*flan*: 0.3 # A sample. The second epoch takes other rows.
  out/tulu/*hard_coded*: 4 # A few conversations about the model itself.
max_repeats: 8 # ShardTrainer counts both epochs.
