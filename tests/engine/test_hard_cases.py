"""What the large omni models will ask of the engine, on a tiny decoder and against transformers."""

import asyncio
from inspect import signature

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from antiphon.engine.scope import Scope
from antiphon.engine.span import Mask, Span
from antiphon.kernels.reference import TorchBackend
from tests.engine.rig import Rig, logits_alone

FLOAT = TorchBackend(torch.device("cpu"), torch.float32)
TOKENS = list(range(10, 70))
TEXT_END, PAD = 5, 6


@pytest.fixture(scope="module")
def oracle(tiny_llama):
    return AutoModelForCausalLM.from_pretrained(tiny_llama).requires_grad_(False)


@pytest.mark.parametrize("words", [1, 5])
@pytest.mark.parametrize("pause", [0, 0.01])
def test_a_talker_waits_for_its_thinker_and_gets_the_end_once(tiny_llama, words, pause):
    rig = Rig(tiny_llama)

    async def scenario():
        async with Scope() as scope:

            async def think(out):
                kv = rig.kv(scope)
                for token in TOKENS[:words]:
                    await kv.feed(Span([token]))
                    await asyncio.sleep(pause)
                    await out.send(token)

            async def trailing():
                async for token in scope.stream(think):
                    yield token
                yield TEXT_END
                while True:
                    yield PAD

            kv, rows = rig.kv(scope), trailing()
            for _ in range(8):
                output = await kv.feed(Span.of(2 * rig.decoder.embed([await anext(rows)])))
            return output.logits[0]

    heard = [*TOKENS[:words], TEXT_END, *[PAD] * 8][:8]
    assert torch.equal(
        rig.run(scenario()), logits_alone(tiny_llama, [Span.of(2 * rig.decoder.embed(heard))])[0]
    )
    rig.assert_idle()


def test_a_window_cut_from_the_middle_of_a_live_cache(tiny_llama, oracle):
    rig = Rig(tiny_llama, backend=FLOAT)

    async def scenario():
        with rig.kv() as kv, rig.kv() as later:
            await kv.feed(Span(TOKENS))
            with kv.fork() as untouched:
                await kv.cut(7, 30)
                await kv.shift(7, -23)
                outputs = [await each.feed(Span([9])) for each in (kv, untouched)]
            outputs.append(await later.feed(Span([*TOKENS[:7], *TOKENS[30:], 9])))
        return [output.logits[0] for output in outputs]

    windowed, untouched, recomputed = rig.run(scenario())
    whole, cache = DynamicCache(), DynamicCache()
    name = "cache" if "cache" in signature(oracle.forward).parameters else "past_key_values"  # By version
    oracle(torch.tensor([TOKENS]), **{name: whole})
    for index, layer in enumerate(whole.layers):
        turn = oracle.model.rotary_emb(layer.keys, torch.full((1, 30), -23))
        kept, _ = apply_rotary_pos_emb(layer.keys[:, :, 30:], layer.keys[:, :, 30:], *turn)
        values = torch.cat([layer.values[:, :, :7], layer.values[:, :, 30:]], 2)
        cache.update(torch.cat([layer.keys[:, :, :7], kept], 2), values, index)
    for ours, theirs in [
        (windowed, oracle(torch.tensor([[9]]), **{name: cache})),
        (untouched, oracle(torch.tensor([[*TOKENS, 9]]))),
        (
            recomputed,
            oracle(torch.tensor([[*TOKENS[:7], *TOKENS[30:], 9]])),
        ),  # The edited pages stay private.
    ]:
        torch.testing.assert_close(ours, theirs.logits[0, -1], rtol=0, atol=1e-4)
    rig.assert_idle()


def test_three_guidance_branches_forked_from_one_context(tiny_llama, oracle):
    rig, contexts = Rig(tiny_llama, backend=FLOAT), [60, 40, 33]
    noises = torch.randn(2, 9, 54, generator=torch.Generator().manual_seed(0))

    async def velocity(kv, noise):
        context = len(kv)
        output = await kv.feed(Span.of(noise, [kv.next_position] * 9, Mask.FULL), outputs=9)
        await kv.cut(context)
        return output.hidden

    async def scenario():
        async with Scope() as scope:
            whole = rig.kv(scope)
            await whole.feed(Span(TOKENS), outputs=0)
            branches = [whole.fork() for _ in contexts]
            for branch, length in zip(branches, contexts, strict=True):
                await branch.cut(length)
            assert rig.scheduler.pool.size - rig.scheduler.pool.available == 4
            return [
                await asyncio.gather(*(velocity(branch, noise) for branch in branches)) for noise in noises
            ]

    steps = rig.run(scenario())
    assert rig.batches == [[60], [9, 9, 9], [9, 9, 9]]
    for noise, results in zip(noises, steps, strict=True):
        for length, hidden in zip(contexts, results, strict=True):
            mask = torch.ones(length + 9, length + 9, dtype=torch.bool).tril()
            mask[length:] = True
            expected = oracle.model(
                inputs_embeds=torch.cat([oracle.model.embed_tokens(torch.tensor(TOKENS[:length])), noise])[
                    None
                ],
                position_ids=torch.tensor([[*range(length), *[length] * 9]]),
                attention_mask=mask[None, None],
            )
            torch.testing.assert_close(hidden, expected.last_hidden_state[0, length:], rtol=0, atol=1e-4)
    rig.assert_idle()


def test_a_stream_is_bounded_and_has_exactly_one_end():
    sent = []

    async def count(out):
        for number in range(100):
            await out.send(number)
            sent.append(number)

    async def fail(out):
        await out.send("before")
        raise OSError("broke")

    async def say(out):
        await out.send("all")

    async def scenario():
        async with Scope() as scope:
            unread, failing, done = scope.stream(count, capacity=3), scope.stream(fail), scope.stream(say)
            assert await anext(failing) == "before"
            with pytest.raises(OSError, match="broke"):
                await anext(failing)
            assert [item async for item in done] == ["all"]
        assert not scope.stages
        assert [await anext(unread) for _ in range(3)] == [0, 1, 2]
        for stream, end in (unread, asyncio.CancelledError), (failing, OSError), (done, StopAsyncIteration):
            with pytest.raises(end):
                await anext(stream)

    asyncio.run(scenario())
    assert sent == [0, 1, 2]
