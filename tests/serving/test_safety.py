"""Who may call, the limits, and clients, ranks and signals that do not wait their turn."""

import asyncio
import json
import socket
from contextlib import ExitStack, closing
from types import SimpleNamespace

import psutil
import pytest

import graphshard
from graphshard.serving import access, app
from graphshard.serving.dispatcher import Dispatcher
from graphshard.serving.metrics import Metrics
from graphshard.serving.protocol import ApiError
from tests.serving.running import COMPLETIONS, ENDLESS, MAX_BATCH, MAX_QUEUE, events, served, until

SHORT = {"prompt": "a secret", "max_tokens": 4, "temperature": 0}


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0", "192.0.2.1"])
def test_another_address_needs_a_key(host, monkeypatch):
    monkeypatch.setattr(access.Address, "bind", lambda _: pytest.fail("it would have listened"))
    monkeypatch.delenv("GRAPHSHARD_API_KEY", raising=False)
    for key in None, "", " ":
        with pytest.raises(graphshard.InputError, match="--api-key"):
            graphshard.serve("out.onnx", tokenizer=".", host=host, api_key=key)
    policy = access.AccessPolicy(access.Address.resolve(host, 0), "key")
    policy.check({"host": "models.example", "authorization": "Bearer key"}, needs_key=True)
    with pytest.raises(ApiError):
        policy.check({"host": "localhost"}, needs_key=True)


def test_it_listens_on_loopback_and_names_a_port_in_use(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [each.laddr for each in sockets if each.status == "LISTEN"] == [
        ("127.0.0.1", server.port)
    ]
    with pytest.raises(graphshard.InputError, match=f"port {server.port} .* in use"):
        graphshard.serve("out.onnx", tokenizer=".", port=server.port)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "page.example:8000"}, 403),
        ({"Host": "localhost.page.example"}, 403),
        ({"Host": "127.0.0.1.page.example", "Authorization": "Bearer "}, 403),
        ({"Host": "0.0.0.0"}, 403),
        ({"Host": "LocalHost:9"}, 200),
        ({"Host": "[::1]:8000", "Content-Type": "Application/JSON; charset=utf-8"}, 200),
    ],
)
def test_a_web_page_is_refused_on_every_path(server, headers, status):
    for path, body in (COMPLETIONS, SHORT), ("/v1/models", None), ("/metrics", None):
        assert server.ask(path, body, headers)[0] == status


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        (COMPLETIONS, SHORT, {"Content-Type": "text/plain"}, 415),
        (COMPLETIONS, lambda: b" " * (app.MAX_BODY + 1), {}, 413),
        (COMPLETIONS, lambda: iter([b" " * app.MAX_BODY, b" "]), {}, 413),  # of no stated length
        (COMPLETIONS, b"", {"Content-Length": str(10**12)}, 413),
        (COMPLETIONS, b'{"prompt": "a secret"', {}, 400),
        (COMPLETIONS, b"[]", {}, 400),
        (COMPLETIONS, b'{"prompt": "\xff"}', {}, 400),
        (COMPLETIONS, b'{"prompt": "\\ud800"}', {}, 400),
        (COMPLETIONS, b'{"prompt": "a", "temperature": 1e999}', {}, 400),
        (COMPLETIONS, lambda: b'{"prompt": ' + b"[" * 10**5, {}, 400),
        (COMPLETIONS, None, {}, 405),
        ("/docs?secret", None, {}, 404),
    ],
)
def test_errors_have_openais_form(server, path, body, headers, status):
    found, answer = server.ask(path, body() if callable(body) else body, headers)
    assert (found, set(answer["error"])) == (status, {"message", "type", "param", "code"})
    assert "secret" not in server.log.read_text() + server.ask("/metrics")[1]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_clients_that_leave_free_it(server, stream):
    places, before = MAX_BATCH + MAX_QUEUE, server.metric("generated_tokens_total")
    with ExitStack() as clients:
        for _ in range(places):
            clients.enter_context(closing(server.send(COMPLETIONS, ENDLESS | {"stream": stream})))
        until(lambda: server.metric("sequences_waiting") > (places - 1) * ENDLESS["n"])
        status, answer = server.ask(COMPLETIONS, SHORT)
        assert (status, answer["error"]["type"]) == (429, "rate_limit_error")
        assert server.ask("/health")[0] == 200
    server.await_idle()
    assert server.metric("generated_tokens_total") - before < ENDLESS["n"] * ENDLESS["max_tokens"]
    assert server.ask(COMPLETIONS, SHORT)[0] == 200


def test_clients_that_neither_read_nor_send_stall_nobody(server):
    reader, writer = server.connect(), server.connect()
    with closing(reader), closing(writer):
        reader.sock = socket.socket()
        reader.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        reader.sock.connect(("127.0.0.1", server.port))
        # Many times what the sockets between the two can hold.
        body = {"prompt": "☕" * 100, "n": 32, "echo": True, "logprobs": 20, "max_tokens": 1}
        before = server.metric("generated_tokens_total")
        server.send(COMPLETIONS, body | {"stream": True}, connection=reader)
        server.send(COMPLETIONS, b"{", {"Content-Length": "100"}, writer)
        until(lambda: server.metric("generated_tokens_total") > before)
        server.await_idle()
        assert server.metric("generated_tokens_total") < before + 32, "the answer fits the buffers"
        assert server.ask(COMPLETIONS, SHORT)[0] == 200
        reader.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        chunks = events(reader.getresponse().read().decode())
    assert sum(bool(each["choices"][0]["finish_reason"]) for each in chunks) == 32


@pytest.mark.parametrize(("is_sent", "statuses"), [(False, [408]), (True, [200])])
def test_a_stalled_client_is_dropped_in_the_end(monkeypatch, is_sent, statuses):
    async def chunks(ticket, metrics):
        yield [{}]

    async def receive():
        return body.pop() if body else await asyncio.Future()

    async def send(message):
        found.extend([message["status"]] if "status" in message else [])
        if message.get("more_body"):
            await asyncio.Future()

    monkeypatch.setattr(app, "PATIENCE", 0.05)
    body, found, cancelled = [{"type": "http.request"}] * is_sent, [], []
    batcher = SimpleNamespace(max_batch=1, add=lambda request: 7, cancel=cancelled.append)
    routes = {COMPLETIONS: lambda _: SimpleNamespace(requests=[None], answer=chunks)}
    application = app.make_app(
        SimpleNamespace(name="", context_length=1, routes=routes),
        Dispatcher(batcher, None, 0, metrics := Metrics()),
        access.AccessPolicy(access.Address.resolve("127.0.0.1", 0), None),
        metrics,
    )
    headers = [(b"host", b"localhost"), (b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": COMPLETIONS, "headers": headers}
    asyncio.run(asyncio.wait_for(application(scope, receive, send), 10))
    assert (found, cancelled) == (statuses, [7] * is_sent)


def test_ranks_that_die_are_started_again(server):
    expected = server.ask(COMPLETIONS, SHORT)[1]["choices"]
    restarts = server.metric("rank_restarts_total")
    with (
        closing(server.send(COMPLETIONS, ENDLESS)) as whole,
        closing(server.send(COMPLETIONS, ENDLESS | {"stream": True})) as streamed,
    ):
        until(lambda: server.metric("sequences_waiting") > ENDLESS["n"])
        server.ranks()[1].kill()
        assert whole.getresponse().status == 503
        status, health = server.ask("/health")
        assert status == 503 and "SIGKILL" in health["error"]["message"]
        *_, last = events(streamed.getresponse().read().decode())
        assert last["error"]["code"] == "ranks_restarting"
    until(lambda: server.ask("/health")[0] == 200)
    server.ranks()[0].kill()  # with no request to notice it
    until(lambda: server.metric("rank_restarts_total") == restarts + 2)
    assert server.ask(COMPLETIONS, SHORT)[1]["choices"] == expected


def test_a_key_is_asked_for_and_sigterm_drains(llama, tmp_path):
    key = {"Authorization": "Bearer sesame"}
    with served(llama / "out.onnx", llama, tmp_path, "--api-key", "sesame") as server:
        for wrong in {}, {"Authorization": "Bearer sesam"}, {"Authorization": "Bearer sésame"}:
            assert server.ask(COMPLETIONS, SHORT, wrong)[0] == 401
            assert server.ask("/metrics", None, wrong)[0] == 401
        assert server.ask("/health")[0] == 200
        assert server.ask(COMPLETIONS, SHORT, key | {"Host": "proxy.example"})[0] == 200
        assert server.ask(COMPLETIONS, SHORT, key | {"Origin": "null"})[0] == 403
        ranks = server.ranks()
        body = ENDLESS | {"n": 2, "stream": True, "stream_options": {"include_usage": True}}
        with closing(server.send(COMPLETIONS, json.dumps(body), key)) as connection:
            response = connection.getresponse()
            server.process.terminate()
            assert events(response.read().decode())[-1]["usage"]["completion_tokens"] == 1000
        assert server.process.wait(30) == 0
        assert len(ranks) == 2 and not psutil.wait_procs(ranks, 10)[1]
        assert server.log.read_text() == ""
