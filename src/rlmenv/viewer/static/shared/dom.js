// The viewer and the playground build everything here, from text nodes, so text can never become markup.

export const byId = (id) => document.getElementById(id);

/** `element("p.note", "text", child)`. Children that are null, false or empty are left out. */
export function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  node.append(...children.filter(Boolean));
  return node;
}

export const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
