import sys

import torch

from antiphon.engine.span import Mask, Span
from tests.engine.rig import Rig
from tests.engine.test_scheduler import generate, text


def block(rig, rows):
    return Span.of(torch.ones(rows, rig.decoder.width), mask=Mask.FULL)


def test_a_repeated_probe_makes_no_more_calls_for_having_more_rows(tiny_llama):
    rig = Rig(tiny_llama)
    rig.decoder.forward = lambda x, *_: x

    async def calls(rows):
        names = []
        with rig.kv() as kv:
            await kv.feed(text(rows, 5), outputs=0)
            await kv.probe(span := block(rig, rows))
            sys.setprofile(lambda frame, *_: names.append(frame.f_code.co_filename))
            try:
                await kv.probe(span)
            finally:
                sys.setprofile(None)
        return sum(name.endswith(("kv.py", "span.py", "batch.py", "pages.py", "paged.py")) for name in names)

    async def both():
        return [await calls(20), await calls(480)]

    few, many = rig.run(both())
    assert 0 < many < 2 * few


def test_a_probes_spare_pages_are_given_up_before_anyone_is_preempted(tiny_llama):
    rig = Rig(tiny_llama, pages=10)

    async def scenario():
        with rig.kv() as kv:
            await kv.feed(text(0, 5), outputs=0)
            first = await kv.probe(block(rig, 120))
            await generate(rig, [text(9, 120)], 0)
            return torch.equal(first, await kv.probe(block(rig, 120)))

    assert rig.run(scenario()) and not rig.scheduler.preemptions
    rig.assert_idle()
