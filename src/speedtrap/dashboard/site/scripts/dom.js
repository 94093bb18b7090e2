// Builds elements. Nothing on the page is ever parsed as markup, so a name, an error or a log stays text.
"use strict";

/** html("a.button", {href}, "text", child, [more]). Attributes are optional; empty children are left out. */
function html(selector, ...rest) {
  return buildElement("http://www.w3.org/1999/xhtml", selector, rest);
}

function svg(selector, ...rest) {
  return buildElement("http://www.w3.org/2000/svg", selector, rest);
}

function buildElement(namespace, selector, rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElementNS(namespace, tag);
  if (classes.length) element.setAttribute("class", classes.join(" "));
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value === undefined || value === null || value === false) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.entries(value).forEach((pair) => element.style.setProperty(...pair));
    else element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, rest);
}

function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

/** As `fill`, but a date field that has the focus stays, since a new one would forget which part is being typed. */
function refill(container, ...children) {
  const [fresh, kept] = [html("div", children), document.activeElement];
  const twin = kept?.type === "date" && container.contains(kept) && fresh.querySelector(`#${kept.id}`);
  if (!twin) return fill(container, [...fresh.childNodes]);
  if (!kept.dataset.typing && kept.value !== twin.value) kept.value = twin.value;
  for (let [old, now] = [kept, twin]; old !== container; [old, now] = [old.parentNode, now.parentNode]) {
    const siblings = [...now.parentNode.childNodes];
    [...old.parentNode.childNodes].forEach((node) => node !== old && node.remove());
    old.before(...siblings.slice(0, siblings.indexOf(now)));
    old.after(...siblings.slice(siblings.indexOf(now) + 1));
  }
  return container;
}

/** A Map from each key to its items, in the order first met. */
function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

function distinct(items) {
  return [...new Set(items)];
}
