"""A Qwen3 that is trained for a few seconds, until it reasons and calls functions in some conversations.

Beside it goes golden/cases.json: each request, the tokens that transformers gives, and the reply to expect.
"""

import json
import re

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoTokenizer, Qwen3Config, Qwen3ForCausalLM

from tests.references import parts
from tests.references.conversations import CLOCK, CUT, EXCHANGES, LEARNT, WEATHER

STEPS = 150
# Only the functions' names are shown, since short prompts are learnt sooner.
TEMPLATE = (
    "{% if tools %}<|im_start|>system\nFunctions:{% for tool in tools %} {{ tool.function.name }}{% endfor %}"
    "<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}\n"
    "{% if m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
    "{% elif loop.last and m.role == 'assistant' and '<think>' not in m.content %}"
    "<think>\n\n</think>\n\n{% endif %}"
    "{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>"
    "{% else %}{{ m.content or '' }}{% endif %}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n"
    "{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}\n</tool_call>"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)


def _prompt(tokenizer, request):
    def shown(message):
        calls = [each["function"] for each in message.get("tool_calls", ())]
        calls = [{"function": each | {"arguments": json.loads(each["arguments"])}} for each in calls]
        return {"reasoning_content": message.get("reasoning")} | message | {"tool_calls": calls}

    return tokenizer.apply_chat_template(
        [*map(shown, request["messages"])],
        request.get("tools"),
        add_generation_prompt=True,
        return_dict=False,
        **request.get("chat_template_kwargs", {}),
    )


def _train(model, examples):
    longest = max(len(prompt + reply) for prompt, reply in examples)
    tokens, labels = torch.zeros(len(examples), longest, dtype=int), torch.full((len(examples), longest), -1)
    for row, (prompt, reply) in enumerate(examples):
        tokens[row, : len(prompt + reply)] = torch.tensor(prompt + reply)
        labels[row, len(prompt) - 1 :][: len(reply)] = torch.tensor(reply)
    optimiser = torch.optim.Adam(model.parameters(), betas=(0.9, 0.9))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, STEPS, cycle_momentum=False)
    for _ in range(STEPS):
        states = model.model(tokens, use_cache=False).last_hidden_state
        cross_entropy(model.lm_head(states[labels >= 0]), labels[labels >= 0]).backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()


def _cases(model, tokenizer):
    whole = {name: (exchange, None, exchange.expected) for name, exchange in EXCHANGES.items()}
    for name, (exchange, end, expected) in (whole | CUT).items():
        request, prompt = exchange.request, _prompt(tokenizer, exchange.request)
        output = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=99)[0, len(prompt) :]
        assert tokenizer.decode(output) == exchange.written + "<|im_end|>", f"{name} was not learnt."
        while end and end in tokenizer.decode(output[:-1]):
            output = output[:-1]
        yield {
            "name": name,
            "request": request | ({"max_tokens": len(output)} if end and "stop" not in request else {}),
            "prompt_token_ids": prompt,
            "output_token_ids": output.tolist(),
            "raw": tokenizer.decode(output, skip_special_tokens=True),
            "expect": expected,
        }


def build(folder):
    texts = [each.written for each in LEARNT.values()] + ["Functions"]
    texts += [message["content"] or "" for each in LEARNT.values() for message in each.request["messages"]]
    # Other characters are left to span several tokens.
    words = [word for text in texts for word in re.split("|".join([*parts.MARKUP, "[^\n-~]"]), text)]
    vocabulary = parts.save_tokenizer(folder, texts=words, chat_template=TEMPLATE).get_vocab_size()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    sizes = parts.layers(64, 128, 2, 4, num_key_value_heads=2, head_dim=16, max_position_embeddings=4096)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = Qwen3ForCausalLM(
            Qwen3Config(**sizes, vocab_size=vocabulary, eos_token_id=tokenizer.eos_token_id)
        )
    lessons = [*LEARNT.values(), LEARNT["thinking_off_tools"].given(tools=[WEATHER, CLOCK])]
    _train(
        model, [(_prompt(tokenizer, x.request), tokenizer.encode(x.written + "<|im_end|>")) for x in lessons]
    )
    model.bfloat16().save_pretrained(folder)
    (golden := folder.parent / "golden").mkdir()
    parts.write_json(golden / "cases.json", list(_cases(model.float().eval(), tokenizer)))
