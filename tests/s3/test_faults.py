"""Through a faulty proxy, calls finish or fail with the cause, and nothing is lost."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from checks import assert_same, counting
from states import MIB, on, state_of, version_at

import shardkeep as sk
from tools.s3_proxy import Answer, error


def lose_answer(exchange):
    exchange.forward()
    exchange.reset()


def cut_body(exchange):
    answer = exchange.forward()
    exchange.reply(answer, only=len(answer.body) // 2)


def shorten_body(exchange):
    """Answers with half of the body, and a Content-Length that matches the half."""
    answer = exchange.forward()
    answer.body = answer.body[: len(answer.body) // 2]
    exchange.reply(answer)


def replying(answer):
    return lambda exchange: exchange.reply(answer)


FAULTS = {
    "503": (replying(error(503, "SlowDown")), "SlowDown"),
    "502": (replying(Answer(502, [], b"<html>Bad gateway</html>")), "502"),
    "reset": (lambda exchange: exchange.reset(), "connection was closed"),
    "lost answer": (lose_answer, "connection was closed"),
    "stall": (lambda exchange: exchange.stall(), "stalled"),
    "cut body": (cut_body, "connection was closed"),
    "short body": (shorten_body, "the answer"),
    "error in a 200": (replying(error(200, "InternalError")), "InternalError|the answer"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_passing_faults_are_outlasted(folder, proxy, through, fault):
    sk.save(state_of(1), folder / "c")
    failed, lock = {}, threading.Lock()

    def rule(exchange):
        """Fails each kind of request three times, since aws-c-s3 retries once by itself."""
        kind = exchange.operation, exchange.key.rpartition(".")[2]
        with lock:
            failed[kind] = failed.get(kind, 0) + 1
            fails = failed[kind] <= 3
            if fault == "stall":
                fails = failed[kind] == 1 and kind in (("part", "shard"), ("get", "shard"))
        if fails:
            FAULTS[fault][0](exchange)

    proxy.rule = rule
    sk.save(state_of(2, 17), through("c"), overwrite=True)
    assert version_at(through("c")) == 2
    assert len(folder.names()) == 2


@pytest.mark.parametrize("fault", FAULTS)
def test_lasting_faults_are_named(folder, proxy, through, fault):
    action, words = FAULTS[fault]
    sk.save(state_of(1, 1), folder / "c")
    proxy.rule = on("begin" if "body" in fault else "part", ".shard", action)
    with pytest.raises(sk.StorageError, match=words):
        sk.save(state_of(2, 9), through("c", patience=0.2), overwrite=True)
    assert version_at(folder / "c") == 1
    assert len(folder.names()) == 2
    assert not folder.uploads()
    proxy.rule = on("get", ".shard", action)
    with pytest.raises(sk.StorageError, match=words):
        sk.read(through("c", patience=0.2))


def test_faults_at_random_never_garble(folder, proxy, through):
    generator = random.Random(1)
    actions = [action for name, (action, _) in FAULTS.items() if name != "stall"]
    proxy.rule = lambda exchange: generator.random() < 0.2 and generator.choice(actions)(exchange)
    with sk.Checkpointer(through("run"), keep_last=2, quiet=True) as run:
        for step in range(1, 6):
            run.save(state_of(step, 9), step).result()
            assert version_at(through("run")) == step
    assert sk.Checkpointer(folder / "run").steps() == [4, 5]


def overwrite(path, version):
    sk.save(state_of(version, 9 if version == 2 else 0), path, overwrite=True)


def add_to_run(path, version):
    with sk.Checkpointer(path, keep_last=1, quiet=True, background=False) as run:
        run.save(state_of(version), version)


def export_file(path, version):
    sk.export(state_of(version), path, format="torch", overwrite=True)


@pytest.mark.filterwarnings("ignore::shardkeep.CheckpointWarning")
@pytest.mark.parametrize("kind", ["refused", "unanswered", "dies", "arrives late"])
@pytest.mark.parametrize("story", [overwrite, add_to_run, export_file])
def test_each_request_fails_in_turn(folder, proxy, through, story, kind):
    """From the point where a job dies, none of its requests has any effect."""
    for victim in itertools.count():
        story(folder / str(victim), 1)
        numbers, held = itertools.count(), []

        def rule(exchange, victim=victim, numbers=numbers, held=held):
            number = next(numbers)
            if number == victim or (number > victim and kind == "dies"):
                if kind == "unanswered":
                    exchange.forward()
                held.append(exchange.for_later())
                exchange.reply(error(400, "Unlucky"))

        proxy.rule = rule
        try:
            story(through(str(victim)), 2)
            allowed = {2}
        except sk.StorageError:
            allowed = {1, 2}
        if not held:
            break
        if kind == "arrives late":
            held[0]()
        assert version_at(folder / str(victim)) in allowed
        story(folder / str(victim), 3)
        assert version_at(folder / str(victim)) == 3
    assert victim > 8


def test_the_next_job_clears_what_a_dead_one_left(folder, proxy, through):
    dead = threading.Event()

    def rule(exchange):
        if dead.is_set() or exchange.operation == "complete":
            dead.set()
            exchange.reply(error(400, "Dead"))

    for name, story in ("c", overwrite), ("run", add_to_run), ("m.pt", export_file):
        dead.clear()
        proxy.rule = rule
        with pytest.raises(sk.StorageError):
            story(through(name), 2)
        assert folder.uploads()
        story(folder / name, 3)
        assert not folder.uploads()
    assert len(folder.names()) == 2 + 2 + 1


def test_an_interrupted_folder_export_is_no_checkpoint_and_can_be_redone(folder, proxy, through):
    state = {"a": counting(MIB), "b": counting(MIB)}
    proxy.rule = on("complete", "c/model.safetensors.index.json", replying(error(400, "Dead")))
    with pytest.raises(sk.StorageError):
        sk.export(state, through("c"), max_file_size=MIB)
    with pytest.raises(sk.NotFoundError, match="unfinished"):
        sk.read(folder / "c")
    sk.export(state, folder / "c", overwrite=True)
    assert folder.names() == ["c/model.safetensors"]
    assert_same(sk.read(folder / "c"), state)


@pytest.mark.parametrize(
    ("operation", "key"), [("part", ".shard"), ("part", "index.pb"), ("complete", "index.pb")]
)
def test_a_job_that_another_has_cleared_away_cannot_commit(folder, proxy, through, operation, key):
    proxy.rule = on(operation, key, lambda _: overwrite(folder / "c", 3), times=1)
    with pytest.raises(sk.StorageError, match="another job"):
        overwrite(through("c", idle=30), 2)
    assert version_at(folder / "c") == 3
    assert len(folder.names()) == 2


def test_a_commit_does_not_replace_what_came_after_it_looked(folder, proxy, through):
    proxy.rule = on("complete", "index.pb", lambda _: folder.put("c/index.pb", b"theirs"), times=1)
    with pytest.raises(sk.ExistsError):
        sk.save(state_of(1), through("c"))
    assert folder.get("c/index.pb") == b"theirs"


def test_a_store_without_conditional_writes_works(folder, proxy, through):
    refuse = replying(error(501, "NotImplemented"))
    proxy.rule = lambda exchange: "If-None-Match" in exchange.headers and refuse(exchange)
    sk.save(state_of(1), through("c"))
    assert version_at(folder / "c") == 1


def test_a_lasting_error_inside_a_200_fails_the_commit(folder, proxy, through):
    answer = error(200, "InvalidPart")
    answer.body = answer.body.replace(b"<Error", b"   \n  <Error")
    proxy.rule = on("complete", "index.pb", replying(answer))
    with pytest.raises(sk.StorageError, match="InvalidPart"):
        sk.save(state_of(1), through("c"))
    assert not folder.names()


@pytest.mark.parametrize("action", [shorten_body, replying(Answer(404, [], b"no such page"))])
def test_a_failed_listing_is_no_fresh_start(folder, proxy, through, action):
    add_to_run(folder / "run", 1)
    run = sk.Checkpointer(through("run", patience=0.2))
    proxy.rule = on("list", "", action)
    with pytest.raises(sk.StorageError, match="ListObjectsV2"):
        run.resume(state_of(0))


def test_a_load_starts_again_when_it_is_overtaken(folder, proxy, through):
    sk.save(state_of(1, 9), folder / "c")
    calls = itertools.count()
    proxy.rule = on("get", ".shard", lambda _: next(calls) == 1 and overwrite(folder / "c", 2))
    assert version_at(through("c")) == 2


def test_a_file_that_is_replaced_is_never_read_in_halves(folder, proxy, through):
    sk.export(state_of(1, 9), folder / "m.pt")
    replace = on("get", "", lambda _: sk.export(state_of(2, 9), folder / "m.pt", overwrite=True), 1)
    proxy.rule = lambda exchange: (
        "bytes=39" in exchange.headers.get("Range", "") and replace(exchange)
    )
    assert version_at(sk.Location(folder / "m.pt", sk.S3Store(endpoint=proxy.endpoint))) == 2


@pytest.mark.filterwarnings("ignore::shardkeep.CheckpointWarning")
@pytest.mark.parametrize("story", [overwrite, add_to_run])
def test_two_jobs_on_one_path_leave_a_whole_checkpoint(folder, story, tmp_path):
    def job(first):
        done = 0
        for version in range(first, first + 10):
            try:
                story(folder / "c", version)
                done += 1
            except sk.StorageError as failure:
                if "another job" not in str(failure):
                    raise
            except sk.ExistsError as refusal:
                # The other job has taken the run beyond this one's steps.
                if "start_over" not in str(refusal):
                    raise
        return done

    story(folder / "c", 1)
    with ThreadPoolExecutor(2) as pool:
        assert sum(pool.map(job, (100, 200))) > 0
    assert version_at(folder / "c") >= 100


def test_an_export_that_is_cleared_away_before_its_last_file_fails(folder, proxy, through):
    def clear(_):
        for key in folder.names():
            folder.client.delete_object(Bucket="checkpoints", Key=f"{folder.prefix}/{key}")

    proxy.rule = on("begin", "/c/.metadata", clear, 1)
    with pytest.raises(sk.StorageError, match="another job"):
        sk.export(state_of(1), through("c"), format="dcp")
    assert (folder.names(), folder.uploads()) == ([], [])
