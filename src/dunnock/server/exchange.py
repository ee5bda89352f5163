"""One request for text, from its first byte to the last of its answer."""

import asyncio
import time

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from dunnock.server.answers import Answer, event
from dunnock.server.errors import CLIENT_LEFT, ApiError, as_api_error
from dunnock.server.service import Service
from dunnock.server.values import body_of
from dunnock.tools.desk import Job

_SLICE_BYTES = 1 << 16
_EVENTS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class Exchange(Response):
    """It holds a place until its answer is sent, or its client has left."""

    def __init__(self, service: Service, *, is_chat: bool) -> None:
        super().__init__()
        self._service, self._is_chat = service, is_chat
        self._started = time.perf_counter()
        self._has_begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, status, metrics = send, CLIENT_LEFT, self._service.metrics
        try:
            await self._in_a_place(Request(scope, receive))
            status = 200
            metrics.seconds.observe(time.perf_counter() - self._started)
        except Exception as error:
            failure = as_api_error(error)
            status = failure.status
            if self._has_begun:
                await self._write(event(failure.body()))
            else:
                await failure.response()(scope, receive, send)
        finally:
            metrics.requests.labels(scope["path"], status).inc()
        if self._has_begun:  # only now, so that a client's next request finds the place free
            await send({"type": "http.response.body"})

    async def _in_a_place(self, request: Request) -> None:
        service = self._service
        if service.taken >= service.places:
            raise ApiError(
                f"The server has {service.places} requests already, which is its limit. Try again "
                "shortly.",
                status=429,
                code="rate_limit_exceeded",
                headers={"Retry-After": "1"},
            )
        service.taken += 1
        try:
            body = await body_of(request)
            answering = asyncio.create_task(self._answer(body))
            leaving = asyncio.ensure_future(request.receive())  # all that can follow a body
            leaving.add_done_callback(lambda _: answering.cancel())
            try:
                await answering
            except asyncio.CancelledError:
                if leaving.done():
                    raise ClientDisconnect from None
                raise
            finally:
                leaving.cancel()
        finally:
            service.taken -= 1

    async def _answer(self, body: bytes) -> None:
        service = self._service
        answer = await service.aside(lambda: service.prepared(body, is_chat=self._is_chat))
        work = answer.work
        service.metrics.prompt_tokens.inc(work.prompt_tokens)
        try:
            if work.ask.stream:
                await self._begin(_EVENTS)
            if work.scorings:
                await self._run(work.scorings)
            await (self._stream(answer) if work.is_live else self._send_whole(answer))
            if work.ask.stream:
                await self._write(answer.last_events())
        finally:
            service.metrics.completion_tokens.inc(work.completion_tokens)

    async def _run(self, jobs: list[Job]) -> None:
        with self._service.driver.running(jobs) as order:
            while not order.is_done:
                await order.next_change()
            order.check()

    async def _send_whole(self, answer: Answer) -> None:
        await self._run([request.job for request in answer.work.requests])
        if answer.work.ask.stream:
            await self._write(await self._service.aside(answer.ranked_events))
            return
        body = await self._service.aside(answer.whole)
        length = str(len(body)).encode()
        await self._begin([(b"content-type", b"application/json"), (b"content-length", length)])
        await self._write(body)

    async def _stream(self, answer: Answer) -> None:
        service, work, is_first = self._service, answer.work, True
        with service.driver.running([each.job for each in work.requests], work.news) as order:
            # In this order: the last news may come between the two looks.
            while not order.is_done or work.news:
                await order.next_change()
                if is_first and work.news:
                    is_first = False
                    service.metrics.first_token_seconds.observe(time.perf_counter() - self._started)
                if work.scorings:  # the events then hold whole prompts
                    await self._write(await service.aside(answer.fresh_events))
                else:
                    await self._write(answer.fresh_events())
                if work.has_backlog or (order.is_done and work.news):
                    await asyncio.sleep(0)
                    order.changed.set()
            order.check()

    async def _begin(self, headers: list[tuple[bytes, bytes]]) -> None:
        self._has_begun = True
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, content: bytes) -> None:
        """In slices, each of which waits for the client to take the last."""
        for start in range(0, len(content), _SLICE_BYTES):
            if start:
                await asyncio.sleep(0)  # others get a turn, and a client's leaving is seen
            part = content[start : start + _SLICE_BYTES]
            await self._send({"type": "http.response.body", "body": part, "more_body": True})
