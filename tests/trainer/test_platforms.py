"""Real Trainers on two nodes of a platform, both of them this machine."""

import subprocess
import sys

import pytest

from tests.support import internals
from tests.support.forked import attempt, succeed, values
from tests.support.jobs import assert_one_job, records_in, train_command
from tests.support.model import Witness, fit, loader, make_trainer
from tests.support.platforms import azureml, kubeflow, sagemaker, skypilot, vertex
from tests.support.processes import free_port
from tests.support.scripts import python


def two_nodes(platform):
    port = free_port()
    return [platform(node, 2, "127.0.0.1", port) for node in range(2)]


def fit_as_script(folder):
    """Lightning starts its ranks as copies of the script that it takes this process to be."""
    sys.modules["__main__"].__spec__, sys.argv = None, train_command(folder, devices=2)[1:]
    fit({"devices": 2}, str(folder))


def test_lightning_starts_the_ranks_of_each_pod_and_both_pods_end(tmp_path):
    first, _ = succeed(fit_as_script, two_nodes(kubeflow), tmp_path)
    records = records_in(tmp_path)
    assert_one_job(records, 4)
    assert [record["variables"]["RANK"] for record in records] == ["0", "1", "2", "3"]
    assert "launcher kubeflow, 4 ranks on 2 nodes" in first.output


def fit_with_forked_ranks(folder):
    fit({"devices": 2, "strategy": {"start_method": "fork"}}, folder)


def test_a_platforms_own_local_rank_does_not_stop_lightning(tmp_path):
    values(fit_with_forked_ranks, two_nodes(azureml), str(tmp_path))
    assert_one_job(records_in(tmp_path), 4)


@pytest.mark.parametrize(
    ("platform", "arguments"),
    [(skypilot, {}), (vertex, {"plugin": False}), (sagemaker, {"strategy": "ddp", "num_nodes": 2})],
)
def test_nodes_with_one_device_form_one_job(platform, arguments):
    assert_one_job(values(fit, two_nodes(platform), arguments), 2)


def fit_twice_and_ask_a_child():
    fit()
    return fit(), subprocess.check_output(python(internals.print_detected_launcher), text=True, timeout=60)


def test_a_second_trainer_shares_the_job_and_a_ranks_child_does_not():
    records, answers = zip(*values(fit_twice_and_ask_a_child, two_nodes(kubeflow)), strict=True)
    assert_one_job(records, 2)
    assert answers == ("none\n",) * 2


def fit_stock(strategy):
    make_trainer(strategy).fit(Witness(), loader())


@pytest.mark.parametrize("strategy", ["auto", "ddp"])
def test_a_stock_strategy_that_would_train_each_node_alone_is_refused(strategy):
    for outcome in attempt(fit_stock, two_nodes(sagemaker), strategy):
        assert "LaunchError" in outcome.error
        assert "sagemaker" in outcome.error
