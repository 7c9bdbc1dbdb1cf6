// The message being written: its text, and the files dropped, pasted or picked for it.

import { byId, closeButton, element, releaseFocus } from "./dom.js";
import { readFile } from "./files.js";
import { announce, dismiss, notify } from "./notices.js";

const MOST_CHARACTERS = 20 * 2 ** 20; // Of encoded files in one message. The server takes events of 24 MiB.

export class Composer {
  onsend = () => false; // Gets the text and the attachments, and returns whether they went
  #model = null;
  #attachments = new Map(); // By the chip that shows each
  #reading = Promise.resolve(); // Files are read one at a time, in order.

  constructor() {
    const [form, picker] = [byId("composer"), byId("files")];
    form.onsubmit = (event) => {
      event.preventDefault();
      this.#reading.then(() => this.#send());
    };
    byId("message").onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      form.requestSubmit();
    };
    byId("pick").onclick = () => picker.click();
    picker.onchange = () => {
      this.#add(picker.files);
      picker.value = "";
    };
    addEventListener("paste", (event) => {
      // Text copied from an office program comes with a picture of itself.
      if (!event.clipboardData.types.includes("text/rtf")) this.#take(event, event.clipboardData.files);
    });
    addEventListener("dragover", (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.add("dropping");
    });
    addEventListener("dragleave", () => document.body.classList.remove("dropping"));
    addEventListener("drop", (event) => {
      document.body.classList.remove("dropping");
      this.#take(event, event.dataTransfer.files);
    });
  }

  suit(model) {
    this.#model = model;
    byId("files").accept = [model.sight && "image/*", model.hears && "audio/*", "video/*"].filter(Boolean).join();
  }

  /** Puts a picture, as it is, in the place of those that are waiting. */
  attachPicture(image_url, label) {
    for (const [chip, { parts }] of this.#attachments) if (parts[0].image_url) this.#remove(chip);
    const chip = byId("attachments").appendChild(element("li"));
    this.#show(chip, { parts: [{ type: "input_image", image_url }], label }, label);
    byId("message").focus();
  }

  /** Hands over the files that are waiting, for a turn that is spoken rather than sent from here. */
  takeAttachments() {
    const taken = [...this.#attachments.values()];
    for (const chip of this.#attachments.keys()) this.#remove(chip);
    return taken;
  }

  #send() {
    const text = byId("message").value.trim();
    if (!(text || this.#attachments.size) || !this.onsend(text, [...this.#attachments.values()])) return;
    byId("message").value = "";
    this.takeAttachments();
  }

  #take(event, files) {
    if (!files.length) return;
    event.preventDefault();
    this.#add(files);
  }

  #add(files) {
    dismiss("files");
    const refusals = [];
    for (const file of files) {
      const chip = element("li", { ariaBusy: "true" }, element("span", {}, `Reading ${file.name}`));
      byId("attachments").append(chip);
      this.#reading = this.#reading
        .then(() => this.#attach(file, chip))
        .catch((error) => {
          chip.remove();
          refusals.push(`${file.name} was not added: ${error.message}`);
          notify("files", refusals.join(" "));
        });
    }
  }

  async #attach(file, chip) {
    if (!this.#model) throw new Error("the model is not ready yet.");
    const attachment = await readFile(file, this.#model);
    if (JSON.stringify([...this.#attachments.values(), attachment]).length > MOST_CHARACTERS) {
      throw new Error("this message is full. Send it, and add the file to the next.");
    }
    this.#show(chip, attachment, file.name);
  }

  #show(chip, attachment, name) {
    const [label, thumbnail] = [attachment.label, attachment.parts[0].image_url];
    chip.ariaBusy = "false";
    chip.replaceChildren(element("span", {}, label), closeButton(`Remove ${name}`, () => this.#remove(chip)));
    if (thumbnail) chip.prepend(element("img", { src: thumbnail, alt: "" }));
    this.#attachments.set(chip, attachment);
    announce(`Added ${label}`);
  }

  #remove(chip) {
    releaseFocus(chip);
    chip.remove();
    this.#attachments.delete(chip);
  }
}
