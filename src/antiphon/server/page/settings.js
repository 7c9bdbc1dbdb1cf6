// The settings form: remembered in this browser, and turned into the server's session.

import { byId, element, ifAllowed } from "./dom.js";
import { RATE } from "./pcm.js";

const STORED = "antiphon.settings";
const FORMAT = { type: "audio/pcm", rate: RATE };
const SHAPES = [[1, 1], [1, 3 / 4], [3 / 4, 1], [1, 9 / 16], [9 / 16, 1], [1 / 2, 1 / 2]]; // Shares of the longest side

const valueKey = (field) => (field.type === "checkbox" ? "checked" : "value");

export class Settings {
  onchange = () => {};
  #fields = byId("settings").elements;
  #chosen = ifAllowed(() => JSON.parse(localStorage.getItem(STORED))) ?? {};
  #model = null;

  constructor() {
    byId("settings").onchange = ({ target }) => this.#choose(target);
    byId("think").onclick = () => {
      this.#fields.effort.value = this.#thinks ? "" : "medium";
      this.#choose(this.#fields.effort);
    };
    byId("settings").onsubmit = (event) => event.preventDefault();
    for (const field of this.#fields) field[valueKey(field)] = this.#chosen[field.name] ?? field[valueKey(field)];
    byId("think").ariaPressed = String(this.#thinks);
  }

  get #thinks() {
    return this.#fields.effort.value === "medium";
  }

  #choose(field) {
    this.#chosen[field.name] = field[valueKey(field)];
    ifAllowed(() => localStorage.setItem(STORED, JSON.stringify(this.#chosen)));
    byId("think").ariaPressed = String(this.#thinks);
    this.onchange();
  }

  suit(model) {
    this.#model = model;
    const option = (name) => element("option", { selected: name === this.#chosen.voice }, name);
    this.#fields.voice.replaceChildren(...model.voices.map(option));
    const side = (share) => Math.floor((share * model.drawing_side) / model.drawing_stride) * model.drawing_stride;
    const sizes = (model.drawing_side ? SHAPES : []).map((shares) => shares.map(side)).map((sides) => {
      const value = sides.join("x");
      return element("option", { value, selected: value === this.#chosen.size }, sides.join(" × "));
    });
    this.#fields.size.replaceChildren(this.#fields.size.options[0], ...sizes);
  }

  drawing() {
    const { size, steps } = this.#fields;
    return { size: size.value, num_inference_steps: steps.valueAsNumber || undefined, think: this.#thinks };
  }

  session() {
    const { hears, voices, reasons, max_model_len: answers } = this.#model;
    const { voice, instructions, speak, effort } = this.#fields;
    const audio = {};
    if (hears) audio.input = { format: FORMAT, transcription: {} };
    if (hears) audio.input.turn_detection = { type: "semantic_vad" };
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
