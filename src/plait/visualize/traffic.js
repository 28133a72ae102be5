// Chunks on their links. The page joins its scripts into one module, with this one first.

const byId = (id) => document.getElementById(id);

function add(parent, name, attributes = {}, text = "") {
  const element = document.createElementNS(parent.namespaceURI, name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.textContent = text;
  return parent.appendChild(element);
}

const CHIP_HEIGHT = 18;
const chipWidth = (name) => name.length * 7 + 10;

// A box around the origin, which fills upwards.
function addChip(parent, name, colour, width) {
  const chip = add(parent, "g", { class: "chip" });
  const frame = { x: -width / 2, y: -CHIP_HEIGHT / 2, width, height: CHIP_HEIGHT };
  add(chip, "rect", { ...frame, class: "ground" });
  add(chip, "rect", { ...frame, fill: colour });
  add(chip, "rect", { ...frame, class: "edge" });
  if (name) add(chip, "text", { y: 4 }, name);
  return chip;
}

function fillChip(chip, share, isPartial) {
  chip.children[1].setAttribute("y", CHIP_HEIGHT * (0.5 - share));
  chip.children[1].setAttribute("height", CHIP_HEIGHT * share);
  chip.classList.toggle("partial", isPartial);
  chip.classList.toggle("absent", share === 0);
}

// Returns a function that draws a time. A message that takes no time is seen only if `caught`.
function traffic(moves) {
  const links = [...byId("stage").querySelector(".links").children];
  const lengths = links.map((link) => link.getTotalLength());
  const marker = add(byId("stage"), "marker", {
    id: "arrow", viewBox: "0 0 10 10", refX: 8, refY: 5, orient: "auto",
    markerWidth: 10, markerHeight: 10, markerUnits: "userSpaceOnUse",
  });
  add(marker, "path", { d: "M0 0L10 5L0 10z" });
  const chips = new Map();
  const routes = new Map();

  function keep(drawn, wanted, make) {
    for (const [key, element] of drawn) {
      if (wanted.has(key)) continue;
      element.remove();
      drawn.delete(key);
    }
    for (const key of wanted) if (!drawn.has(key)) drawn.set(key, make(key));
  }

  function makeChip(number) {
    const { name, colour, share, critical } = moves[number];
    const chip = addChip(byId("chips"), name, colour, chipWidth(name));
    fillChip(chip, share, share < 1);
    chip.classList.toggle("critical", critical);
    chip.dataset.move = number;
    return chip;
  }

  function makeRoute(link) {
    const route = byId("routes").appendChild(links[link].cloneNode());
    route.setAttribute("marker-end", "url(#arrow)");
    return route;
  }

  // As in the static figure: at an even pace, and to the right of the link.
  function whereabouts({ start, arrival, route, name }, time) {
    const progress = arrival > start ? (time - start) / (arrival - start) : 0.36;
    const hops = route.length * Math.min(progress, 0.999);
    const link = route[Math.floor(hops)];
    const along = lengths[link] * (0.12 + 0.76 * (hops % 1));
    const [at, ahead] = [along, along + 1].map((length) => links[link].getPointAtLength(length));
    return {
      x: at.x - (ahead.y - at.y) * (chipWidth(name) / 2 - 2),
      y: at.y + (ahead.x - at.x) * (CHIP_HEIGHT / 2 - 2),
    };
  }

  return (time, caught) => {
    const flying = new Set(caught);
    moves.forEach((move, number) => move.start < time && time < move.arrival && flying.add(number));
    // Measured before anything changes, since each measurement after a change costs a layout.
    const points = [...flying].map((number) => [number, whereabouts(moves[number], time)]);
    keep(chips, flying, makeChip);
    keep(routes, new Set([...flying].flatMap((number) => moves[number].route)), makeRoute);
    for (const [number, { x, y }] of points) {
      chips.get(number).setAttribute("transform", `translate(${x} ${y})`);
    }
  };
}
