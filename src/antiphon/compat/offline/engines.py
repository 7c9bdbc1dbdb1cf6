"""`Omni` and `AsyncOmni`."""

import asyncio
import logging
import threading
import uuid
import weakref
from argparse import Namespace
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import as_completed
from contextlib import aclosing, closing
from dataclasses import fields, replace
from typing import Any, Self

from tqdm import tqdm

from antiphon.compat.deploy.resolve import resolve
from antiphon.compat.offline.outputs import Gatherer, OmniOutput, since
from antiphon.compat.offline.prompts import Prompt, read_prompt
from antiphon.compat.offline.stages import Sampling, Stage, as_stages, default_stages
from antiphon.executor.client import WorkerClient
from antiphon.protocol.config import EngineConfig
from antiphon.protocol.errors import AntiphonError, InvalidRequest
from antiphon.protocol.limits import MAX_STEP_SECONDS, Limits, MediaAccess
from antiphon.protocol.requests import ChatRequest, CompletionRequest
from antiphon.protocol.sampling import RequestOutputKind
from antiphon.server.service import Service


def _run_until_stopped(loop: asyncio.AbstractEventLoop) -> None:
    with closing(loop):
        loop.run_forever()


class _Base:
    def __init__(self, model: str | EngineConfig | None = None, **flags: Any) -> None:
        """Loads the model. `flags` are those of `antiphon serve`, with underscores."""
        if isinstance(model, EngineConfig):  # From the command, which has read its flags already
            flags = vars(model) | resolve(flags)
        else:
            flags = resolve({"model": model, "omni": True} | flags)
        config, limits, access = (
            kind(**{field.name: flags[field.name] for field in fields(kind) if field.name in flags})
            for kind in (EngineConfig, Limits, MediaAccess)
        )
        worker = WorkerClient(config, flags.get("max_step_seconds", MAX_STEP_SECONDS))  # type: ignore[arg-type]
        self._service = Service(worker, limits, access)  # type: ignore[arg-type]
        try:
            self.default_sampling_params_list = default_stages(config, worker.ready.result())  # type: ignore[arg-type]
        except BaseException:
            worker.close()
            raise
        self.num_stages = len(self.default_sampling_params_list)

    @classmethod
    def from_cli_args(cls, args: Namespace, **flags: Any) -> Self:
        return cls(**vars(args) | flags)

    async def _prepare(
        self, request_id: str, prompt: Prompt, stages: Sequence[Stage], modalities: Sequence[str] | None
    ) -> tuple[ChatRequest | CompletionRequest, Gatherer]:
        stages = stages or self.default_sampling_params_list
        request, modalities = await read_prompt(self._service, prompt, stages, modalities)
        text = request.prompt if isinstance(request, CompletionRequest) else None
        blank = OmniOutput(request_id, prompt=text if isinstance(text, str) else None)
        return request, Gatherer(blank, request.sampling.n, modalities, self.num_stages)

    def close(self) -> None:
        self._service.worker.close()

    def shutdown(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncOmni(_Base):
    _default_output_kind = RequestOutputKind.CUMULATIVE

    def __init__(self, model: str | EngineConfig | None = None, **flags: Any) -> None:
        super().__init__(model, **flags)
        self._aborts: dict[str, asyncio.Future[None]] = {}

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: Sampling = None,
        request_id: str = "",
        *,
        sampling_params_list: Sampling = None,
        output_modalities: Sequence[str] | None = None,
    ) -> AsyncGenerator[OmniOutput, None]:
        """Yields the text so far, or the list of audio pieces so far; last, each modality `finished`."""
        request_id = request_id or uuid.uuid4().hex
        if request_id in self._aborts:
            raise InvalidRequest(f"The request {request_id!r} is already running.", "request_id")
        aborted = self._aborts[request_id] = asyncio.get_running_loop().create_future()
        try:
            stages = as_stages(sampling_params_list or sampling_params)
            request, gatherer = await self._prepare(request_id, prompt, stages, output_modalities)
            manner = request.sampling.output_kind if stages else self._default_output_kind
            request = replace(request, is_streamed=manner != RequestOutputKind.FINAL_ONLY)
            latest: dict[str, OmniOutput] = {}

            def shown(output: OmniOutput) -> OmniOutput:
                earlier, latest[output.final_output_type] = latest.get(output.final_output_type), output
                return since(output, earlier) if manner == RequestOutputKind.DELTA else output

            async with aclosing(self._service.worker.run(request, aborted)) as events:
                async for event in events:
                    if (kind := gatherer.add(event)) and request.is_streamed:
                        yield shown(gatherer.output(kind))
            for output in gatherer.final_outputs(join_audio=False):
                yield shown(output)
        finally:
            del self._aborts[request_id]

    async def abort(self, request_id: str) -> None:
        """Stops the work. The request's generator ends with what it has so far."""
        if (aborted := self._aborts.get(request_id)) and not aborted.done():
            aborted.set_result(None)


class Omni(_Base):
    def __init__(self, model: str | EngineConfig | None = None, **flags: Any) -> None:
        super().__init__(model, **flags)
        # A loop of its own, so that it also works where one is already running, as in a notebook.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=_run_until_stopped, args=[self._loop], name="omni", daemon=True).start()
        weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params_list: Sampling = None,
        *,
        py_generator: bool = False,
        use_tqdm: bool = True,
    ) -> list[OmniOutput] | Iterator[OmniOutput]:
        """One output for each prompt and modality. A prompt that fails gets one output, with `error` set."""
        batch = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        outputs = self._outputs(batch, as_stages(sampling_params_list), use_tqdm)
        if py_generator:
            return outputs
        return sorted(outputs, key=lambda output: int(output.request_id.partition("_")[0]))

    def _outputs(
        self, prompts: Sequence[Prompt], stages: Sequence[Stage], use_tqdm: bool
    ) -> Iterator[OmniOutput]:
        with tqdm(desc="Prompts", total=len(prompts), disable=not use_tqdm) as bar:
            answers = [
                asyncio.run_coroutine_threadsafe(
                    self._answer(f"{index}_{uuid.uuid4()}", prompt, stages, bar.set_postfix_str), self._loop
                )
                for index, prompt in enumerate(prompts)
            ]
            try:
                for answer in as_completed(answers):
                    bar.update()
                    yield from answer.result()
            finally:
                for answer in answers:
                    answer.cancel()

    async def _answer(
        self, request_id: str, prompt: Prompt, stages: Sequence[Stage], show: Callable[[str], None]
    ) -> list[OmniOutput]:
        try:
            request, gatherer = await self._prepare(request_id, prompt, stages, None)
            async for event in self._service.worker.run(request):
                if gatherer.add(event) == "image" and gatherer.progress:
                    show("step {}/{}".format(*gatherer.progress))
        except AntiphonError as error:
            logging.getLogger(__name__).warning("Prompt %s failed: %s", request_id, error.message)
            return [OmniOutput(request_id, error=error.message)]
        return list(gatherer.final_outputs(join_audio=True))
