// Plays pieces of speech end to end, and knows how much of them has been played.

import { RATE, decode, loudness } from "./pcm.js";

const LEAD_SECONDS = 0.06; // Before a first piece, so that the next can be a little late

export class Player {
  onchange = () => {};
  #context = null;
  #meter = null;
  #window = new Float32Array(1024);
  #pieces = new Set(); // Scheduled, and not yet over
  #end = 0; // The frame at which the last piece ends

  get playing() {
    return this.#pieces.size > 0;
  }

  get level() {
    if (!this.playing) return 0;
    this.#meter.getFloatTimeDomainData(this.#window);
    return loudness(this.#window);
  }

  /** Browsers allow sound only once this has run during a click or a key press. */
  unlock() {
    if (!this.#context) {
      // At the speech's own rate: pieces resampled one by one would click where they join.
      this.#context = new AudioContext({ sampleRate: RATE });
      this.#meter = new AnalyserNode(this.#context, { fftSize: this.#window.length });
      this.#meter.connect(this.#context.destination);
    }
    this.#context.resume();
  }

  /** Queues a piece for `owner`, and returns its length in samples. */
  play(base64, owner) {
    const samples = decode(base64);
    if (!samples.length) return 0;
    this.unlock();
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: RATE });
    buffer.copyToChannel(samples, 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    const start = this.#end > this.#now ? this.#end : this.#now + LEAD_SECONDS * RATE;
    this.#end = start + samples.length;
    const piece = { source, owner, start, end: this.#end };
    source.onended = () => {
      this.#pieces.delete(piece);
      this.onchange();
    };
    source.connect(this.#meter);
    source.start(start / RATE);
    this.#pieces.add(piece);
    this.onchange();
    return samples.length;
  }

  /** Silences `owner` at once, and returns how many of its samples were never played. */
  stop(owner) {
    const now = this.#now;
    let unplayed = 0;
    for (const piece of this.#pieces) {
      if (piece.owner !== owner) continue;
      piece.source.stop();
      this.#pieces.delete(piece);
      unplayed += Math.max(0, piece.end - Math.max(now, piece.start));
    }
    if (!this.playing) this.#end = 0;
    this.onchange();
    return unplayed;
  }

  get #now() {
    return Math.round((this.#context?.currentTime ?? 0) * RATE);
  }
}
