"""A real Slurm of one node, on loopback, with ports, a key and a state of its own."""

import contextlib
import getpass
import ipaddress
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from seaweed import free_ports

_PATH = f"{os.environ['PATH']}:/usr/sbin"
_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
_UNFINISHED = {"PENDING", "CONFIGURING", "RUNNING", "COMPLETING"}

# config_overrides lets the node claim more than the machine has, so the examples' own requests fit.
_CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
DefMemPerCPU=1024
MessageTimeout=60
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=64 RealMemory=262144
PartitionName=all Nodes=ALL Default=YES
"""


class Result(NamedTuple):
    state: str
    status: int
    log: str


class Slurm:
    def __init__(self, folder):
        self.folder = folder

    def environment(self):
        """Jobs find this Python's programs first, and nothing of a Slurm that the tests may run under."""
        kept = {name: value for name, value in os.environ.items() if not re.match("SLURM|SBATCH|SRUN", name)}
        return kept | {
            "SLURM_CONF": str(self.folder / "slurm.conf"),
            "PATH": f"{Path(sys.executable).parent}:{_PATH}",
            "NETWORK_INTERFACE": "lo",
            "GLOO_SOCKET_IFNAME": "lo",
        }

    def call(self, *words, cwd=None, **variables):
        environment = self.environment() | variables
        return subprocess.check_output(list(map(str, words)), cwd=cwd, env=environment, text=True).strip()

    def submit(self, *words, **options):
        """The words are sbatch's. Returns the job's id."""
        return self.call("sbatch", "--parsable", f"--output={self.folder}/job-%j.log", *words, **options)

    def log(self, job):
        path = self.folder / f"job-{job}.log"
        return path.read_text() if path.exists() else ""

    def result(self, job):
        """None until the job has ended. A signal's status is 128 plus its number, as in a shell."""
        shown = self.call("scontrol", "show", "job", job)
        state, status, signal = re.search(r"JobState=(\w+).*? ExitCode=(\d+):(\d+)", shown, re.S).groups()
        if state in _UNFINISHED:
            return None
        return Result(state, 128 + int(signal) if int(signal) else int(status), self.log(job))

    def wait(self, job):
        # `sbatch --wait` looks only every few seconds.
        while not (result := self.result(job)):
            time.sleep(0.2)
        return result

    def run(self, *words, **options):
        return self.wait(self.submit(*words, **options))

    def processes(self):
        """The daemons, and whatever they started."""
        config = self.environment()["SLURM_CONF"]
        everything = psutil.process_iter(["environ"])
        return [each for each in everything if (each.info["environ"] or {}).get("SLURM_CONF") == config]

    def cancel_all(self):
        while jobs := self.call("squeue", "--noheader", "--format=%i").split():
            self.call("scancel", "--quiet", *jobs)
            time.sleep(0.2)


@contextlib.contextmanager
def running():
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    if not all(shutil.which(program, path=_PATH) for program in _PROGRAMS):
        give_up("Slurm is not installed; run .ci/install-slurm")
    host = socket.gethostname()
    if not ipaddress.ip_address(socket.gethostbyname(host)).is_loopback:
        give_up(f"Slurm listens at the address of {host}; make that 127.0.0.1 in /etc/hosts")

    with contextlib.ExitStack() as stack:
        # Not under pytest's folder, whose path can be too long for a Unix socket.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        slurm, daemons = Slurm(folder), []
        log = stack.enter_context((folder / "daemons.log").open("ab"))

        def start(*words):
            daemon = subprocess.Popen(words, cwd=folder, env=slurm.environment(), stdout=log, stderr=log)
            daemons.append(stack.enter_context(daemon))
            stack.callback(daemon.kill)

        def wait_until(is_ready):
            while not is_ready():
                assert all(each.poll() is None for each in daemons), (folder / "daemons.log").read_text()
                time.sleep(0.1)

        ports = free_ports(2)
        config = _CONFIG.format(
            host=host.partition(".")[0], user=getpass.getuser(), folder=folder, ports=ports
        )
        (folder / "slurm.conf").write_text(config)
        (folder / "state").mkdir()
        (folder / "spool").mkdir()
        (folder / "munge.key-file").touch(0o600)
        (folder / "munge.key-file").write_bytes(os.urandom(128))
        folder.chmod(0o711)  # munged insists that everyone can reach its socket.

        files = (
            f"--{name}={folder}/munge.{name}" for name in ("socket", "key-file", "pid-file", "seed-file")
        )
        start("munged", "--foreground", "--origin=127.0.0.1", *files)
        wait_until((folder / "munge.pid-file").exists)
        start("slurmctld", "-D")
        wait_until(lambda: _listens(ports[0]))
        start("slurmd", "-D")
        wait_until(lambda: slurm.call("sinfo", "--noheader", "--format=%T") == "idle")
        stack.callback(slurm.cancel_all)
        yield slurm


def _listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
