// The camera's preview, and single frames from it.

import { Device } from "./device.js";
import { picturePart } from "./pictures.js";

export class Camera extends Device {
  constructor(button, preview) {
    // A phone's rear camera, since people point it at what they ask about.
    super("camera", button, { video: { facingMode: "environment" } });
    this.preview = preview;
  }

  async attach(stream) {
    Object.assign(this.preview, { srcObject: stream, hidden: false });
    await this.preview.play();
  }

  detach() {
    Object.assign(this.preview, { srcObject: null, hidden: true });
  }

  frame(side) {
    return this.on ? picturePart(this.preview, side) : null;
  }
}
