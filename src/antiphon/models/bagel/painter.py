"""Draws and edits: reads the commission, plans if asked to, and denoises under guidance."""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace

from antiphon.models.bagel.denoiser import Canvas
from antiphon.models.bagel.flow import EDIT, NEW_PICTURE, UNDER_OMNI, Flow
from antiphon.models.bagel.prompts import CLOSER, OPENER, Commission, token_of, unwrapped
from antiphon.models.bagel.thinker import Thinker
from antiphon.models.bagel.vae import STRIDE
from antiphon.plugin import (
    MAX_PICTURES,
    ChatRequest,
    CompletionRequest,
    Drawing,
    EngineConfig,
    Event,
    Finished,
    Generation,
    InvalidRequest,
    Kv,
    LimitExceeded,
    Prompt,
    SamplingParams,
    Scope,
    Sink,
    Span,
    Stage,
    Started,
    Turn,
    fit,
    given,
)

_PLAN_TOKENS = 1000


@dataclass(frozen=True)
class _DrawJob:
    system: list[Span]
    pictures: list[Span]
    text: Span
    negative: list[Span]
    plan: SamplingParams | None  # If it thinks first
    flow: Flow
    grid: tuple[int, int]
    previews: int

    @property
    def spans(self) -> list[Span]:
        return [*self.system, *self.pictures, self.text]


def _rows(spans: Sequence[Span]) -> int:
    return sum(len(span.tokens) for span in spans)


def limited(params: SamplingParams, *limits: int | None) -> SamplingParams:
    if not (given := [each for each in (params.max_tokens, *limits) if each is not None]):
        return params
    return replace(params, max_tokens=min(given), min_tokens=min(params.min_tokens, *given))


class Painter:
    def __init__(self, thinker: Thinker, flags: EngineConfig, denoiser: Stage[Canvas, Kv]) -> None:
        self._denoiser = denoiser
        self._thinker, self._pictures, self._flags = thinker, thinker.pictures, flags
        self._opener, self._closer = (token_of(thinker.tokenizer, name) for name in (OPENER, CLOSER))
        self.side = self._pictures.for_vae.longest

    async def draw(
        self, scope: Scope, request: ChatRequest | CompletionRequest, drawing: Drawing, out: Sink[Event]
    ) -> None:
        job = await asyncio.to_thread(self._prepare, scope, request, drawing)
        await out.send(Started(tuple(self._prompt(job).tokens), _rows(job.pictures)))
        seed = secrets.randbits(63) if request.sampling.seed is None else request.sampling.seed
        with Kv(self._thinker.scheduler, scope) as first:
            await first.feed(*job.spans, outputs=0)
            caches = [first.fork() for _ in range(request.sampling.n)]
        async with asyncio.TaskGroup() as choices:
            for choice, kv in enumerate(caches):
                choices.create_task(self._draw_one(scope, job, kv, choice, seed + choice, out))

    def _prepare(self, scope: Scope, request: ChatRequest | CompletionRequest, drawing: Drawing) -> _DrawJob:
        if request.sampling.n > MAX_PICTURES:
            raise InvalidRequest(f"The limit for `n` is {MAX_PICTURES} pictures.", "n")
        unfit: dict[str, object] = {request.grammar.param: True} if request.grammar else {}
        if isinstance(request, ChatRequest):
            unfit |= {"tools": request.tools, "continue_final_message": request.continue_final_message}
        if param := next(filter(unfit.get, unfit), None):
            raise InvalidRequest(f"`{param}` cannot be joined with a request for a picture.", param)
        commission = Commission.of(request)
        grid = self._grid(commission, drawing)
        system = [self._turn(commission.system)] if commission.system else []
        pictures: list[Span] = []
        for picture in commission.pictures:
            for block in (self._pictures.clean, self._pictures.seen):
                pictures.append(block(scope, picture.pixels, _rows(system) + len(pictures)))
        negative = [self._turn(unwrapped(drawing.negative_prompt))] if drawing.negative_prompt else []
        defaults = UNDER_OMNI if self._flags.omni else EDIT if pictures else NEW_PICTURE
        flow = replace(defaults, step_cache=self._flags.step_cache).overridden(drawing, request.options)
        job = _DrawJob(
            system, pictures, self._turn(commission.text), negative, None, flow, grid, drawing.partial_images
        )
        longest = max(_rows(job.spans) + 2 * commission.thinks, _rows([*system, *pictures, *negative]))
        if (room := self._thinker.context - longest - (needed := grid[0] * grid[1] + 2)) < commission.thinks:
            raise LimitExceeded(
                f"The prompt's {longest} tokens and the picture's {needed} are over this model's maximum "
                f"context length, a limit of {self._thinker.context} tokens (--max-model-len).",
                code="context_length_exceeded",
            )
        return replace(job, plan=self._plan_settings(request, job, room)) if commission.thinks else job

    def _grid(self, commission: Commission, drawing: Drawing) -> tuple[int, int]:
        usual = (self.side, self.side)
        if commission.pictures:
            usual = self._pictures.for_vae.size(commission.pictures[-1].pixels.shape[:2])
        asked = {"height": drawing.height, "width": drawing.width}
        for name, side in asked.items():
            if side is not None and not 1 <= side // STRIDE <= self.side // STRIDE:
                message = f"A picture's {name} must be from {STRIDE} to {self.side}, not {side}."
                raise InvalidRequest(message, name)
        return (drawing.height or usual[0]) // STRIDE, (drawing.width or usual[1]) // STRIDE

    def _plan_settings(
        self, request: ChatRequest | CompletionRequest, job: _DrawJob, room: int
    ) -> SamplingParams:
        budget = request.thinking_budget if isinstance(request, ChatRequest) else None
        is_open, thinker = budget is None and request.sampling.max_tokens is None, self._thinker
        params = limited(request.sampling, room, _PLAN_TOKENS if is_open else budget)
        params = params.with_defaults(thinker.sampling_defaults)
        return fit(params, Prompt(job.spans).tokens, thinker.context, thinker.vocabulary, None)

    def _turn(self, text: str) -> Span:
        return Span([self._opener, *self._thinker.tokenizer.encode_plain(text), self._closer])

    def _prompt(self, job: _DrawJob) -> Prompt:
        opening = [Span([self._opener])] if job.plan else []
        return Prompt([*job.spans, *opening], turn=Turn(self._thinker.chat.turn.reasoning))

    async def _draw_one(
        self, scope: Scope, job: _DrawJob, kv: Kv, choice: int, seed: int, out: Sink[Event]
    ) -> None:
        finished = Finished(choice, "stop", kv.cached_rows, queued_seconds=scope.queued_seconds)
        if job.plan:
            finished = await self._plan(kv, job.plan, self._prompt(job), finished, out)
        branches = [kv, *await self._guidance_branches(kv, job)]
        await self._denoiser(
            scope, Canvas(job.flow, job.grid, job.previews, choice, seed), given(*branches), out
        )
        await out.send(finished)

    async def _plan(
        self, kv: Kv, params: SamplingParams, prompt: Prompt, finished: Finished, out: Sink[Event]
    ) -> Finished:
        """Write the plan, and leave it in `kv` as a closed turn, even if it was cut short."""
        thinker, tokens = self._thinker, []
        with kv.fork() as draft:
            generation = Generation(draft, thinker.tokenizer, prompt, params, thinker.eos, finished.choice)
            async for delta in generation.deltas((await draft.feed(prompt.spans[-1])).kept_scores()):
                tokens += [] if delta.token_id in thinker.eos else [delta.token_id]
                await out.send(delta)
        await kv.feed(Span([self._opener, *tokens, self._closer]), outputs=0)
        return replace(
            finished, reason=generation.reason, reasoning_tokens=generation.parser.reasoning_tokens
        )

    async def _guidance_branches(self, kv: Kv, job: _DrawJob) -> list[Kv]:
        """The context without its text; then, if that differs from the whole, without pictures and plan."""
        if not any(map(job.flow.is_guided, job.flow.times()[:-1])):
            return []
        recipes = [(job.system + job.pictures, job.negative)]
        if job.flow.cfg_img_scale > 1 and (job.pictures or job.plan):
            recipes.append((job.system, [job.text]) if job.pictures else (job.spans, []))
        branches = [kv.fork() for _ in recipes]
        for branch, (kept, added) in zip(branches, recipes, strict=True):
            await branch.cut(_rows(kept))
            if added:
                await branch.feed(*added, outputs=0)
        return branches
