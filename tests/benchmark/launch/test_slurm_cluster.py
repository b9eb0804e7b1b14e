"""A sweep on a real one-node Slurm on loopback. Needs root and Debian's slurm-wlm, and takes a few minutes."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from made_up_runs import ROOT, call, report
from sweep_helpers import background_sweep, command, enter_project, records, statuses, wait_until

from benchmark import sweep
from benchmark.launch import slurm
from benchmark.reading.tensorboard_reader import read_events

pytestmark = pytest.mark.on_request

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
MaxArraySize=3
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=high Nodes=ALL PriorityTier=2
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def ask(*words):
    return subprocess.run(words, capture_output=True, text=True).stdout.strip()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    assert shutil.which("slurmctld") and os.geteuid() == 0, "run as root, after: apt-get install slurm-wlm"
    host, folder = socket.gethostname().partition(".")[0], tmp_path_factory.mktemp("slurm")
    # The daemons listen on the address of the host's name.
    assert socket.gethostbyname(host).startswith("127."), f"point {host} at 127.0.0.1 in /etc/hosts"
    (folder / "slurm.conf").write_text(CONFIG.format(host=host, folder=folder, ports=[free_port(), free_port()]))
    (folder / "munge.key-file").write_bytes(os.urandom(128))
    paths = [f"--{name}={folder}/munge.{name}" for name in ("socket", "key-file", "pid-file", "seed-file")]
    daemons = []
    with pytest.MonkeyPatch.context() as monkeypatch, (folder / "daemons.log").open("w") as log:
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        try:
            for argv in (["munged", "--foreground", "--force", *paths], ["slurmctld", "-D"], ["slurmd", "-D"]):
                daemons.append(subprocess.Popen(argv, stdout=log, stderr=log))
                wait_until((folder / "munge.socket").exists)
            wait_until(lambda: ask("sinfo", "--noheader", "--format=%t") == "idle", 60)
            yield
            ask("scancel", "--me")
            wait_until(lambda: not ask("squeue", "--noheader"))
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


@pytest.fixture(autouse=True)
def project(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(slurm, "POLL_S", 1)
    return enter_project(tmp_path, monkeypatch)


def starts():
    return [[start["after"] for start in record["starts"]] for record in records()]


def test_an_array_runs_and_names_its_failures():
    words = [*command(), "--env-ids", "A-v0", "Nowhere-v0", "--num-seeds", "2", "--slurm-partition", "low"]
    result = call(sweep.main, *words, "--slurm-mem", "1G")
    assert (result.code, statuses()) == (1, ["finished"] * 2)
    assert "Nowhere-v0, seed 2: failed: exit code 2" in result.err
    assert [record["variables"]["OMP_NUM_THREADS"] for record in records()] == ["1", "1"]


def test_more_runs_than_an_array_holds_all_get_their_secrets():
    kwargs = '{"token": "FAKE1"}'
    words = [*command(f"--env-kwargs '{kwargs}'"), "--env-ids", "A-v0", "--num-seeds", "4", "--slurm"]
    result = call(sweep.main, *words)
    assert (result.code, result.out.count("Submitted")) == (0, 2)
    assert [record["starts"][0]["given"] for record in records()] == [[kwargs[::-1]]] * 4
    assert [path for path in Path("runs").rglob("*") if path.is_file() and b"FAKE1" in path.read_bytes()] == []


def test_a_refusal_is_passed_on():
    result = call(sweep.main, *command(), "--slurm-partition", "nowhere")
    assert result.code == 2
    assert "invalid partition" in result.err.lower()


def test_a_job_that_times_out_resumes_while_no_sweep_is_watching(project):
    words = [*command("--gate gate"), "--env-ids", "A-v0", "--num-seeds", "2"]
    words += ["--slurm-time", "2", "--slurm-signal-delay-s", "40"]
    with background_sweep(*words):
        wait_until(lambda: statuses() == ["running"] * 2)
    with background_sweep(*words) as second:
        wait_until(lambda: starts() == [[None, "interrupted"]] * 2, 400)
        (project / "gate").touch()
        assert "Submitted" not in second.communicate(timeout=300)[0]
    assert (second.returncode, statuses()) == (0, ["finished"] * 2)


def test_dqn_resumes_from_its_checkpoint_after_pre_emption(project):
    flags = "--total-timesteps 30000 --learning-starts 1000 --eval-episodes 0 --no-cuda"
    words = ["--command", f"{sys.executable} {ROOT}/cleanrl_scripts/dqn.py {flags}", "--env-ids", "CartPole-v1"]
    with background_sweep(*words, "--num-seeds", "1", "--slurm") as process:
        wait_until(lambda: any(path.stat().st_size > 10_000 for path in project.glob("runs/*/events.*")), 300)
        subprocess.run(["srun", "--partition=high", "--cpus-per-task=2", "true"], check=True, timeout=300)
        (stopped,) = records()
        assert process.wait(600) == 0
    assert (stopped["status"], 0 < stopped["global_step"] < 30_000) == ("interrupted", True)
    (record,) = records()
    assert (record["status"], record["global_step"], record["updates"]) == ("finished", 30_000, 2_900)
    _, resumed = sorted(record["folder"].glob("events.*"))
    assert read_events([resumed], "charts/episodic_return").curve.steps[0] > stopped["global_step"]
    assert report(project / "runs", filters=["dqn"]).json["left_out"] == []
