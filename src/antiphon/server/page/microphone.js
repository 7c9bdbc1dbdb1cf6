// The microphone, as a stream of pieces at the server's rate.

import { Device } from "./device.js";
import { RATE, loudness } from "./pcm.js";

const PIECE_SECONDS = 0.04;

export class Microphone extends Device {
  level = 0;
  onsound = () => {};
  #context = null;

  constructor(button) {
    // Without echo cancellation, an answer on loudspeakers would interrupt itself.
    super("microphone", button, { audio: { echoCancellation: true, noiseSuppression: true, channelCount: 1 } });
  }

  async attach(stream) {
    const context = (this.#context = new AudioContext());
    await context.audioWorklet.addModule(new URL("capture.js", import.meta.url));
    const capture = new AudioWorkletNode(context, "capture", {
      numberOfOutputs: 0,
      channelCount: 1,
      channelCountMode: "explicit",
      processorOptions: { rate: RATE, length: RATE * PIECE_SECONDS },
    });
    capture.port.onmessage = ({ data }) => {
      if (this.#context !== context) return;
      this.level = loudness(data);
      this.onsound(data);
    };
    // What is too high for the lower rate would fold back as noise.
    const lowPass = () => new BiquadFilterNode(context, { frequency: Math.min(RATE, context.sampleRate) * 0.42 });
    context.createMediaStreamSource(stream).connect(lowPass()).connect(lowPass()).connect(capture);
  }

  detach() {
    this.#context?.close();
    this.#context = null;
    this.level = 0;
    this.onsound(new Float32Array(RATE)); // Silence, which ends a turn that was under way
  }
}
