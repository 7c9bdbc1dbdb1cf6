"""Is the vision model good enough for chat without pictures? Its answers beside the text model's.

The questions and their patterns are model-labelled. A pattern only looks for the expected fact, so
read the answers too.
"""

import argparse
import re
from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from benchmarks.harness.report import print_machine, print_table, progress

VISION_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
TEXT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
VOICE_PROMPT = "You are a helpful voice assistant. Answer in one or two short, plain sentences."


@dataclass(frozen=True)
class Question:
    turns: tuple[str, ...]  # User and assistant in turn. The history is fixed, so all models see the same.
    expected: str | None

    def passes(self, answer: str) -> bool:
        return self.expected is not None and re.search(self.expected, answer, re.IGNORECASE) is not None


def ask(*turns: str, expect: str | None = None) -> Question:
    return Question(turns, expect)


QUESTIONS = [
    ask("Hi, how are you today?"),
    ask("What's the capital of France?", expect="paris"),
    ask("How many days are there in a week?", expect=r"\b(7|seven)\b"),
    ask("What's twelve plus seven?", expect=r"\b(19|nineteen)\b"),
    ask("Who wrote Romeo and Juliet?", expect="shakespeare"),
    ask("Why is the sky blue?", expect="scatter"),
    ask("How long should I boil an egg?", expect=r"\b([3-9]|1[0-5]|five|six|seven|ten) minutes"),
    ask("How do you say thank you in Spanish?", expect="gracias"),
    ask("Tell me a joke."),
    ask("I can't sleep. Any tips?", expect="routine|schedule|caffeine|screen|relax|breath"),
    ask("What can I make for dinner with eggs and cheese?", expect="omelet|scrambl|frittata|quiche"),
    ask("What's the biggest planet in the solar system?", expect="jupiter"),
    ask("What does the word generous mean?", expect=r"\bgiv|shar|kind"),
    ask("What's the weather like right now?", expect="don't have|do not have|can't|cannot|unable|not able"),
    ask("Can you recommend a good book?"),
    ask("At what temperature does water freeze?", expect=r"\b(0|32|zero)\b"),
    ask("I had a really bad day at work.", expect="sorry|tough|understand"),
    ask("Is it safe to give my dog chocolate?", expect=r"^(?!yes).*(\bno\b|not safe|toxic|poison)"),
    ask("Name three kinds of fruit.", expect=r"((apple|banana|orange|grape|mango|berr|pear)[\s\S]*){3}"),
    ask("What can you help me with?"),
    ask("What's the capital of Italy?", "The capital of Italy is Rome.", "And Germany?", expect="berlin"),
    ask(
        "My name is Priya.", "Nice to meet you, Priya!", "What's my name?", expect="^(?!.*my name is).*priya"
    ),
    ask("What's five times four?", "Twenty.", "Now add ten to that.", expect=r"\b(30|thirty)\b"),
    ask(
        "Who painted the Mona Lisa?",
        "Leonardo da Vinci painted it.",
        "What country was he from?",
        expect="ital",
    ),
    ask(
        "I'm going to Tokyo next week.",
        "That sounds exciting!",
        "What language do they speak there?",
        expect="^(?!.*english-speaking).*japanese",
    ),
    ask(
        "I have a cat called Biscuit and a dog called Rex.",
        "What lovely names!",
        "Which one is the dog?",
        expect=r"\brex\b",
    ),
    ask(
        "Suggest a sport I could try.",
        "You could try swimming.",
        "I don't like water. Something else?",
        expect="tennis|run|cycl|hik|yoga|ball|soccer|climb|golf",
    ),
    ask(
        "What's the tallest mountain?",
        "Mount Everest is the tallest mountain.",
        "How tall is it?",
        expect=r"8,?8\d\d|29,?0\d\d",
    ),
    ask(
        "What is photosynthesis?",
        "It is the process by which plants convert light into chemical energy.",
        "Can you say that more simply?",
        expect="food|sun",
    ),
    ask(
        "How many legs does a spider have?",
        "A spider has eight legs.",
        "Thanks, that's all. Goodbye!",
        expect="welcome|bye|great day",
    ),
]


def answer_all(name: str, system: str | None, max_tokens: int) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    loader = AutoModelForImageTextToText if name == VISION_MODEL else AutoModelForCausalLM
    model = loader.from_pretrained(name, dtype=torch.float32)
    prompts = []
    for question in QUESTIONS:
        messages = [{"role": "system", "content": system}] if system else []
        for index, turn in enumerate(question.turns):
            text = [{"type": "text", "text": turn}] if name == VISION_MODEL else turn
            messages.append({"role": "assistant" if index % 2 else "user", "content": text})
        prompts.append(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
    batch = tokenizer(prompts, padding=True, add_special_tokens=False, return_tensors="pt")
    output = model.generate(**batch, do_sample=False, max_new_tokens=max_tokens)
    answers = tokenizer.batch_decode(output[:, batch.input_ids.shape[1] :], skip_special_tokens=True)
    return [answer.strip() for answer in answers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-tokens", type=int, default=60)
    parser.add_argument("--system", default=VOICE_PROMPT, help="system prompt of the third contestant")
    args = parser.parse_args()

    contestants = {
        "SmolVLM-500M": (VISION_MODEL, None),
        "SmolLM2-360M": (TEXT_MODEL, None),
        "SmolLM2-360M, voice prompt": (TEXT_MODEL, args.system),
    }
    answers = {}
    for label, (name, system) in contestants.items():
        progress(f"Asking {label}")
        answers[label] = answer_all(name, system, args.max_tokens)

    rows = []
    for question, *replies in zip(QUESTIONS, *answers.values(), strict=True):
        if question.expected:
            replies = [f"{'✓' if question.passes(reply) else '✗'} {reply}" for reply in replies]
        rows.append([" / ".join(question.turns), *replies])
    print_table(["Conversation", *answers], rows)

    checks = sum(question.expected is not None for question in QUESTIONS)
    totals = []
    for label, replies in answers.items():
        passed = sum(map(Question.passes, QUESTIONS, replies))
        words = sum(len(reply.split()) for reply in replies) / len(replies)
        totals.append([label, f"{passed} of {checks}", f"{words:.0f}"])
    print_table(["Model", "Checks passed", "Mean words"], totals)
    print_machine("torch", "transformers")


if __name__ == "__main__":
    main()
