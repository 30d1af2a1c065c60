"""The real application, behind a layer that notes each request and can answer in its place."""

import asyncio
import contextlib
import json
from collections import defaultdict, deque

from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response

from forecheck.server.routes.chat_page import static
from support.servers import app_of, serving_app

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
    """A scripted stream. It sends no byte before its first event, and stays open until DONE, or None for a break."""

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
        self.chat_overrides = {}  # fields that replace those of each chat request
        self.fixed_replies = {}  # by path
        self.paths, self.faults = [], []
        self.bodies, self._replies = defaultdict(list), defaultdict(deque)

    def restart(self, engine, name):
        self._app = app_of(engine, name=name, api_key=KEY)

    def list_models(self, **contexts):
        self.fixed_replies[MODELS] = JSONResponse(
            {"data": [{"id": id, "max_model_len": n} for id, n in contexts.items()]}
        )

    def reply(self, reply):
        """Sets the reply to the next chat request."""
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
            body = json.dumps(fields | self.chat_overrides).encode() if path == CHAT else body
        reply = (
            self._replies[path].popleft()
            if self._replies[path]
            else self.fixed_replies.get(path) or _TEST_ROUTES.get(path)
        )
        if reply:
            return await reply(scope, receive, send)
        unread = [{"type": "http.request", "body": body}]

        async def replay():
            return unread.pop() if unread else await receive()

        headers = [*scope["headers"], *([] if self.is_locked else [(b"x-api-key", KEY.encode())])]
        return await self._app(scope | {"path": path, "headers": headers}, replay, send)


# Each page reports its script errors and its breaches of the content policy, such as a request to anywhere else.
_ERROR_REPORTER = """
for (const type of ["error", "unhandledrejection", "securitypolicyviolation"]) {
  addEventListener(type, (event) => {
    navigator.sendBeacon("fault", `${type}: ${event.message ?? event.reason ?? event.blockedURI}`);
  });
}
"""
_TEST_ROUTES = {
    "/blank": HTMLResponse("<title>Blank</title>"),
    "/watch.js": Response(_ERROR_REPORTER, media_type="text/javascript"),
    "/": HTMLResponse(
        (static.DIRECTORY / "index.html").read_text().replace("</title>", '</title><script src="watch.js"></script>'),
        headers=static.HEADERS,
    ),
}


@contextlib.contextmanager
def staging(engine):
    stage = Stage(engine)
    with serving_app(stage, KEY, drains=False) as stage.server:
        yield stage
