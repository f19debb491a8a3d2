"""What the Python package does without a guest: its parsers, its unpacking, its waits and its login."""

import asyncio
import base64
import contextlib
import io
import os
import stat
import tarfile

import pytest
from aenv_sandbox import (
    AenvError,
    Client,
    CommandTimeout,
    NotFound,
    PlatformError,
    RequestError,
    Result,
    ResultUnknown,
    SandboxLost,
    TooLarge,
    Unavailable,
    archive,
    command,
    containers,
    frames,
    retry,
    transport,
)
from aiohttp import test_utils, web

from harness import free_port, seeded

pytestmark = [pytest.mark.anyio, pytest.mark.host_only]

DESCRIPTION = {"sandboxID": "one", "envdAccessToken": "token", "state": "running"}
EVENTS = [
    {"event": {"start": {"pid": 7}}},
    {"event": {"data": {"stdout": base64.b64encode(b"out").decode(), "offset": 0}}},
    {"event": {"keepalive": {}}},
    {"event": {"data": {"stderr": base64.b64encode(b"err").decode(), "offset": 3}}},
    {"event": {"end": {"exitCode": -1, "signal": 9, "error": "signal: killed (out of memory: ...)"}}},
]
STREAM = b"".join(map(frames.encode, EVENTS))


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def _short_delays(monkeypatch):
    for name in ("FIRST_DELAY", "LONGEST_DELAY", "ROOM_DELAY"):
        monkeypatch.setattr(retry, name, 0.0001)


@contextlib.asynccontextmanager
async def client_of(handler, **options):
    async with (
        test_utils.RawTestServer(handler) as server,
        Client(str(server.make_url("/")), "key", **options) as client,
    ):
        yield client


def failure(status, headers=None, **details):
    return web.json_response({"code": status, "message": "the cause", **details}, status=status, headers=headers)


def agent_with(stream):
    """A server whose one sandbox answers each start and each reattachment with what `stream` gives."""

    async def handler(request):
        if request.path.endswith(("Start", "Connect")):
            return web.Response(body=await stream(request))
        return web.json_response(DESCRIPTION)

    return handler


def test_frames_are_the_same_however_they_are_split():
    dice = seeded("splits")
    for _ in range(200):
        decoder, found, rest = frames.Decoder(), [], STREAM
        while rest:
            size = dice.randint(1, 60)
            decoder.push(rest[:size])
            rest = rest[size:]
            found += [frame.message for frame in iter(decoder.next_frame, None)]
        assert found == EVENTS


def test_a_damaged_stream_gives_events_or_one_of_the_packages_errors():
    dice = seeded("damaged streams")
    values = [None, True, -1, 1e999, "", "é", [], {}, {"code": []}, ["start"], "end"]

    def twisted(value):
        if dice.random() < 0.2:
            return dice.choice(values)
        return {key: twisted(inner) for key, inner in value.items()} if isinstance(value, dict) else value

    refusals = 0
    for _ in range(3000):
        data = bytearray(frames.encode(twisted(dice.choice([*EVENTS, {"error": {"code": "internal"}}]))))
        data[0] = dice.choice([0, 0, frames.END_FLAG])
        if dice.random() < 0.3:
            data[dice.randrange(len(data))] = dice.randrange(256)
        decoder = frames.Decoder()
        decoder.push(data)
        try:
            for frame in iter(decoder.next_frame, None):
                command.parse_event(frame)
        except (PlatformError, transport.Interrupted):
            refusals += 1
    assert 0 < refusals < 3000


async def test_only_a_whole_end_event_gives_a_result():
    async def stream(request):
        return STREAM[:length] if request.path.endswith("Start") else b""

    async with client_of(agent_with(stream), wait=0) as client:
        sandbox = await client.connect("one")
        length = len(STREAM)
        assert await sandbox.run("any") == Result(137, b"out", b"err", ran_out_of_memory=True)
        for length in [0, 3, *seeded("lengths").sample(range(len(STREAM)), 20), len(STREAM) - 1]:
            with pytest.raises(Unavailable):
                await sandbox.run(f"cut at {length}")


@pytest.mark.parametrize("refusal", [lambda: web.Response(status=404), lambda: failure(401), lambda: failure(404)])
async def test_a_refusal_after_a_cut_is_never_taken_for_a_command_that_did_not_start(refusal):
    async def handler(request):
        if request.path.endswith("Start"):
            return web.Response(body=frames.encode(EVENTS[0]))
        return refusal() if request.path.endswith("Connect") else web.json_response(DESCRIPTION)

    async with client_of(handler) as client:
        with pytest.raises(PlatformError):
            await (await client.connect("one")).run("any")


@pytest.mark.parametrize("cut", ["Reserve", "Start"])
@pytest.mark.parametrize("times_out", [False, True])
@pytest.mark.parametrize(
    ("network", "is_void"),
    [(None, True), ({"denyOut": ["0.0.0.0/0"]}, False), ({"denyOut": ["0.0.0.0/0"], "allowOut": ["a.test"]}, True)],
)
async def test_an_outage_voids_a_result_for_docker_only_with_a_network(cut, times_out, network, is_void):
    cuts = [cut]
    end = {"exitCode": -1, "signal": 9, "error": "it ran past its timeout" if times_out else ""}

    async def handler(request):
        if cuts and request.path.endswith(cuts[0]):
            cuts.clear()
            return failure(502)
        if request.path.endswith("Start"):
            return web.Response(body=frames.encode(EVENTS[0]) + frames.encode({"event": {"end": end}}))
        return web.json_response(DESCRIPTION | {"network": network})

    undisturbed = pytest.raises(CommandTimeout) if times_out else contextlib.nullcontext()
    async with client_of(handler) as client:
        sandbox = await client.connect("one")
        with pytest.raises(ResultUnknown, match="its network") if is_void else undisturbed:
            await containers.run(sandbox, "any")
        with undisturbed:
            await containers.run(sandbox, "any")
    assert sandbox.interruptions == 1


async def test_hundreds_of_commands_have_their_streams_open_at_once():
    count = 300
    all_are_open = asyncio.Barrier(count)

    async def stream(_request):
        await all_are_open.wait()
        return STREAM

    async with client_of(agent_with(stream)) as client:
        sandbox = await client.connect("one")
        results = await asyncio.gather(*(sandbox.run("any") for _ in range(count)))
    assert {result.exit_code for result in results} == {137}


async def test_a_start_is_repeated_with_one_key_until_there_is_room():
    replies = [*(failure(429) for _ in range(5)), failure(503), failure(502), web.json_response(DESCRIPTION)]
    keys = []

    async def handler(request):
        keys.append(request.headers["Idempotency-Key"])
        return replies.pop(0)

    # A full server does not use up the wait for one that is away.
    async with client_of(handler, wait=0) as client:
        assert (await client.create()).id == "one"
    assert (len(keys), len(set(keys))) == (8, 1)


@pytest.mark.parametrize(
    ("reply", "error", "attempts"),
    [
        (lambda: failure(429, error_code="node_full"), Unavailable, 1),
        (lambda: failure(503, {"Should-Retry": "true"}), Unavailable, retry.FEWEST_ATTEMPTS),
        (lambda: failure(503, {"Should-Retry": "false"}), Unavailable, 1),
        (lambda: web.Response(status=502, text="<html>a balancer's page"), Unavailable, 1),
        (lambda: web.Response(text="<html>another program"), PlatformError, 1),
        (lambda: failure(500), PlatformError, 1),
        (lambda: failure(404, error_code="sandbox_node_lost"), SandboxLost, 1),
        (lambda: failure(404), NotFound, 1),
        (lambda: failure(401), RequestError, 1),
        (lambda: web.Response(status=307, headers={"Location": "/elsewhere"}), PlatformError, 1),
        (lambda: web.Response(status=404, text="<html>a proxy's page"), PlatformError, 1),
    ],
)
async def test_a_post_is_repeated_only_while_it_has_had_no_effect(reply, error, attempts):
    paths = []

    async def handler(request):
        paths.append(request.path)
        return reply()

    async with client_of(handler, wait=0, room_wait=0) as client:
        with pytest.raises(AenvError) as raised:
            await client.request("POST", "/route")
    assert (raised.type, paths) == (error, ["/route"] * attempts)


async def test_a_server_that_is_absent_or_silent_is_unavailable(monkeypatch):
    async with Client(f"http://127.0.0.1:{free_port()}", "key", wait=0) as client:
        with pytest.raises(Unavailable, match="aenv serve"):
            await client.list()
    with pytest.raises(RequestError, match="closed"):
        await client.list()

    monkeypatch.setattr("aenv_sandbox.api.SILENCE", 0.02)
    async with client_of(lambda _request: asyncio.Event().wait(), wait=0) as client:
        with pytest.raises(Unavailable, match="nothing arrived"):
            await client.list()


async def test_lists_are_read_to_their_last_page_and_events_to_their_last_line():
    async def handler(request):
        if request.method == "POST":
            return web.Response(body=b'{"step": 1}\n\n{"step": 2}\n')
        if request.query.get("nextToken") == "a+b":
            return web.json_response([2])
        return web.json_response([1], headers={"X-Next-Token": "a+b"})

    async with client_of(handler) as client:
        assert await client.list() == [1, 2]
        assert [event async for event in client.events("/route", json={})] == [{"step": 1}, {"step": 2}]


@pytest.mark.parametrize(("statuses", "error"), [([503, 429], None), ([503, 500], PlatformError)])
async def test_a_restore_is_repeated_while_its_failures_may_pass(statuses, error):
    left = list(statuses)

    async def handler(request):
        if request.method == "GET":
            return web.json_response(DESCRIPTION)
        outcome = {"error": {"code": left.pop(0), "message": "the cause"}} if left else {}
        return web.json_response([DESCRIPTION | outcome])

    async with client_of(handler) as client:
        with pytest.raises(error, match=r"1 of 1 .* the cause") if error else contextlib.nullcontext():
            assert list(await client.checkpoints.restore("name")) == ["one"]
    assert left == []


async def test_the_wait_for_a_checkpoint_ends_when_a_node_is_lost_with_its_part():
    replies = [{"storage": "local"}, {"storage": "local", "error": "node n was lost"}]

    async def handler(_):
        return web.json_response(replies.pop(0))

    async with client_of(handler) as client:
        with pytest.raises(PlatformError, match="node n was lost"):
            await client.checkpoints.wait_until_stored("name")


def test_a_key_goes_only_to_the_server_that_it_is_for(tmp_path, monkeypatch):
    def login(*arguments):
        client = Client(*arguments)
        return client.url, client.api_key

    for name, value in {
        "AENV_URL": "",
        "AENV_API_KEY": " ",
        "AENV_HOME": tmp_path,
        "XDG_CONFIG_HOME": tmp_path,
    }.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(RequestError, match="aenv auth"):
        login()
    (tmp_path / "secrets").mkdir()
    (tmp_path / "secrets/api-key").write_text("local\n")
    assert login() == ("http://127.0.0.1:8000", "local")

    (tmp_path / "aenv").mkdir()
    (tmp_path / "aenv/credentials.toml").write_text('url = "https://one.test/"\napi_key = "stored"\n')
    assert login() == login("https://one.test") == ("https://one.test", "stored")
    assert login("http://[::1]:1") == ("http://[::1]:1", "local")
    for url in ["https://other.test", "http://127.0.0.1@other.test", "localhost:8000", "http://a:b", "http://["]:
        with pytest.raises(RequestError):
            login(url)
    monkeypatch.setenv("AENV_API_KEY", "given\r\n")
    assert login() == ("https://one.test", "given")

    (tmp_path / "aenv/credentials.toml").write_text("api_key = secret")
    with pytest.raises(RequestError, match="damaged") as raised:
        login()
    assert "secret" not in str(raised.value)

    (tmp_path / "aenv/credentials.toml").unlink()
    (tmp_path / "aenv/credentials").write_text('url = "https://agentenv.test"\napi_key = "theirs"\n')
    monkeypatch.delenv("AENV_API_KEY")
    assert login() == ("http://127.0.0.1:8000", "local")
    (tmp_path / "secrets/api-key").unlink()
    assert login() == login("https://agentenv.test/") == ("https://agentenv.test", "theirs")
    with pytest.raises(RequestError, match="no API key"):
        login("https://other.test")
    (tmp_path / "aenv/credentials").write_bytes(b'\xef\xbb\xbfurl = "https://edited.test "\r\napi_key = " pasted"\r\n')
    assert login() == ("https://edited.test", "pasted")


@pytest.mark.parametrize(
    ("image", "tried"),
    [
        ("python:3.13", ["python:3.13", "docker.io/library/python:3.13"]),
        ("team/task", ["team/task", "docker.io/team/task"]),
        ("registry.test/task", ["registry.test/task"]),
        ("localhost/task", ["localhost/task"]),
        ("registry:5000/task", ["registry:5000/task"]),
    ],
)
async def test_a_name_from_docker_is_a_template_first_and_then_an_image(image, tried):
    names = []

    async def handler(request):
        names.append((await request.json())["templateID"])
        return failure(404)

    async with client_of(handler) as client:
        with pytest.raises(NotFound):
            await containers.create(client, image)
    assert names == tried


def tar_of(*entries):
    """Each entry is a name, a type, and a link's target or a file's content."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as tar:
        for name, kind, value in entries:
            member = tarfile.TarInfo(name)
            member.type, member.mode = kind, 0o6777
            if kind == tarfile.REGTYPE:
                member.size = len(value)
            else:
                member.linkname = value
            tar.addfile(member, io.BytesIO(value.encode()))
    return file.getvalue()


def test_no_archive_reaches_or_leads_outside_its_target(tmp_path):
    dice = seeded("archives")
    secret = tmp_path / "secret"
    secret.write_text("untouched")
    kinds = [tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.CHRTYPE]

    def path(parts):
        return "/".join(dice.choices(parts, k=dice.randint(1, 3)))

    def entry():
        name = "top/" + path(["a", "b", "a", "b", "a", "b", "secret", "."] + [".."] * (dice.random() < 0.1))
        link = dice.choice([str(secret), str(tmp_path), f"top/{path('ab')}", *[path(["a", "b", "..", "secret"])] * 4])
        return dice.choice([name] * 30 + ["top", str(secret)]), dice.choice(kinds), link

    links = 0
    for number in range(600):
        target = tmp_path / str(number)
        start = [(name, tarfile.DIRTYPE, "") for name in ("top", "top/a", "top/a/b")]
        data = bytearray(tar_of(*start, *(entry() for _ in range(6))))
        if number % 10 == 0:
            data[dice.randrange(4096)] ^= 0xFF
        with contextlib.suppress(AenvError, OSError):
            archive.unpack(io.BytesIO(data), target, max_bytes=1000)
        for directory, directories, files in os.walk(target):
            for name in directories + files:
                found = os.path.join(directory, name)
                mode = os.lstat(found).st_mode
                assert os.path.commonpath([os.path.realpath(found), target]) == str(target)
                assert stat.S_IFMT(mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
                assert not mode & (stat.S_ISUID | stat.S_ISGID)
                links += stat.S_ISLNK(mode)
    assert links > 10
    assert (secret.read_text(), secret.stat().st_nlink) == ("untouched", 1)
    assert [found.name for found in tmp_path.iterdir() if not found.name.isdigit()] == ["secret"]


def test_unpacking_replaces_links_that_were_there_and_keeps_to_its_limit(tmp_path):
    outside, target = tmp_path / "outside", tmp_path / "target"
    outside.mkdir()
    target.mkdir()
    (target / "kept").write_text("kept")
    (target / "directory").symlink_to(outside)
    (target / "file").symlink_to(outside / "file")
    data = tar_of(
        ("top", tarfile.DIRTYPE, ""),
        ("top/file", tarfile.REGTYPE, "12345"),
        ("top/directory", tarfile.DIRTYPE, ""),
        ("top/directory/file", tarfile.REGTYPE, "12345"),
        ("top/directory/up", tarfile.SYMTYPE, ".."),
        ("top/through", tarfile.SYMTYPE, "directory/up/../outside"),
    )
    assert archive.unpack(io.BytesIO(data), target, max_bytes=10) == ["through"]
    assert [(target / name).read_text() for name in ("kept", "file", "directory/file")] == ["kept", "12345", "12345"]
    assert list(outside.iterdir()) == []
    with pytest.raises(TooLarge):
        archive.unpack(io.BytesIO(data), target, max_bytes=9)
    with pytest.raises(PlatformError, match="damaged"):
        archive.unpack(io.BytesIO(data[:1026]), target, max_bytes=10)
