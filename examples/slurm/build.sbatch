#!/usr/bin/env bash
# Run `shardmill build` on a Dask cluster that lasts as long as the job, with one worker for each task.
#
#   sbatch --ntasks=64 examples/slurm/build.sbatch corpus/ --out out/web
#
# The arguments are those of `shardmill build`. Submit it with shardmill's environment active.
# To choose the network, export NETWORK_INTERFACE=ib0; otherwise each node uses the address of its host name.
#
#SBATCH --job-name=shardmill-build
#SBATCH --ntasks=8
#SBATCH --cpus-per-task=1
#SBATCH --mem-per-cpu=4G
#SBATCH --time=4:00:00
set -euo pipefail

START_SECONDS=300

fail() { echo "build.sbatch: $1" >&2; exit 1; }
is_running() { kill -0 "$1" 2> /dev/null; }

stop() {
    local status=$? deadline=$((SECONDS + 5))
    set +e
    # A scheduler that stops takes its workers along. Those that have not joined it need a signal.
    kill $build $scheduler 2> /dev/null
    while [[ -n $(jobs -pr) ]] && ((SECONDS < deadline)); do sleep 0.2; done
    kill $workers 2> /dev/null
    kill -KILL $build $scheduler 2> /dev/null
    rm -rf "$scratch"
    exit "$status"
}

run_dask() {
    local network=--host=$(hostname)
    [[ -z ${NETWORK_INTERFACE:-} ]] || network=--interface=$NETWORK_INTERFACE
    exec dask "$@" "$network" --protocol=tls --no-dashboard --dashboard-address=127.0.0.1:0
}
export -f run_dask

build='' scheduler='' workers='' scratch=$(mktemp -d)
trap stop EXIT
trap 'exit 143' TERM # Slurm sends it at the time limit, and on scancel.

# Dask runs the code of whoever connects. So it admits only those who have this key and certificate, which
# are made for this job and passed on in its environment. Its web pages check nobody, so they are off.
pem=$(openssl genpkey -algorithm ed25519)
pem+=$'\n'$(openssl req -x509 -key <(echo "$pem") -subj /CN=shardmill -days 365)
export DASK_DISTRIBUTED__COMM__TLS__{CA_FILE,{SCHEDULER,WORKER,CLIENT}__CERT}="$pem"
export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True
export DASK_DISTRIBUTED__{SCHEDULER,WORKER}__HTTP__ROUTES='[]'
export DASK_LOGGING__DISTRIBUTED=${DASK_LOGGING__DISTRIBUTED:-warning}

# Port 0 means any free one, so jobs can share a node. The scheduler writes down which it got.
run_dask scheduler --port=0 --scheduler-file="$scratch/scheduler.json" &
scheduler=$!
until address=$(grep -som1 'tls://[^"]*' "$scratch/scheduler.json"); do
    is_running $scheduler && ((SECONDS < START_SECONDS)) || fail "the Dask scheduler did not start"
    sleep 0.2
done
echo "The Dask scheduler is at $address" >&2

# If a worker dies, the others take over its work. Slurm limits memory; at its own limit Dask would only pause.
srun --export=ALL --kill-on-bad-exit=0 --wait=0 bash -c 'run_dask "$@"' bash \
    worker "$address" --nthreads=1 --no-nanny --memory-limit=0 --death-timeout=$START_SECONDS &
workers=$!

# Beam's options follow `--`, which the caller may have given already.
separator=--
for word; do [[ $word != -- ]] || separator=''; done
shardmill build --runner=DaskRunner "$@" $separator --dask_client_address="$address" &
build=$!

# The build would wait for new workers, and none will come.
while is_running $build; do
    is_running $scheduler || fail "the Dask scheduler has ended; see above for why, and submit the job again"
    is_running $workers || fail "all Dask workers have ended; see above for why, and submit the job again"
    sleep 0.2
done
wait $build
