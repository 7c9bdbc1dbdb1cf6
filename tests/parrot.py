"""A checkpoint with no preferences of its own, which `logit_bias` can make write any of its scripts."""

import re

from tests.tiny import byte_tokenizer, save_text_model


def _cut(script, markers):
    """Pieces that all differ. A marker is one piece the first time, and is spelled out after that."""
    pieces = []
    while script:
        size = next((len(each) for each in markers if script.startswith(each) and each not in pieces), 0)
        if not size:
            starts = [
                match.start()
                for each in markers
                if each not in pieces
                for match in re.finditer(re.escape(each), script)
            ]
            size = min([3, *starts])
        while script[:size] in pieces:
            assert size < len(script)
            size += 1
        pieces.append(script[:size])
        script = script[size:]
    return pieces


class Parrot:
    def __init__(self, folder, template, scripts, markers, are_special=False):
        self.folder, self.tokenizer = folder, byte_tokenizer()
        self._pieces = {script: _cut(script, markers) for script in scripts}
        self.tokenizer.add_tokens(markers, special_tokens=are_special)
        self.tokenizer.add_tokens(
            sorted({piece for pieces in self._pieces.values() for piece in pieces} - {*markers})
        )
        self.tokenizer.chat_template = template
        model = save_text_model(folder, vocab_size=len(self.tokenizer), max_position_embeddings=2048)
        model.lm_head.weight.zero_()
        model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def writing(self, script):
        """Request fields. Each piece is the favourite until it is written, and penalised after."""
        tokens = [*self.tokenizer.convert_tokens_to_ids(self._pieces[script]), self.tokenizer.eos_token_id]
        bias = {token: 100 - index / 100 for index, token in enumerate(tokens)}
        return {"logit_bias": bias, "presence_penalty": 2, "temperature": 0, "max_tokens": 200}
