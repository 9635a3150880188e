"""Run the job's stages as Beam pipelines: on this machine, on Dask or on Dataflow."""
