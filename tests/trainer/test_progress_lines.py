"""When the output is no terminal, Lightning's default bar becomes a few plain lines."""

import os
import pty
import re
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.trainer.connectors import callback_connector
from torch.utils.data import DataLoader, IterableDataset

from lightning_distinit.integrations import progress_lines
from tests.support.forked import bare_ranks, values
from tests.support.model import Witness, make_trainer
from tests.support.requirements import needs_working_rich_bar
from tests.trainer.notebook import pretend_to_be_a_notebook


class Clocked(Witness):
    """Each batch takes 4 s of its clock."""

    now = 0

    def on_before_batch_transfer(self, batch, _):
        self.now += 4
        return batch

    def training_step(self, batch):
        self.log("count", float(self.global_step), prog_bar=True)
        assert self.trainer.progress_bar_callback is getattr(self, "bar", self.trainer.progress_bar_callback)
        return super().training_step(batch)

    def validation_step(self, batch):
        self.log("score", 0.5, prog_bar=True, batch_size=1, sync_dist=True)

    test_step = validation_step

    def on_train_epoch_end(self):
        self.print("done")


class Unsized(IterableDataset):
    def __iter__(self):
        return iter(range(3))


def lines_of_a_job(has_rich):
    callback_connector._RICH_AVAILABLE = has_rich
    model, data = Clocked(), DataLoader(range(20))
    progress_lines.time = SimpleNamespace(monotonic=lambda: model.now)
    trainer = make_trainer(
        enable_progress_bar=True, max_epochs=2, limit_val_batches=2, num_sanity_val_steps=1
    )
    bar = model.bar = trainer.progress_bar_callback
    usual = bar.get_metrics
    bar.get_metrics = lambda *args: usual(*args) | {"mine": "kept"}
    with redirect_stdout(StringIO()) as output:
        trainer.fit(model, data, data)
        trainer.test(model, data, verbose=False)
        trainer.validate(model, data, verbose=False)
        trainer.predict(model, DataLoader(Unsized()))
    lines = re.sub(r"\[[^,\n]*, [^,\]\n]*", "[", output.getvalue()).split("\n")
    # Rich draws its last state too.
    return [line for line in lines if "━" not in line and not line.startswith(" ")]


@pytest.mark.parametrize("has_rich", [False, pytest.param(True, marks=needs_working_rich_bar)])
def test_a_line_comes_every_half_minute_and_at_each_end(has_rich):
    first, second = values(lines_of_a_job, bare_ranks(2), has_rich)
    assert first == [
        "Epoch 0: 7/10 [, count=6.000, mine=kept]",
        "Epoch 0: 10/10 [, count=9.000, score=0.500, mine=kept]",
        "done",
        "Epoch 1: 8/10 [, count=17.00, score=0.500, mine=kept]",
        "Epoch 1: 10/10 [, count=19.00, score=0.500, mine=kept]",
        "done",
        "Testing DataLoader 0: 8/10 []",
        "Testing DataLoader 0: 10/10 []",
        "Validation DataLoader 0: 2/2 []",
        "Predicting DataLoader 0: 3/? []",
        "",
    ]
    assert second == [""]


def prints_lines(case):
    callback_connector._RICH_AVAILABLE = False
    model, arguments = Clocked(), {}
    if case == "a terminal":
        os.dup2(pty.openpty()[1], 1)
    elif case == "a copy to a file":
        sys.stdout = SimpleNamespace(write=sys.stdout.write)
    elif case == "a notebook":
        pretend_to_be_a_notebook()
    elif case == "passed":
        arguments["callbacks"] = TQDMProgressBar()
    elif case == "from the model":
        model.configure_callbacks = TQDMProgressBar
    trainer = make_trainer(
        {"configure_logging": case != "opted out"}, enable_progress_bar=True, max_steps=1, **arguments
    )
    if case == "disabled":
        trainer.progress_bar_callback.disable()
    elif case == "hooked":
        trainer.progress_bar_callback.on_train_batch_end = lambda *_: None
    elif case == "put in later":
        trainer.callbacks[:] = [TQDMProgressBar(refresh_rate=5)]
    with patch.object(sys.stdout, "write") as write:
        trainer.fit(model, DataLoader(range(2)))
    return any(call.args[0].startswith("Epoch 0: 1/2 [") for call in write.call_args_list)


@pytest.mark.parametrize(
    "case",
    [
        "none",
        "a copy to a file",
        "a terminal",
        "a notebook",
        "passed",
        "from the model",
        "opted out",
        "disabled",
        "hooked",
        "put in later",
    ],
)
def test_a_bar_that_is_watched_or_chosen_stays(case):
    assert values(prints_lines, [{}], case) == [case in ("none", "a copy to a file")]


def lines_and_totals_with_max_steps_alone():
    class Asking(Witness):
        def on_train_epoch_start(self):
            totals.append(self.trainer.progress_bar_callback.total_train_batches)

    callback_connector._RICH_AVAILABLE, totals = False, []
    with redirect_stdout(StringIO()) as output:
        make_trainer(enable_progress_bar=True, max_epochs=-1, max_steps=8).fit(Asking(), DataLoader(range(5)))
    return re.findall(r"Epoch \d: (\S+)", output.getvalue()), totals


def test_an_epoch_has_the_total_that_stocks_bar_would_show():
    ((lines, totals),) = values(lines_and_totals_with_max_steps_alone, [{}])
    assert lines == ["5/5", f"3/{totals[1]}"]


def output_that_has_left_the_process():
    class Printing(Witness):
        def training_step(self, batch):
            self.written = Path("job.out").read_text()
            print("step", self.global_step)
            return super().training_step(batch)

    callback_connector._RICH_AVAILABLE = False
    with Path("job.out").open("w") as output, redirect_stdout(output):
        make_trainer(enable_progress_bar=True, max_steps=3).fit(model := Printing(), DataLoader(range(5)))
    return model.written


def test_the_scripts_own_lines_are_flushed_after_each_step_as_with_tqdm():
    assert values(output_that_has_left_the_process, [{}]) == ["step 0\nstep 1\n"]
