// The person's turns, spoken or written, with what they show.

import { Turn } from "./transcript.js";

export class Questions {
  speaking = false;
  onchange = () => {};
  cameraFrame = () => null;
  waitingAttachments = () => [];
  #history;
  #unheard = new Map(); // By item id: turns that await transcripts, and how many
  #frameId = null;

  constructor(connection, history) {
    this.#history = history;
    connection.on("input_audio_buffer.speech_started", ({ item_id }) => {
      // Pictures go now, so that the server reads them while the person speaks.
      const turn = new Turn("user");
      this.#unheard.set(item_id, { turn, count: 1 });
      this.#sendFrame(turn);
      this.#sendMessage(turn, "", this.waitingAttachments());
      this.#setSpeaking(true);
    });
    connection.on("input_audio_buffer.speech_stopped", () => this.#setSpeaking(false));
    connection.on("conversation.item.input_audio_transcription.completed", ({ item_id, transcript }) => {
      const words = transcript.trim();
      history.setWords(item_id, words);
      this.#settle(item_id, ({ turn, isFile }) => {
        if (words) turn.write(isFile ? `\n“${words}”` : `\n${words}`);
      });
    });
    connection.on("conversation.item.input_audio_transcription.failed", ({ item_id, error }) => {
      this.#settle(item_id, ({ turn }) => turn.note(`Spoken, but not transcribed. ${error.message}`));
    });
    connection.on("closed", () => {
      for (const { turn } of this.#unheard.values()) turn.finish();
      this.#unheard.clear();
      this.#setSpeaking(false);
    });
  }

  write(text, attachments) {
    const turn = new Turn("user");
    turn.text = text;
    this.#sendFrame(turn);
    if (!this.#sendMessage(turn, text, attachments)) turn.finish();
  }

  /** Only the newest frame stays in the context. */
  #sendFrame(turn) {
    const frame = this.cameraFrame();
    if (!frame) return;
    this.#history.remove(this.#frameId);
    this.#frameId = this.#history.add([frame]);
    turn.show(frame.image_url, "From the camera");
  }

  /** Returns how many transcripts are to come. */
  #sendMessage(turn, text, attachments) {
    const content = attachments.flatMap(({ parts }) => parts);
    if (text) content.push({ type: "input_text", text });
    if (!content.length) return 0;
    for (const { parts, label } of attachments) {
      for (const part of parts) part.image_url ? turn.show(part.image_url, label) : turn.note(label);
    }
    const [id, count] = [this.#history.add(content), content.filter((part) => part.audio).length];
    if (count) this.#unheard.set(id, { turn, count, isFile: true });
    return count;
  }

  #settle(id, show) {
    const waiting = this.#unheard.get(id);
    if (!waiting) return;
    show(waiting);
    if (--waiting.count) return;
    this.#unheard.delete(id);
    waiting.turn.finish();
  }

  #setSpeaking(speaking) {
    this.speaking = speaking;
    this.onchange();
  }
}
