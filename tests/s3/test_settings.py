"""Credentials, profiles, regions and endpoints, right and wrong."""

import json
import socket

import pytest
from helpers import shardkeep, snippets
from states import on, state_of, version_at

import shardkeep as sk
from tools.minio import serving
from tools.s3_proxy import Answer, error


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """A second MinIO server, with other keys, another region, and TLS."""
    with serving(tmp_path_factory.mktemp("other"), region="eu-west-3", tls=True) as server:
        yield server


@pytest.fixture
def profiles(server, other, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(
        f"[profile near]\nendpoint_url = {server.endpoint}\n"
        f"[profile far]\nservices = theirs\nregion = eu-west-3\nca_bundle = {other.certificate}\n"
        f"[services theirs]\ns3 =\n  endpoint_url = {other.endpoint}/\n",
        newline="\r\n",
    )
    (tmp_path / "credentials").write_text(
        "".join(
            f"[{name}]\naws_access_key_id={of.access_key}\naws_secret_access_key={of.secret_key}\n"
            for name, of in (("near", server), ("far", other))
        )
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))


def test_two_stores_are_open_at_once(folder, other, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", str(other.certificate))
    # The store corrects the region.
    store = sk.S3Store(
        endpoint=other.endpoint, access_key=other.access_key, secret_key=other.secret_key
    )
    assert other.secret_key not in repr(store)
    sk.save(state_of(1, 9), folder / "c")
    sk.convert(folder / "c", (there := sk.Location(folder.url, store)) / "copy")
    assert version_at(there / "copy") == 1
    with pytest.raises(sk.NotFoundError):
        sk.read(folder / "copy")


@pytest.mark.usefixtures("profiles")
def test_profiles_say_where_and_as_whom(folder, monkeypatch):
    sk.save(state_of(1), folder / "c")
    both = ["--profile", "near", "--profile", "far"]
    shardkeep("convert", folder / "c", folder / "c", *both)
    shardkeep("diff", folder / "c", folder / "c", *both)
    assert "'absent'" in shardkeep("ls", folder / "c", "--profile", "absent", status=2).stderr
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_PROFILE", "near")
    shardkeep("verify", folder / "c")


def keys_of(server, token=""):
    keys = f"aws_access_key_id={server.access_key}\naws_secret_access_key={server.secret_key}\n"
    return keys + (f"aws_session_token={token}\n" if token else "")


@pytest.fixture
def config(tmp_path, monkeypatch):
    """The file of profiles, with no keys in the variables."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return tmp_path / "config"


@pytest.fixture
def container(server, proxy, monkeypatch):
    """The proxy plays a container's agent, whose role may do anything."""
    role = {"AccessKeyId": server.access_key, "SecretAccessKey": server.secret_key}
    role |= {"Token": "any", "Expiration": "2999-01-01T00:00:00Z"}
    proxy.rule = lambda exchange: exchange.reply(Answer(200, [], json.dumps(role).encode()))
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{proxy.endpoint}/role")
    return proxy


@pytest.mark.parametrize("variable", ["AWS_PROFILE", "AWS_DEFAULT_PROFILE"])
@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("sso_session = s\nsso_account_id = 1\nsso_role_name = r", "export-credentials"),
        ("login_session = arn:aws:iam::1:user/u", "export-credentials"),
        ("credential_process = false", "the profile 'mine'"),
        ("role_arn = arn:aws:iam::1:role/r\nsource_profile = absent", "the profile 'mine'"),
        ("aws_access_key_id = half", "the profile 'mine'"),
    ],
    ids=["sso", "login", "process", "role", "keys"],
)
def test_no_other_identity_stands_in_for_a_profile(
    folder, config, container, monkeypatch, variable, lines, words
):
    config.write_text(f"[profile mine]\n{lines}\n")
    monkeypatch.setenv(variable, "mine")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    said = shardkeep("ls", folder.url, status=2).stderr
    assert not container.seen
    assert words in said


def test_no_other_identity_stands_in_for_a_web_identity(folder, config, container, monkeypatch):
    """The environment names no role, so nothing is asked of a token service."""
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(config))
    said = shardkeep("ls", folder.url, status=2).stderr
    assert not container.seen
    assert "AWS_ROLE_ARN" in said


def test_a_profile_without_an_identity_takes_the_containers(folder, config, container):
    config.write_text("[profile mine]\nregion = us-east-1\n")
    # MinIO has not issued the role's token.
    assert "session token" in shardkeep("ls", folder.url, "--profile", "mine", status=2).stderr
    assert container.seen


def test_a_process_serves_a_profile_that_also_has_sso(server, folder, config):
    keys = {"Version": 1, "AccessKeyId": server.access_key, "SecretAccessKey": server.secret_key}
    (output := config.with_name("keys.json")).write_text(json.dumps(keys))
    config.write_text(f"[default]\nsso_session = s\ncredential_process = cat {output}\n")
    sk.save(state_of(1), folder / "c")


def test_an_expired_token_is_renewed_from_its_source(server, folder, config, proxy, through):
    """MinIO takes the keys with no token, so the proxy answers for the old one."""
    config.write_text("[default]\n" + keys_of(server, "old"))

    def rule(exchange):
        if exchange.headers["X-Amz-Security-Token"] == "old":
            config.write_text("[default]\n" + keys_of(server))
            exchange.reply(error(400, "ExpiredToken"))

    proxy.rule = rule
    sk.save(state_of(1), through("c"))
    assert version_at(through("c")) == 1


@pytest.mark.parametrize("given", [True, False])
def test_a_token_that_stays_expired_is_an_error(server, folder, config, proxy, given):
    config.write_text("[default]\n" + keys_of(server, "old"))
    keys = {"access_key": "a", "secret_key": "secret", "session_token": "old"} if given else {}
    proxy.rule = lambda exchange: exchange.reply(error(400, "ExpiredToken"))
    store = sk.S3Store(endpoint=proxy.endpoint, retry_timeout=0.3, **keys)
    with pytest.raises(sk.StorageError, match="has expired") as caught:
        sk.read(sk.Location(folder.url, store))
    # Keys that were given cannot be renewed.
    assert ("tried" in str(caught.value)) != given


@pytest.fixture
def closed():
    """An endpoint of ours at which nothing listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"AWS_ACCESS_KEY_ID": "nobody"}, "the access key is unknown"),
        ({"AWS_SECRET_ACCESS_KEY": "hunter2hunter2"}, "the secret key is wrong"),
        ({"AWS_SESSION_TOKEN": "hunter2hunter2"}, "the session token is invalid"),
        ({"AWS_SECRET_ACCESS_KEY": ""}, "only one is set"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "no AWS credentials"),
        ({"AWS_ENDPOINT_URL_S3": "{closed}"}, "cannot connect to http://127.0.0.1:"),
        ({"AWS_ENDPOINT_URL_S3": "https:{plain}"}, "TLS"),
        ({"url": "s3:/me:hunter2@checkpoints/run"}, "lost a slash"),
        ({"AWS_ENDPOINT_URL_S3": "http://me:hunter2@127.0.0.1"}, "with no user"),
        ({"url": "s3://absent/run"}, "the bucket 'absent' does not exist"),
        ({"url": "s3://me:hunter2@checkpoints/run"}, "no keys"),
        ({"url": "s3://"}, "s3://bucket/key"),
    ],
)
def test_each_mistake_has_its_own_message(folder, server, closed, monkeypatch, changes, words):
    url = changes.get("url", folder.url)
    for name, value in changes.items():
        monkeypatch.setenv(name, value.format(closed=closed, plain=server.endpoint[5:]))
    said = shardkeep("verify", url, status=2, timeout=30).stderr
    assert words in said
    with pytest.raises(sk.Error, match=words) as caught:
        sk.Checkpointer(url).resume(state_of(0))
    assert "hunter2" not in said + str(caught.value)


def test_a_certificate_that_is_not_trusted_is_refused(folder, other):
    with pytest.raises(sk.StorageError, match="TLS"):
        sk.read(sk.Location(folder.url, sk.S3Store(endpoint=other.endpoint)))


def test_anonymous_requests_are_not_signed(folder):
    with pytest.raises(sk.StorageError, match="access is denied"):
        sk.read(sk.Location(folder.url, sk.S3Store(anonymous=True)))


def test_no_secret_reaches_an_error_or_an_object(server, folder, proxy, through):
    with sk.Checkpointer(folder / "run") as run:
        run.save(state_of(1), 1)
    assert not any(server.secret_key.encode() in folder.get(key) for key in folder.names())
    proxy.rule = on("get", "", lambda e: e.reply(error(403, "Echo", server.secret_key)))
    with pytest.raises(sk.StorageError, match="Echo") as caught:
        sk.read(through("run"))
    assert server.secret_key not in str(caught.value)


def test_the_snippet_in_the_docs():
    exec(*snippets("docs/object-stores.md", "python"), names := {})
    assert sk.read("s3://checkpoints/first")["model"].keys() == {"weight", "bias"}
    with pytest.raises(sk.StorageError, match="AccessDenied"):
        sk.read(names["base"])
