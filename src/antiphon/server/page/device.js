// A microphone or a camera behind a toggle button, with its failures explained.

import { dismiss, notify } from "./notices.js";

function explain(name, error) {
  if (!isSecureContext) {
    return `Browsers allow the ${name} only over HTTPS or on localhost. An SSH tunnel to the server will do.`;
  }
  const explanations = {
    NotAllowedError: `The ${name} is blocked. Allow it in this site's settings, beside the address, and try again.`,
    NotFoundError: `No ${name} was found. Connect one and try again.`,
    NotReadableError: `The ${name} would not start. Another program may be using it.`,
  };
  return explanations[error.name] ?? `The ${name} would not start: ${error.message}`;
}

/** A subclass uses the stream in `attach`, and lets go of it in `detach`. */
export class Device {
  on = false;
  onchange = () => {};
  #stream = null;
  #starting = false;

  constructor(name, button, constraints) {
    Object.assign(this, { name, button, constraints });
    button.addEventListener("click", () => (this.on ? this.stop() : this.#start()));
  }

  stop() {
    if (!this.#stream) return;
    for (const track of this.#stream.getTracks()) track.stop();
    this.#stream = null;
    this.detach();
    this.#show(false);
  }

  async #start() {
    if (this.#starting) return;
    this.#starting = true;
    dismiss(this.name);
    try {
      this.#stream = await navigator.mediaDevices.getUserMedia(this.constraints);
      this.#stream.getTracks()[0].onended = () => this.#fail(`The ${this.name} was disconnected or blocked.`);
      await this.attach(this.#stream);
      this.#show(true);
    } catch (error) {
      this.#fail(explain(this.name, error));
    }
    this.#starting = false;
  }

  #fail(explanation) {
    this.stop();
    notify(this.name, explanation);
  }

  #show(on) {
    this.on = on;
    this.button.setAttribute("aria-pressed", on);
    this.onchange();
  }
}
