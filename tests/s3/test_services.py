"""Where Amazon, R2 and Google differ from MinIO. The proxy plays their part."""

import secrets
import threading

import pytest
from states import MIB, on, state_of, version_at

import shardkeep as sk
from tools.s3_proxy import Answer, BegunLastWins, error, google, lacks_checksum, object_lock, r2


def test_a_save_that_loses_to_one_begun_later_leaves_that_whole(folder, proxy, through):
    amazon, path = BegunLastWins(), through("c", idle=30)
    # The rival comes and goes after the upload has begun, and before there is a ticket to retire.
    rival = on("put", ".pending", lambda _: sk.save(state_of(3), path), times=1)
    proxy.rule = lambda exchange: rival(exchange) or amazon(exchange)
    with pytest.raises(sk.StorageError, match="another job"):
        sk.save(state_of(2), path, overwrite=True)
    assert version_at(folder / "c") == 3
    assert len(folder.names()) == 2


def test_an_abort_that_comes_too_late_does_not_cost_the_checkpoint(folder, proxy, through):
    """The store is at work on a completion whose answer was lost, and says 204 to an abort."""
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
    # Waiting for a commit would take ten reads of the index.
    assert proxy.seen[proxy.seen.index("abort") :].count("get") < 10


@pytest.fixture
def locked(client, proxy):
    """A bucket with a default retention. MinIO checks the checksums that it is sent."""
    name = f"locked-{secrets.token_hex(4)}"
    client.create_bucket(Bucket=name, ObjectLockEnabledForBucket=True)
    rule = {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}
    client.put_object_lock_configuration(
        Bucket=name, ObjectLockConfiguration={"ObjectLockEnabled": "Enabled", "Rule": rule}
    )
    return sk.Location(f"s3://{name}", sk.S3Store(endpoint=proxy.endpoint, retry_timeout=5))


def test_a_bucket_with_object_lock_has_to_ask_for_checksums_once(locked, proxy):
    lacking = []
    proxy.rule = lambda e: lacking.append(lacks_checksum(e)) or object_lock(e)
    with sk.Checkpointer(locked / "run", keep_last=1, quiet=True) as run:
        for step in 1, 2:
            run.save(state_of(step, 9), step)
    assert sk.Checkpointer(locked / "run").steps() == [2]
    sk.convert(locked / "run", locked / "m.pt")
    assert version_at(locked / "m.pt") == 2
    assert sum(lacking) == 1


def test_a_store_that_hangs_up_for_want_of_a_checksum_gets_one(locked, proxy):
    proxy.rule = lambda exchange: lacks_checksum(exchange) and exchange.reset()
    sk.save(state_of(1, 9), locked / "c")
    assert version_at(locked / "c") == 1


def test_other_buckets_cost_no_md5(proxy, through):
    digests = set()
    proxy.rule = lambda exchange: digests.add(exchange.headers["Content-MD5"])
    sk.save(state_of(1, 9), through("c", idle=30))
    assert digests == {None}


@pytest.mark.parametrize("service", [r2, google])
def test_an_export_arrives_however_the_store_copies(folder, proxy, through, service):
    sent = []
    proxy.rule = lambda exchange: sent.append(len(exchange.body)) or service(exchange)
    sk.export(state_of(1, 17), through("m.pt"))
    assert version_at(folder / "m.pt") == 1
    assert (folder.names(), folder.uploads()) == (["m.pt"], [])
    assert sum(sent) // (17 * MIB) == (1 if service is r2 else 2)
