"""What prompt-lookup speculation gains: the same requests with it and without, in turns, in this process."""

import argparse
import asyncio
import statistics
import time
import uuid

from antiphon.protocol.config import EngineConfig
from antiphon.protocol.parts import Message
from antiphon.protocol.requests import ChatRequest
from antiphon.protocol.sampling import SamplingParams
from benchmarks.gpu.driver import ask, running
from benchmarks.harness.report import print_machine, print_table
from benchmarks.inputs import texts

WORK = {
    "A question": texts.QUESTIONS[1],
    "A story": "Write a short story about a dog.",
    "A summary": f"Summarise this in two sentences: {texts.PARAGRAPHS[6]}",
    "Correcting a text": f"Correct any mistakes in this text: {texts.PARAGRAPHS[5]}",
}


async def compare(config: EngineConfig, rounds: int) -> None:
    rows, sampling = [], SamplingParams(temperature=0, max_tokens=64)
    async with running(config) as model:
        for title, question in WORK.items():
            seconds, answers = {False: [], True: []}, set()
            for guesses in (False, True) * rounds:
                model.llm._guesses, start = guesses, time.perf_counter()
                messages = (Message("user", (question,)),)
                request = ChatRequest(messages=messages, sampling=sampling, cache_salt=uuid.uuid4().hex)
                answers.add(tuple((await ask(model, request)).tokens))
                seconds[guesses].append(time.perf_counter() - start)
            if len(answers) > 1:
                raise RuntimeError("Speculation changed the answer.")
            plain, guessed = map(statistics.median, seconds.values())
            rows.append([title, f"{plain:.2f} s", f"{guessed:.2f} s", f"{plain / guessed:.2f}×"])
    print_table(["Whole request", "Without", "With", "Ratio"], rows)
    print_machine("antiphon")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization", choices=("int8", "int4"), default="int8")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    asyncio.run(compare(EngineConfig(args.model, device="cpu", quantization=args.quantization), args.rounds))


if __name__ == "__main__":
    main()
