// The page's data, and the helpers that build its elements. page.py joins all scripts into one, in a fixed order.
// Users' text only ever becomes a text node or an attribute's value. Nothing here may use innerHTML.

const report = JSON.parse(document.getElementById("data").textContent);

function byId(id) {
  return document.getElementById(id);
}

/** Return a new element. Each child is an element, a text, or null for nothing. */
function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    made.setAttribute(name, value);
  }
  made.append(...children.filter((child) => child !== null));
  return made;
}

/** Fill a select with [value, text] pairs, and choose `selected`. Hide its label if there is nothing to choose. */
function fillSelect(select, options, selected) {
  select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
  select.value = selected;
  select.closest("label").hidden = options.length < 2;
}

function formatCount(count) {
  return count.toLocaleString("en-US");
}

function countOf(count, noun) {
  return `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
}

function formatPercent(part, whole) {
  return `${((100 * part) / whole).toFixed(1)}%`;
}
