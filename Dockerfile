# A Dataflow worker with shardmill's libraries installed, so that workers start without pip's downloads.
# The versions must be the launcher's. docs/guides/dataflow.md has the commands.
ARG PYTHON_VERSION=3.11
ARG BEAM_VERSION=2.78.0

FROM apache/beam_python${PYTHON_VERSION}_sdk:${BEAM_VERSION} AS beam

FROM python:${PYTHON_VERSION}-slim
ARG BEAM_VERSION
ARG PINS=""
COPY --from=beam /opt/apache/beam /opt/apache/beam
COPY pyproject.toml README.md /tmp/shardmill/
COPY schemas /tmp/shardmill/schemas
COPY loader /tmp/shardmill/loader
COPY pipelines /tmp/shardmill/pipelines
RUN pip install --no-cache-dir "apache-beam==${BEAM_VERSION}" ${PINS} "/tmp/shardmill[worker,gcp,s3]" \
    && pip check \
    && rm -r /tmp/shardmill
ENV TOKENIZERS_PARALLELISM=false RAYON_NUM_THREADS=1 OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
ENTRYPOINT ["/opt/apache/beam/boot"]
