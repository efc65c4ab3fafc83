"""Jobs on two hosts, which are network namespaces joined by veth. Each host's name maps to 127.0.1.1."""

import os
import sys
import time
from pathlib import Path

import pytest

from tests.support import ROOT, assert_same_run, need, need_distributed, on_loopback_only, run_process

# The shell's own namespace is host 0. `on N COMMAND` runs there with that host's name and /etc/hosts.
HOSTS = r"""
unset GLOO_SOCKET_IFNAME
unshare --net sleep 300 & other=$!; trap "kill $other" EXIT
until [ "$(readlink /proc/$other/ns/net)" != "$(readlink /proc/$$/ns/net)" ]; do sleep 0.01; done
ip link add wire0 type veth peer name wire1 netns $other
spaces=($$ $other)
for n in 0 1; do
    nsenter -t ${spaces[n]} --net sh -c "ip link set lo up; ip link set wire$n up
        ip address add 10.9.0.$((n + 1))/24 dev wire$n"
    printf "127.0.0.1 localhost\n127.0.1.1 host$n\n10.9.0.$((2 - n)) host$((1 - n))\n" > hosts$n
done
on() {
    NODE_RANK=$1 exec nsenter -t ${spaces[$1]} --net unshare --uts --mount \
        sh -c "hostname host$1; mount --bind hosts$1 /etc/hosts; exec \"\$@\"" - "${@:2}"
}
both() { (on 1 "$@") & second=$!; (on 0 "$@") & first=$!; }
"""
ENVIRONMENT = {"NNODES": "2", "NPROC_PER_NODE": "1", "MASTER_ADDR": "host0", "BUNDLEREC_VENV": sys.prefix}
NODE = ROOT / "launcher/node.sh"
PLAIN = "device=cpu parallel.tables=replicated parallel.engine=plain"


def on_two_hosts(script, folder, **environment):
    need(os.geteuid() == 0, "needs root, to give each host its own name")
    return run_process(
        on_loopback_only(HOSTS + script), env=os.environ | ENVIRONMENT | environment, cwd=folder
    )


def test_they_train_are_killed_and_resume_exactly(data, tmp_path):
    need_distributed()
    train = (
        f"{NODE} train model=bgcn model.graph=sampled data={data} epochs=3 device=cpu parallel.engine=plain"
    )
    job = on_two_hosts(
        f"""both {train} out=killed checkpoint_seconds=0 parallel.workers=1
        until ls killed/checkpoints 2>&1 | grep -q 'step-0*[1-9][0-9]$'; do
            kill -0 $first || exit; sleep 0.02
        done
        kill -9 $(pgrep --parent $(pgrep --parent $second))
        ! wait $first && ! wait $second || exit
        for run in killed whole; do both {train} out=$run; wait $first && wait $second || exit; done""",
        tmp_path,
    )
    assert job.returncode == 0, job.stderr
    assert "2 x cpu, torchrec tables" in job.stderr and "resuming from step" in job.stderr
    assert_same_run(tmp_path / "killed", tmp_path / "whole")


# Rank 1 fails. Rank 0 is in a gloo collective, or is stuck as it would be in one of NCCL's.
FAULT = """
import os, time
from pathlib import Path
from bundlerec.models import MODELS

class Faulty(MODELS["mfbpr"]):
    def losses(self, rows, inputs, step):
        if step.number == 3 and os.environ["RANK"] == "1":
            Path("failed").touch()
            raise MemoryError("no room for this batch")
        if step.number == 3 and os.environ["STUCK"]:
            time.sleep(200)
        return super().losses(rows, inputs, step)
"""


def install_faulty_model(tmp_path):
    (tmp_path / "faulty.py").write_text(FAULT)
    (package := tmp_path / "faulty-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: faulty\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[bundlerec.models]\nfaulty = faulty:Faulty\n")


@pytest.mark.parametrize("stuck", ["", "yes"])
def test_one_rank_that_raises_alone_ends_the_job_with_its_traceback(data, tmp_path, stuck):
    install_faulty_model(tmp_path)
    script = f"both {NODE} train model=faulty data={data} out=run {PLAIN}; ! wait $first && ! wait $second"
    job = on_two_hosts(script, tmp_path, STUCK=stuck)
    assert job.returncode == 0, job.stderr
    assert time.time() - Path(tmp_path, "failed").stat().st_mtime < 30
    assert "bundlerec: rank 1 failed:\nTraceback" in job.stderr and "no room for this batch" in job.stderr
