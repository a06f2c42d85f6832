"""A hand-written loop under a real scheduler."""

import shlex

import pytest

from tests.frontends.loop import STEPS, loop_command, take_steps, wait_for_a_stop_unless_requeued

pytestmark = pytest.mark.cluster


def test_it_requeues_itself_and_ends_with_the_same_bits(cluster, tmp_path):
    loader = {"num_workers": 1}
    cluster.run(f"srun -N2 -n2 {shlex.join(loop_command(loader=loader, reports_steps=False))}")
    expected = (tmp_path / "weights.0").read_text()
    take_steps(tmp_path)
    command = shlex.join(loop_command(loader=loader, at={5: {"all": wait_for_a_stop_unless_requeued}}))
    output = cluster.run(
        f"""
        rm weights.*
        job=$(sbatch --parsable -N2 -n2 --requeue -o out --open-mode=append --wrap "srun {command}")
        until test -e mark.5.0 -a -e mark.5.1; do sleep 0.1; done
        scancel --signal=USR1 $job
        until test "$(squeue --noheader --jobs=$job --format=%T)" = PENDING; do sleep 0.3; done
        sleep 3
        scontrol update job=$job StartTime=now
        while test -n "$(squeue --noheader --jobs=$job)"; do sleep 0.3; done
        cat out; scontrol show job $job
        """
    )
    assert "stopping at call 5 of end_step()" in output and "Traceback" not in output, output
    assert "Restarts=1" in output and "ExitCode=0:0" in output, output
    assert take_steps(tmp_path) == [list(range(1, STEPS + 1))] * 2
    assert (tmp_path / "weights.0").read_text() == expected
