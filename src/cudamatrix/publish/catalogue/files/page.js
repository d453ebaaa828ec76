"use strict";
const all = (selector) => [...document.querySelectorAll(selector)];
const input = document.getElementById("gpu");
const columns = all("thead [data-sm]").map((head) => head.dataset.sm);
const FILLER = ["nvidia", "geforce", "tesla", "gpu"];

// "RTX4090", "rtx 4090" and "NVIDIA GeForce RTX 4090" give the same words.
function words(text) {
  const spaced = text.toLowerCase().replace(/\b(gtx|rtx)(?=a?\d)/g, "$1 ").replace(/(\d)(ti|super)\b/g, "$1 $2");
  return (spaced.match(/[a-z0-9]+/g) || []).filter((word) => !FILLER.includes(word));
}
const cards = all("#names option").map((option) => ({ sm: option.dataset.sm, words: words(option.value) }));

// The archs that the text can mean. A whole name counts before the start of one: an A10 is no A100.
function archsOf(text) {
  const number = /^(?:sm|compute)?[ _-]?(\d{1,2})\.?(\d)$/i.exec(text);
  if (number && columns.includes(number[1] + number[2])) return [number[1] + number[2]];
  const typed = words(text);
  const tests = [
    (card) => card.words.join(" ") === typed.join(" "),
    (card) => typed.every((word) => card.words.includes(word)),
    (card) => typed.every((word) => card.words.some((own) => own.startsWith(word))),
    (card) => card.words.every((word) => typed.includes(word)),
  ];
  const found = tests.map((test) => cards.filter(test)).find((some) => some.length) || [];
  return [...new Set(found.map((card) => card.sm))];
}

function filter() {
  const text = input.value.trim();
  const active = words(text).length > 0;
  const archs = active ? archsOf(text) : columns;
  for (const part of all("table [data-sm]")) part.hidden = !archs.includes(part.dataset.sm);
  for (const family of all(".family")) {
    const count = family.dataset.sms.split(" ").filter((sm) => archs.includes(sm)).length;
    family.hidden = !count;
    family.colSpan = count || 1;
  }
  let shown = 0;
  for (const image of all("tbody")) {
    const usable = [...image.querySelectorAll("td[data-sm]")].some((cell) => !cell.hidden && cell.dataset.state !== "fails");
    image.hidden = active && !usable;
    shown += usable;
  }
  document.querySelector("table").classList.toggle("filtered", active && archs.length === 1);
  document.getElementById("answer").textContent = !active
    ? ""
    : archs.length
      ? `${archs.map((sm) => `sm_${sm}`).join(", ")}: ${shown} of ${all("tbody").length} images. Those that fail on it are hidden.`
      : "No GPU of that name is known. Try its compute capability, such as 8.6.";
}

for (const button of all("tbody button")) {
  const details = button.closest("tbody").querySelector(".details");
  button.onclick = () => button.setAttribute("aria-expanded", !(details.hidden = !details.hidden));
  button.onclick();
}
document.getElementById("search").hidden = false;
input.value = new URLSearchParams(location.search).get("gpu") || "";
input.oninput = filter;
filter();
