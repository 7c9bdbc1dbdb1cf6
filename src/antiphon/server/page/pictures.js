// Pictures, made no larger than the model can use.

const LONGEST_SIDE = 1536;

/** An `input_image` part from an image, or from the frame that a video shows. */
export function picturePart(source, side) {
  const [width, height] = [source.videoWidth ?? source.naturalWidth, source.videoHeight ?? source.naturalHeight];
  const scale = Math.min(1, Math.min(side, LONGEST_SIDE) / Math.max(width, height));
  const canvas = document.createElement("canvas");
  canvas.width = Math.max(1, Math.round(width * scale));
  canvas.height = Math.max(1, Math.round(height * scale));
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, canvas.width, canvas.height); // JPEG would turn transparency black.
  pen.drawImage(source, 0, 0, canvas.width, canvas.height);
  return { type: "input_image", image_url: canvas.toDataURL("image/jpeg", 0.9) };
}
