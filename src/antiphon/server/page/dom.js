// Elements are made only here. Strings become text nodes, so nobody's words are ever parsed as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function closeButton(label, onclick) {
  const [icon, shape] = ["svg", "use"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  shape.setAttribute("href", "#i-close");
  icon.ariaHidden = "true";
  icon.append(shape);
  return element("button", { type: "button", className: "round", ariaLabel: label, onclick }, icon);
}

/** Call before hiding or removing `part`, so that the keyboard does not lose its place. */
export function releaseFocus(part) {
  if (part.contains(document.activeElement)) byId(byId("message").hidden ? "talk" : "message").focus();
}

/** Browsers that block cookies throw on any use of storage. What it held then lasts as long as the page. */
export function ifAllowed(useStorage) {
  try {
    return useStorage();
  } catch {
    return null;
  }
}
