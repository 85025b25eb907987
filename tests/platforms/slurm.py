"""A SLURM cluster of one node, from a temporary folder and in a network of its own."""

import os
import shutil
import subprocess

import pytest

from tests.leaks import wait_until
from tests.supervisor.network import private_network

_PATH = f"{os.environ['PATH']}:/usr/sbin"
# linuxproc signals every process of a job, torchrun and its ranks too, which is the harder case.
_CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
PlugStackConfig={folder}/plugstack.conf
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=localhost CPUs=4
PartitionName=all Nodes=localhost Default=YES
"""


class Cluster:
    def __init__(self, programs):
        tools = {tool: shutil.which(tool, path=_PATH) for tool in ("munged", "slurmctld", "slurmd", "sbatch")}
        if not all(tools.values()):
            pytest.skip("needs SLURM, which is Debian's slurm-wlm")
        if os.geteuid():
            pytest.skip("needs root, as slurmd does")
        self._programs, self._network = programs, private_network(programs)
        self._folder = folder = programs.folder / "slurm"
        (folder / "spool").mkdir(parents=True)
        (folder / "slurm.conf").write_text(_CONFIGURATION.format(folder=folder))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("SLURM_")}
        self._environment = inherited | {"SLURM_CONF": str(folder / "slurm.conf")}
        self._daemons = []
        self._tools = tools

    def start(self):
        files = [f"--{kind}-file={self._folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._serve("munged", "--foreground", "--force", f"--socket={self._folder}/munge.socket", *files)
        assert wait_until((self._folder / "munge.socket").exists), self.logs()
        self._serve("slurmctld", "-D")
        self._serve("slurmd", "-D")
        assert wait_until(lambda: self.ask("sinfo", "-h", "-o", "%T") == "idle", 60), self.logs()

    def stop(self):
        """A step's processes are not below slurmd, so SLURM has to end them while it still runs."""
        if len(self._daemons) == 3 and (jobs := self.ask("squeue", "-h", "-o", "%i").split()):
            self.ask("scancel", "--signal=KILL", *jobs)
            wait_until(lambda: not self.ask("squeue", "-h", "-t", "running,completing"), 60)
        for each in reversed(self._daemons):
            each.popen.terminate()
            each.finish()

    def ask(self, *command):
        done = subprocess.run(
            [*self._network, *map(str, command)],
            env=self._environment,
            cwd=self._programs.folder,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.returncode == 0, done.stderr + self.logs()
        return done.stdout.strip()

    def state(self, job):
        return self.ask("squeue", "-h", "-t", "all", "-j", job, "-o", "%T")

    def logs(self):
        return (self._folder / "daemons.log").read_text()[-3000:]

    def _serve(self, tool, *flags):
        with open(self._folder / "daemons.log", "a") as log:
            command = [*self._network, self._tools[tool], *flags]
            self._daemons.append(
                self._programs.start(*command, env=self._environment, stdout=log, stderr=log)
            )
