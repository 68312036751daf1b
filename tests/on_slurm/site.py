"""A real Slurm with a login node and two compute nodes, on a network that leads nowhere else.

Each machine is a network namespace with a host name of its own. Making those needs root.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil

from packtune.process_state import cache_folder
from tests.helpers import wait_for

ADDRESSES = {"login": "10.77.0.1", "n1": "10.77.0.11", "n2": "10.77.0.12"}
NODES = ("n1", "n2")
CONFIG = """
ClusterName=tests
SlurmctldHost=login
SlurmUser=root
AuthType=auth/none
CredType=cred/none
# A requeued job waits for this long.
AuthInfo=cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
DefMemPerCPU=100
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=n[1-2] CPUs=4 RealMemory=16000 Gres=gpu:2
PartitionName=DEFAULT Nodes=ALL State=UP
PartitionName=main Default=YES
PartitionName=cancelling PreemptMode=CANCEL
PartitionName=graceful PreemptMode=CANCEL GraceTime=120
PartitionName=urgent PriorityTier=9
"""


class SlurmSite:
    """`run` runs a command on the login node, as a user whose home is `home`."""

    def __init__(self, home):
        self.home, self._machines, self._daemons = Path(home), {}, []
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM", "XDG_STATE"))}
        self.env |= {
            "HOME": str(home),
            "XDG_CACHE_HOME": str(cache_folder().parent),  # so that the kernel is built once
            "SLURM_CONF": f"{home}/slurm.conf",
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin",
        }

    def start(self):
        home = self.home
        (home / "slurm.conf").write_text(CONFIG.format(home=home))
        (home / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        (home / "state").mkdir()
        for name in ADDRESSES:
            self._add_machine(name)
        self._daemons = [self._daemon("login", "slurmctld")]
        self._daemons += [self._daemon(name, "slurmd", "-N", name) for name in NODES]
        wait_for(lambda: self.run("sinfo", "-hp", "main", "-o%D %t").stdout == "2 idle\n", 60)

    def _add_machine(self, name):
        """As on Debian, a compute node's own name leads to its loopback device."""
        hosts = ADDRESSES | {"localhost": "127.0.0.1"}
        hosts |= {name: "127.0.1.1"} if name in NODES else {}
        (file := self.home / f"hosts-{name}").write_text(
            "".join(f"{address} {host}\n" for host, address in hosts.items())
        )
        set_up = 'hostname "$0" && mount --bind "$1" /etc/hosts && ip link set lo up && echo && cat'
        self._machines[name] = machine = psutil.Popen(
            ["unshare", "--net", "--uts", "--mount", "sh", "-c", set_up, name, file],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert machine.stdout.readline()
        if name == "login":
            self.output("ip", "link", "add", "eth0", "type", "bridge")
        else:
            peer = "peer", "name", "eth0", "netns", machine.pid
            self.output("ip", "link", "add", name, "up", "master", "eth0", "type", "veth", *peer)
        self.output("ip", "address", "add", f"{ADDRESSES[name]}/24", "dev", "eth0", on=name)
        self.output("ip", "link", "set", "eth0", "up", on=name)

    def _daemon(self, name, program, *options):
        with (self.home / f"{name}.log").open("a") as log:
            return self.start_command(program, "-D", *options, on=name, stdout=log, stderr=log)

    def start_command(self, *command, on="login", cwd=None, env=None, **options):
        enter = ["nsenter", f"--target={self._machines[on].pid}", "--net", "--uts", "--mount"]
        enter += ["env", f"--chdir={cwd or self.home}"]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        return psutil.Popen([*enter, *map(str, command)], env=self.env | (env or {}), **options)

    def run(self, *command, given="", **options):
        process = self.start_command(*command, stdin=subprocess.PIPE, **options)
        output, errors = process.communicate(given, timeout=600)
        return subprocess.CompletedProcess(command, process.returncode, output, errors)

    def output(self, *command, **options):
        done = self.run(*command, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def fact(self, job, field):
        """One of squeue's fields of a job, which is given by its number or as `slurm-NUMBER`."""
        number = job.removeprefix("slurm-")
        return self.output("squeue", "-ht", "all", "-j", number, f"--Format={field}:")

    def processes(self, machines=NODES):
        """All that runs on these machines, but for what the site itself has started."""
        networks = {os.readlink(f"/proc/{self._machines[each].pid}/ns/net") for each in machines}
        holders = [*self._machines.values()]
        own = {*self._daemons, *holders, *(child for each in holders for child in each.children())}
        found = []
        for process in set(psutil.process_iter()) - own:
            with contextlib.suppress(OSError):
                found += [process] * (os.readlink(f"/proc/{process.pid}/ns/net") in networks)
        return found

    def tries_to_leave(self):
        """How often any machine has been asked for an address outside the site."""
        total = 0
        for machine in self._machines.values():
            names, counts = Path(f"/proc/{machine.pid}/net/snmp").read_text().splitlines()[:2]
            total += int(counts.split()[names.split().index("OutNoRoutes")])
        return total

    def close(self):
        for process in [*self._daemons, *self.processes(self._machines)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for process in [*self._daemons, *self._machines.values()]:
            process.communicate()
