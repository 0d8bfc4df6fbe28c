"""Serves one completion: admits it, tokenizes it off both the event loop and the engine's thread, runs it."""

import hashlib
import json
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import PurePath
from typing import Any, TypeVar

from hicache import HiCache, InputError
from hicache.engine import Engine, Model, Output, Request
from hicache.engine.decoding.text import Codec
from hicache.engine.server.apis.choices import Choice, Piece, echo
from hicache.engine.server.apis.errors import ApiError
from hicache.engine.server.apis.protocol import (
    MAX_CHOICES,
    MAX_SCORED_CHARS,
    Addressed,
    Chat,
    CloseSession,
    Completion,
    Detokenize,
    Prefetch,
    Prompt,
    Tokenize,
)
from hicache.engine.server.apis.replies import ChatReply, CompletionReply
from hicache.engine.server.apis.usage import Sessions, token_counts, usage
from hicache.engine.server.chat.template import Template
from hicache.engine.server.chat.tools import CallStream
from hicache.engine.server.constraints import Constraints, grammar_key
from hicache.engine.server.limits.admission import Admission, logprob_bytes
from hicache.engine.server.limits.quota import Claim, Client
from hicache.engine.server.limits.workers import Workers
from hicache.engine.server.loop import EngineLoop
from hicache.engine.server.metrics import Metrics
from hicache.engine.server.prefill import Prefill, PrefillClient, compute_into_store
from hicache.engine.server.recorder import TraceRecorder
from hicache.engine.server.transport import Sender

_DEFAULT_MAX_TOKENS = 16
# A body's fields that the engine takes as they are.
_SAMPLING = {
    *("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("n", "seed", "ignore_eos", "min_tokens", "stop_token_ids", "priority"),
}
# Echoing a token takes about as long as tokenizing so many bytes.
_ECHO_BYTES_PER_TOKEN = 32

Result = TypeVar("Result")


class Service:
    def __init__(
        self,
        name: str,
        model: Model,
        cache: HiCache,
        engine: Engine,
        max_requests: int,
        recorder: TraceRecorder | None = None,
        prefill: PrefillClient | None = None,
        require_salt: bool = False,
        sampling_defaults: Mapping[str, float] | None = None,
    ) -> None:
        self.name, self.cache, self.engine = name, cache, engine
        self.loop = EngineLoop(engine, cache)
        self.metrics = Metrics()
        self.sessions = Sessions()
        self.max_length = engine.max_length
        self.admission, self.workers = Admission(max_requests), Workers()
        self._context_length, self._vocab_size = model.context_length, model.vocab_size
        self._recorder, self._require_salt = recorder, require_salt
        self._defaults = sampling_defaults or {}
        self.remote = prefill
        self._codec, self._end_tokens = Codec(model.tokenizer), model.eos_token_ids
        self._template, self._constraints = Template(self._codec), Constraints(model)

    @property
    def open_requests(self) -> int:
        return self.admission.open_requests

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.name, PurePath(self.name).name):
            message = f"model is {name[:128]!r}, but this server has only {self.name!r}"
            raise ApiError(404, message, "model", "model_not_found")

    async def hint(self, body: Prefetch, sender: Sender, tell: Callable[..., None]) -> None:
        """Call `tell(tokens, salt=...)` for each prompt, on the engine's thread."""
        client = Client(sender.address, body.client_name)
        with self._admit(body, client, 1):
            requests = await self._work(
                client, sender.body_bytes, lambda: [self._checked(body, p) for p in self._prompts(body)]
            )
            for request in requests:
                with _refusing():
                    await self.loop.call(partial(tell, request.prompt, salt=request.salt))

    async def prefill(self, body: Prefill, sender: Sender) -> AsyncGenerator[dict[str, Any], None]:
        """Compute prompts into the store, for a decode server."""
        client = Client(sender.address, body.client_name)
        with self._admit(body, client, len(body.prompt)) as memory:
            requests = await self._work(
                client,
                sender.body_bytes,
                lambda: [self._checked(body, p, client=body.user) for p in self._prompts(body)],
            )
            async with aclosing(compute_into_store(body, requests, memory, self.loop, self.cache)) as events:
                async for event in events:
                    yield event

    async def tokenize(self, body: Tokenize, sender: Sender) -> list[int]:
        if len(body.prompt) > 1:
            raise ApiError(400, f"prompt has {len(body.prompt)} texts; give one", "prompt")
        return await self._convert(body, sender, sender.body_bytes, lambda: next(self._prompts(body)))

    async def detokenize(self, body: Detokenize, sender: Sender) -> str:
        def decode() -> str:
            if (largest := max(body.tokens, default=0)) >= self._vocab_size:
                raise InputError(f"tokens has {largest}; token ids run from 0 to {self._vocab_size - 1}")
            return self._codec.decode(body.tokens, special=True)

        if len(body.tokens) > self.max_length:
            raise ApiError(
                400, f"tokens has {len(body.tokens):,} ids; give at most {self.max_length:,}", "tokens"
            )
        return await self._convert(body, sender, len(body.tokens) * _ECHO_BYTES_PER_TOKEN, decode)

    async def _convert(
        self, body: Addressed, sender: Sender, size_bytes: int, work: Callable[[], Result]
    ) -> Result:
        self.check_model(body.model)
        client = Client(sender.address, body.client_name)
        with self.admission.admit(client, 1):
            return await self._work(client, size_bytes, work)

    async def close_session(self, body: CloseSession) -> bool:
        self.check_model(body.model)
        return await self.loop.call(partial(self.cache.close_session, _session_name(body)))

    async def complete(self, body: Completion | Chat, sender: Sender) -> AsyncGenerator[dict[str, Any], None]:
        """Yield the whole reply or, for a stream, its events. Closing this aborts the request."""
        arrived = time.perf_counter()
        chat = isinstance(body, Chat)
        each = body.choices_per_prompt
        client = Client(sender.address, body.client_name)
        echoed = body.prompt if isinstance(body, Completion) and body.echo else None
        with self._admit(body, client, each * (1 if isinstance(body, Chat) else len(body.prompt))) as memory:
            requests = await self._prepare(body, client, sender.body_bytes)
            if echoed:
                self.admission.reserve_echo(memory, requests)
            choices = [self._choice(body, request) for request in requests for _ in range(each)]
            scored = requests[0].logprobs is not None
            reply = (ChatReply if chat else CompletionReply)(
                self.name, self._codec, logprobs=scored, token_ids=body.return_token_ids
            )
            sent = await self.remote.send(requests, self.loop, self.cache) if self.remote else {}
            pieces, left = [Piece() for _ in choices], len(choices)
            echoes: dict[int, Piece] = {}
            piece_bytes = [0] * len(choices)
            with self._recording(choices), self.loop.submit(requests, memory) as submission:
                while left:
                    number, output = await submission.next()
                    index = number * each + output.index
                    choice, piece = choices[index], pieces[index]
                    if choice.finished:
                        continue
                    if self.remote and output.hit and (promised := sent.pop(number, 0)):
                        self.remote.settle(promised, output.hit)
                    _raise_failure(body, output)
                    first = choice.hit is None
                    if first:
                        self.metrics.first_token.observe(time.perf_counter() - arrived)
                        if echoed:
                            if number not in echoes:
                                echoes[number] = await self._echo(client, echoed[number], choice, output)
                            choice.follow(echoes[number])
                            piece.extend(echoes[number])
                    piece.extend(choice.add(output))
                    piece_bytes[index] += logprob_bytes(output.logprobs)
                    if body.score_choices:
                        # Its tokens may begin with the end of the prompt.
                        piece.text, piece.finish_reason = body.score_choices[output.index], "stop"
                    if choice.finished:
                        left -= 1
                        self.loop.abort(output)
                    if body.stream and (first or piece.text or piece.calls or choice.finished):
                        pieces[index] = Piece()
                        event = reply.event(index, piece)
                        if body.stream_options.continuous_usage_stats:
                            event["usage"] = token_counts(len(choice.request.prompt), len(choice.tokens))
                        yield event
                        memory.add(-piece_bytes[index])
                        piece_bytes[index] = 0
            diverged_at = self._divergence(body, sender.address, choices[0])
            counts = usage(choices, each, diverged_at, self.cache.page_size)
            self.metrics.duration.observe(time.perf_counter() - arrived)
            if not body.stream:
                yield reply.whole(pieces, counts)
            elif body.stream_options.include_usage:
                yield reply.usage_event(counts)

    async def _prepare(self, body: Completion | Chat, client: Client, body_bytes: int) -> list[Request]:
        requests, key = await self._work(
            client, body_bytes, lambda: (self._requests(body, client.address), grammar_key(body))
        )
        if key is None:
            return requests
        grammar = await self._constraints.grammar(body, key, client)
        return [replace(request, grammar=grammar) for request in requests]

    async def _echo(self, client: Client, given: Prompt, choice: Choice, output: Output) -> Piece:
        prompt = choice.request.prompt
        work = partial(echo, self._codec, given, prompt, output.prompt_logprobs)
        return await self._work(client, len(prompt) * _ECHO_BYTES_PER_TOKEN, work)

    def _choice(self, body: Completion | Chat, request: Request) -> Choice:
        calls, continues = None, True
        if isinstance(body, Chat):
            calls = CallStream(text_is_json=bool(body.response_format)) if body.may_call else None
            # A grammar counts a first token's leading space, which some tokenizers drop from a text's start.
            continues = body.continue_final_message or request.grammar is not None
        return Choice(
            request,
            self._codec,
            body.stop,
            continues_prompt=continues,
            end_tokens=self._end_tokens,
            calls=calls,
        )

    @contextmanager
    def _admit(self, body: Addressed, client: Client, count: int) -> Iterator[Claim]:
        """Hold `count` places in the queue. Yields the claim on memory for the reply."""
        self.loop.check()
        self.check_model(body.model)
        if self._require_salt and not body.cache_salt:
            way_out = "through sglang-router, send a chat's as metadata.cache_salt"
            raise ApiError(
                400, f"cache_salt is missing, and this server requires one; {way_out}", "cache_salt"
            )
        if count > (most := min(MAX_CHOICES, self.admission.max_requests)):
            raise ApiError(400, f"n times the number of prompts is {count}; it must be at most {most}", "n")
        with self.admission.admit(client, count), self.admission.replies.claim(client) as memory:
            yield memory

    @contextmanager
    def _recording(self, choices: list[Choice]) -> Iterator[None]:
        """Put each choice that ran into the trace, however it ends."""
        arrived_s = time.time()
        try:
            yield
        finally:
            for choice in choices:
                if self._recorder and choice.hit:
                    request = choice.request
                    self._recorder.record(
                        arrived_s=arrived_s,
                        prompt=request.prompt,
                        reply=choice.tokens,
                        salt=request.salt or "",
                        session=request.session,
                    )

    async def _work(self, client: Client, size_bytes: int, work: Callable[[], Result]) -> Result:
        with _refusing():
            return await self.workers.run(client, size_bytes, work)

    def _requests(self, body: Completion | Chat, address: str) -> list[Request]:
        if isinstance(body, Chat):
            logprobs, prompt_logprobs = body.top_logprobs if body.logprobs else None, None
        else:
            logprobs, prompt_logprobs = body.logprobs, body.logprobs if body.echo else None
        sampling = body.model_dump(include=_SAMPLING) | {"top_k": max(0, body.top_k)}
        sampling |= {
            name: value for name, value in self._defaults.items() if name not in body.model_fields_set
        }
        sampling["logit_bias"] = {int(token): bias for token, bias in body.logit_bias.items()}
        requests = []
        for prompt in self._prompts(body):
            max_tokens, choices = body.max_tokens, None
            if body.score_choices:
                prompt, choices = self._continuations(body, prompt, body.score_choices)
                max_tokens = 0
            elif max_tokens is None and isinstance(body, Completion) and not body.forms:
                max_tokens = max(body.min_tokens, min(_DEFAULT_MAX_TOKENS, self.max_length - len(prompt)), 1)
            request = self._checked(
                body,
                prompt,
                **sampling,
                max_tokens=max_tokens,
                choices=choices,
                logprobs=logprobs,
                prompt_logprobs=prompt_logprobs,
                client=body.client_name or address,
                session=_session_name(body) if body.session_id else None,
            )
            requests.append(request)
        return requests

    def _continuations(
        self, body: Addressed, prompt: list[int], texts: list[str]
    ) -> tuple[list[int], list[list[int]]]:
        self._checked(body, prompt)
        if (size := sum(map(len, texts))) > MAX_SCORED_CHARS:
            raise InputError(f"score_choices has {size:,} characters; give at most {MAX_SCORED_CHARS:,}")
        prompt, choices = self._codec.continuations(prompt, texts)
        for i, choice in enumerate(choices):
            if not 0 < len(choice) <= (room := self.max_length - len(prompt)):
                raise InputError(f"score_choices[{i}] has {len(choice):,} tokens; from 1 to {room:,} fit")
        return prompt, choices

    def _checked(self, body: Addressed, prompt: list[int], **fields: Any) -> Request:
        request = Request(prompt=prompt, salt=body.cache_salt or None, **{"max_tokens": 0, **fields})
        # With no `max_tokens`, a reply needs room for one.
        reply = 1 if request.max_tokens is None else request.max_tokens
        if len(prompt) + reply > self.max_length:
            raise self._too_long(body, f"{len(prompt):,} tokens", reply, fits=len(prompt) < self.max_length)
        self.engine.check(request)
        return request

    def _prompts(self, body: Completion | Chat | Prefetch | Prefill) -> Iterator[list[int]]:
        prompts: list[Prompt]
        messages = None
        if isinstance(body, Chat | Prefetch) and (messages := body.messages):
            continued = isinstance(body, Chat) and body.continue_final_message
            prompts = [
                self._template.render(
                    messages, body.tools, continued=continued, variables=body.template_variables
                )
            ]
        else:
            prompts = body.prompt  # type: ignore[union-attr]
        for prompt in prompts:
            if not isinstance(prompt, str):
                yield prompt
            elif self._codec.exceeds(prompt, self.max_length):
                raise self._too_long(body, f"{len(prompt):,} characters", 0, fits=False)
            else:
                yield self._codec.encode(prompt, rendered=bool(messages))

    def _too_long(self, body: Addressed, size: str, reply: int, *, fits: bool) -> ApiError:
        prompt = "messages" if getattr(body, "messages", None) else "prompt"
        cap = "max_completion_tokens" if getattr(body, "max_completion_tokens", None) else "max_tokens"
        what = f"{cap} is {reply:,} and {prompt} has {size}" if fits else f"{prompt} has {size}"
        limit = "the context" if self.max_length == self._context_length else "the server's --device-size"
        message = f"{what}, but {limit} holds {self.max_length:,} tokens of prompt and reply; give fewer"
        return ApiError(400, message, cap if fits else prompt, "context_length_exceeded")

    def _divergence(self, body: Completion | Chat, address: str, choice: Choice) -> int | None:
        if not body.session_id:
            return None
        key = (address, body.user, body.cache_salt, body.session_id)
        return self.sessions.advance(key, choice.request.prompt, choice.tokens)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        # The library's messages begin with the field's name.
        raise ApiError(400, str(error), str(error).partition(" ")[0]) from None


def _raise_failure(body: Completion | Chat, output: Output) -> None:
    if isinstance(output.error, InputError):
        raise ApiError(400, str(output.error), next(iter(body.forms), "tools"))
    if output.error:
        raise ApiError(500, f"this request failed: {output.error}")


def _session_name(body: Completion | Chat | CloseSession) -> str:
    """The cache's name for a session. Under another salt or user, the same id is another session."""
    return hashlib.sha256(json.dumps([body.cache_salt, body.user, body.session_id]).encode()).hexdigest()
