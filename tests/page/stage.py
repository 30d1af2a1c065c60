"""The real application, behind a layer that notes each request and can answer in its place."""

import asyncio
import contextlib
import json
import threading
from collections import defaultdict, deque
from pathlib import Path

from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response

from forecheck.server import listening, static
from support.servers import PATIENCE, Server, app_of

KEY = "sesame"
PREFIX = "/a/prefix"
CHAT, MODELS, MARKDOWN = "/v1/chat/completions", "/v1/models", "/markdown"
MARKUP = "<img src=x onerror=alert(1)></p><b>&amp;"
DONE = "[DONE]"


def token(text, origin="target", discarded="", reasoning=None):
    delta = {"reasoning_content": reasoning} if reasoning else {"content": text}
    return {"choices": [{"delta": delta, "speculation": [{"text": text, "origin": origin, "discarded": discarded}]}]}


def ending(per_second=10.0, prompt_ms=100, reason="stop"):
    timings = {"prompt_n": 95, "predicted_n": 5, "predicted_per_second": per_second, "prompt_ms": prompt_ms}
    return {"choices": [{"delta": {}, "finish_reason": reason}], "timings": timings}


def refusal(status, code):
    return JSONResponse({"error": {"message": "In the API's terms.", "code": code}}, status)


class Stream:
    """Sends no byte before its first event, and stays open until DONE, or None for a break."""

    def __init__(self, *events):
        self._events = deque(events)
        self.is_abandoned = False

    def add(self, *events):
        self._events.extend(events)

    async def __call__(self, scope, receive, send):
        leaving, has_begun = asyncio.ensure_future(receive()), False
        while not leaving.done():
            if not self._events:
                await asyncio.sleep(0.01)
                continue
            if not has_begun:
                has_begun = True
                headers = [(b"content-type", b"text/event-stream")]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            event = self._events.popleft()
            text = f": keep-alive\n\ndata: {event if event == DONE else json.dumps(event)}\n\n" if event else ""
            await send({"type": "http.response.body", "body": text.encode(), "more_body": event not in (DONE, None)})
            if event in (DONE, None):
                return
        self.is_abandoned = True


class Stage:
    def __init__(self, engine):
        self._usual_app = app_of(engine, name=MARKUP, api_key=KEY)
        self.reset()

    def reset(self):
        self._app = self._usual_app
        self.is_locked = False  # Otherwise the stage adds the key itself.
        self.changes = {}  # to the fields of each chat request
        self.always = {}  # a reply for each path
        self.paths, self.faults = [], []
        self.bodies, self._replies = defaultdict(list), defaultdict(deque)

    def restart(self, engine, name):
        self._app = app_of(engine, name=name, api_key=KEY)

    def list_models(self, **contexts):
        self.always[MODELS] = JSONResponse({"data": [{"id": id, "max_model_len": n} for id, n in contexts.items()]})

    def reply(self, reply):
        """To the next chat request."""
        self._replies[CHAT].append(reply)
        return reply

    def stream(self, *events):
        return self.reply(Stream(*events))

    def say(self, text):
        self.stream(token(text), ending(), DONE)

    @property
    def chats(self):
        return self.bodies[CHAT]

    async def __call__(self, scope, receive, send):
        self.paths.append(scope["path"])
        path = scope["path"].removeprefix(PREFIX)
        body = await Request(scope, receive).body()
        if path == "/fault":
            self.faults.append(body.decode())
            return await Response()(scope, receive, send)
        if body:
            self.bodies[path].append(fields := json.loads(body))
            body = json.dumps(fields | self.changes).encode() if path == CHAT else body
        reply = self._replies[path].popleft() if self._replies[path] else self.always.get(path) or _OWN.get(path)
        if reply:
            return await reply(scope, receive, send)
        unread = [{"type": "http.request", "body": body}]

        async def replay():
            return unread.pop() if unread else await receive()

        headers = [*scope["headers"], *([] if self.is_locked else [(b"x-api-key", KEY.encode())])]
        return await self._app(scope | {"path": path, "headers": headers}, replay, send)


# Each page reports its script errors and its breaches of the content policy, such as a request to anywhere else.
_WATCH = """
for (const type of ["error", "unhandledrejection", "securitypolicyviolation"]) {
  addEventListener(type, (event) => {
    navigator.sendBeacon("fault", `${type}: ${event.message ?? event.reason ?? event.blockedURI}`);
  });
}
"""
_OWN = {
    "/blank": HTMLResponse("<title>Blank</title>"),
    "/watch.js": Response(_WATCH, media_type="text/javascript"),
    "/": HTMLResponse(
        (Path(static.__file__).with_name("page") / "index.html")
        .read_text()
        .replace("</title>", '</title><script src="watch.js"></script>'),
        headers=static.HEADERS,
    ),
}


@contextlib.contextmanager
def staging(engine):
    stage = Stage(engine)
    runner = listening.server_for(stage)
    with listening.listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=runner.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            with Server(listening.url_of(listener), KEY) as stage.server:
                yield stage
        finally:
            runner.should_exit = runner.force_exit = True
            thread.join(PATIENCE)
