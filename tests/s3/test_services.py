"""Where Amazon, R2 and Google differ from MinIO. The proxy plays their part."""

import threading

import pytest
from states import on, state_of, version_at

import shardkeep as sk
from tools.s3_proxy import Answer, BegunLastWins, error


def test_a_save_that_loses_to_one_begun_later_leaves_that_whole(folder, proxy, through):
    amazon = BegunLastWins()
    # The rival comes and goes after the upload has begun, and before there is a ticket to retire.
    rival = on("put", ".pending", lambda _: sk.save(state_of(3), through("c")), times=1)
    proxy.rule = lambda exchange: rival(exchange) or amazon(exchange)
    with pytest.raises(sk.StorageError, match="another job"):
        sk.save(state_of(2), through("c"), overwrite=True)
    assert version_at(folder / "c") == 3
    assert len(folder.names()) == 2


def test_an_abort_that_comes_too_late_does_not_cost_the_checkpoint(folder, proxy, through):
    """The store is still at work on a completion whose answer was lost, and says 204 to an abort."""
    sk.save(state_of(1), folder / "c")
    landing = []

    def rule(exchange):
        if exchange.operation == "complete":
            landing.append(threading.Timer(0.7, exchange.for_later()))
            exchange.reply(error(400, "Lost"))
        elif exchange.operation == "abort":
            landing[0].start()
            exchange.reply(Answer(204, [], b""))

    proxy.rule = rule
    with pytest.raises(sk.StorageError, match="Lost"):
        sk.save(state_of(2), through("c"), overwrite=True)
    landing[0].join()
    assert version_at(folder / "c") == 2


def test_a_save_that_fails_before_its_commit_waits_for_none(proxy, through):
    proxy.rule = on("put", ".shard", lambda exchange: exchange.reply(error(400, "Unlucky")))
    with pytest.raises(sk.StorageError, match="Unlucky"):
        sk.save(state_of(1), through("c"))
    # Waiting takes ten looks at the index.
    assert proxy.seen[proxy.seen.index("abort") :].count("get") < 10
