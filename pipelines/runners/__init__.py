"""Where `build_shards` runs the job: on this machine, on Dataflow, on another portable runner, or on Dask."""
