import logging
import sys

import pytest
from loguru import logger

from lightning_distinit import configure_logging
from tests.support.forked import bare_ranks, succeed
from tests.support.processes import run
from tests.support.scripts import python


def lines(function, *args, rank=1, **env):
    """The output of a new interpreter, since loguru reads its variables when it is imported."""
    finished = run(python(function, *args), {"RANK": rank, "WORLD_SIZE": 2, **env})
    assert finished.status == 0, finished.output
    return finished.output.splitlines()


def log_at_each_level():
    configure_logging()
    configure_logging()
    logger.info("a")
    logger.success("b")
    logger.warning("c")
    logger.error("d {}", 1)
    logger.remove(0)


def test_loguru_shows_information_on_rank_0_and_trouble_on_all():
    env = {"LOGURU_FORMAT": "{level} {message}"}
    assert lines(log_at_each_level, rank=0, **env) == ["INFO a", "SUCCESS b", "WARNING c", "ERROR d 1"]
    assert lines(log_at_each_level, **env) == ["WARNING [rank 1] c", "ERROR [rank 1] d 1"]
    assert lines(log_at_each_level, **env, LOGURU_LEVEL="DEBUG")[:2] == [
        "DEBUG [rank 1] a",
        "DEBUG [rank 1] b",
    ]
    assert lines(log_at_each_level, **env, LOGURU_LEVEL="ERROR") == ["ERROR [rank 1] d 1"]


def log_to_own_sinks():
    logger.remove()
    logger.configure(patcher=lambda record: record["extra"].update(run="r7"))
    logger.add(sys.stdout, level="DEBUG", format="all {extra[run]} {level} {message}")
    configure_logging()
    logger.add(sys.stdout, level="INFO", format="some {message}")
    logger.info("a")
    logger.warning("b")


def test_loguru_keeps_the_users_sinks_formats_and_patcher():
    assert lines(log_to_own_sinks) == [
        "all r7 DEBUG [rank 1] a",
        "all r7 WARNING [rank 1] b",
        "some [rank 1] b",
    ]


def add_handlers_later():
    configure_logging()
    logging.basicConfig(level=logging.INFO, format="root %(levelname)s %(message)s", stream=sys.stdout)
    apart = logging.getLogger("apart")
    apart.propagate = False
    apart.addHandler(logging.StreamHandler(sys.stdout))
    logging.info("a")
    apart.info("b")
    logging.getLogger("x.y").warning("%d%%", 5)
    apart.error(KeyError("c"))


def test_logging_demotes_for_handlers_that_come_later_and_loggers_that_do_not_propagate():
    assert lines(add_handlers_later, rank=0) == ["root INFO a", "b", "root WARNING 5%", "'c'"]
    assert lines(add_handlers_later) == ["root WARNING [rank 1] 5%", "[rank 1] 'c'"]


def log_to_a_debug_sink(root, sink):
    handler = logging.StreamHandler(sys.stdout)
    handler.setLevel(sink)
    logging.basicConfig(level=root, format="%(levelname)s %(message)s", handlers=[handler])
    configure_logging()
    library = logging.getLogger("library")
    library.setLevel("INFO")
    library.info("a")


@pytest.mark.parametrize(("root", "sink"), [("DEBUG", "NOTSET"), ("INFO", "DEBUG")])
def test_logging_gives_a_debug_sink_what_was_demoted(root, sink):
    assert lines(log_to_a_debug_sink, root, sink) == ["DEBUG [rank 1] a"]


def forward_to_loguru():
    class Forward(logging.Handler):
        def emit(self, record):
            logger.log(record.levelname, record.getMessage())

    logging.basicConfig(level=0, handlers=[Forward()])
    configure_logging()
    logging.info("a")
    logging.warning("b")


def test_a_message_passed_between_the_libraries_is_marked_once():
    assert lines(forward_to_loguru, LOGURU_FORMAT="{message}") == ["[rank 1] b"]


def speak(arguments):
    from tests.support.model import make_trainer  # Here, so that the scripts above load no Lightning.

    logging.basicConfig(level=logging.INFO, format="%(message)s", force=True)
    make_trainer(arguments)
    logging.info("mine")
    logging.getLogger("lightning.pytorch.loops").info("Lightning's")


@pytest.mark.parametrize(("arguments", "counts"), [({}, [1, 0]), ({"configure_logging": False}, [1, 1])])
def test_the_strategy_sets_this_up_unless_told_not_to(arguments, counts):
    outcomes = succeed(speak, bare_ranks(2), arguments)
    assert [outcome.output.count("mine") for outcome in outcomes] == counts
    assert [outcome.output.count("Lightning's") for outcome in outcomes] == counts


def autotuner_levels():
    import inspect

    from torch._inductor import select_algorithm

    configure_logging()
    levels, handler = [], logging.Handler()
    handler.emit = lambda record: levels.append(record.levelname)
    select_algorithm.log.addHandler(handler)
    fallback = "Runtime error during autotuning: \n%s. \nIgnoring this choice."
    assert repr(fallback)[1:-1] in inspect.getsource(select_algorithm)
    select_algorithm.log.error(fallback, "out of resource: shared memory")
    select_algorithm.log.error(fallback, "an illegal memory access was encountered")
    select_algorithm.log.error("No choices to select")
    return levels


def test_only_inductors_harmless_errors_become_warnings():
    assert succeed(autotuner_levels, [{}])[0].value == ["WARNING", "ERROR", "ERROR"]
