"""When the output is no terminal, Lightning's default bar becomes a few plain lines."""

import os
import pty
import re
import sys
from contextlib import redirect_stdout
from io import StringIO
from types import SimpleNamespace

import pytest
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.trainer.connectors import callback_connector
from torch.utils.data import DataLoader, IterableDataset

from lightning_distinit.integrations import progress_lines
from tests.support.forked import bare_ranks, values
from tests.support.model import Witness, make_trainer
from tests.trainer.notebook import pretend_to_be_a_notebook


class Clocked(Witness):
    """Each batch takes 4 s of its clock."""

    now, bar = 0, None

    def on_before_batch_transfer(self, batch, _):
        self.now += 4
        return batch

    def training_step(self, batch):
        self.log("count", float(self.global_step), prog_bar=True)
        self.bar = self.trainer.progress_bar_callback
        return super().training_step(batch)

    def validation_step(self, batch):
        self.log("score", 0.5, prog_bar=True, batch_size=1, sync_dist=True)

    test_step = validation_step

    def on_train_end(self):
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
    own = trainer.progress_bar_callback
    with redirect_stdout(StringIO()) as output:
        trainer.fit(model, data, data)
        trainer.test(model, data, verbose=False)
        trainer.validate(model, data, verbose=False)
        trainer.predict(model, DataLoader(Unsized()))
    assert trainer.progress_bar_callback is own
    return re.sub(r"\[[^,]*, [^,\]]*", "[", output.getvalue()).split("\n")


@pytest.mark.parametrize("has_rich", [False, True])
def test_a_line_comes_every_half_minute_and_at_each_end(has_rich):
    first, second = values(lines_of_a_job, bare_ranks(2), has_rich)
    assert first == [
        "Epoch 0: 7/10 [, count=6.000]",
        "Epoch 0: 10/10 [, count=9.000, score=0.500]",
        "Epoch 1: 8/10 [, count=17.00, score=0.500]",
        "Epoch 1: 10/10 [, count=19.00, score=0.500]",
        "done",
        "Testing DataLoader 0: 8/10 []",
        "Testing DataLoader 0: 10/10 []",
        "Validation DataLoader 0: 2/2 []",
        "Predicting DataLoader 0: 3/? []",
        "",
    ]
    assert second == [""]


def bar_in_use(case):
    callback_connector._RICH_AVAILABLE = False
    model, arguments = Clocked(), {}
    if case == "a terminal":
        sys.stdout = os.fdopen(pty.openpty()[1], "w")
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
    elif case == "put in later":
        trainer.callbacks[:] = [TQDMProgressBar(refresh_rate=5)]
    trainer.fit(model, DataLoader(range(2)))
    return type(model.bar) is TQDMProgressBar


@pytest.mark.parametrize(
    "case",
    ["none", "a terminal", "a notebook", "passed", "from the model", "opted out", "disabled", "put in later"],
)
def test_a_bar_that_is_watched_or_chosen_stays(case):
    assert values(bar_in_use, [{}], case) == [case != "none"]
