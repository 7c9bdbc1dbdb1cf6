// The settings form: remembered in this browser, and turned into the server's session.

import { byId, element } from "./dom.js";
import { RATE } from "./pcm.js";

const STORED = "antiphon.settings";
const FORMAT = { type: "audio/pcm", rate: RATE };

const valueKey = (field) => (field.type === "checkbox" ? "checked" : "value");

/** Browsers that block cookies throw on any use of storage. The settings then last as long as the page. */
function ifAllowed(useStorage) {
  try {
    return useStorage();
  } catch {
    return null;
  }
}

export class Settings {
  onchange = () => {};
  #fields = byId("settings").elements;
  #chosen = ifAllowed(() => JSON.parse(localStorage.getItem(STORED))) ?? {};
  #model = null;

  constructor() {
    byId("settings").onchange = ({ target }) => {
      this.#chosen[target.name] = target[valueKey(target)];
      ifAllowed(() => localStorage.setItem(STORED, JSON.stringify(this.#chosen)));
      this.onchange();
    };
    byId("settings").onsubmit = (event) => event.preventDefault();
    for (const field of this.#fields) field[valueKey(field)] = this.#chosen[field.name] ?? field[valueKey(field)];
  }

  suit(model) {
    this.#model = model;
    const option = (name) => element("option", { selected: name === this.#chosen.voice }, name);
    this.#fields.voice.replaceChildren(...model.voices.map(option));
  }

  session() {
    const { hears, voices, reasons, max_model_len: answers } = this.#model;
    const { voice, instructions, speak, effort } = this.#fields;
    const audio = {};
    if (hears) audio.input = { format: FORMAT, transcription: { model: "whisper-1" } };
    if (!answers) return { type: "transcription", audio };
    if (voices.length) audio.output = { format: FORMAT, voice: voice.value };
    return {
      type: "realtime",
      instructions: instructions.value.trim(),
      output_modalities: [voices.length && speak.checked ? "audio" : "text"],
      audio,
      ...(reasons && { reasoning: { effort: effort.value || null } }),
    };
  }
}
