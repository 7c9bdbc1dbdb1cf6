// An audio worklet: resamples the microphone, and posts it in short pieces.
// Not every browser can feed a microphone into a context that runs at another rate.

class Capture extends AudioWorkletProcessor {
  #filled = 0;
  #position = 0; // Of the next output sample, in input samples after #previous
  #previous = 0;

  constructor({ processorOptions: { rate, length } }) {
    super();
    this.step = sampleRate / rate;
    this.piece = new Float32Array(length);
  }

  process([[input = []]]) {
    for (const sample of input) {
      for (; this.#position < 1; this.#position += this.step) {
        this.piece[this.#filled++] = this.#previous + (sample - this.#previous) * this.#position;
        if (this.#filled === this.piece.length) {
          this.port.postMessage(this.piece);
          this.#filled = 0;
        }
      }
      this.#position -= 1;
      this.#previous = sample;
    }
    return true;
  }
}

registerProcessor("capture", Capture);
