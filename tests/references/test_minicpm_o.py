"""MiniCPM-o has no reference that can be installed, so here it is held to its own answers."""

from dataclasses import replace

import numpy as np

from antiphon.protocol.duplex import DuplexRequest, Reaction, Unit
from antiphon.protocol.parts import Audio, Picture
from antiphon.protocol.sampling import SamplingParams
from tests.models.served import FLOAT32, Served, chat
from tests.models.spread import Spread
from tests.references.media import patches, tones


def test_stages_on_workers_of_their_own_answer_a_batch_as_one_worker_answers_each(tiny_minicpm_o):
    later = (SamplingParams(temperature=0, max_tokens=30),)
    requests = [
        replace(chat(part, voice="default"), later_stages=later, is_streamed=is_streamed)
        for part, is_streamed in [("Hi", True), (Audio(tones(1.3)), False), (Picture(patches(40, 60)), False)]
    ]
    with Served(tiny_minicpm_o, **FLOAT32) as served:
        alone = [*map(served.one, requests)]
    units = [Unit(second) for second in tones(2).reshape(2, -1)]
    with Spread(tiny_minicpm_o, devices={0: (0,), 1: (1,), 2: (2,)}, **FLOAT32) as spread:
        apart = spread.all(requests)
        [talk] = spread.run(spread.ask(DuplexRequest(temperature=0), units))
    assert len({reply.text for reply in alone}) == len(requests)
    for reply, expected in zip(apart, alone, strict=True):
        assert reply.tokens == expected.tokens and reply.samples.std() > 0.01
        np.testing.assert_array_equal(reply.samples, expected.samples)
    assert [bool(each.text and each.samples.any()) for each in talk.only(Reaction)] == [True, True]
