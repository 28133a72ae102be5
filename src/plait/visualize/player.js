// The controls. A position counts stops: the start, each step and the end, and may lie between two.

const data = JSON.parse(byId("data").textContent);
const stops = [[0, []], ...data.frames, [data.seconds, []]];
const last = stops.length - 1;
const [left, right, bottom] = data.axis;
const drawTraffic = traffic(data.moves);
const drawHoldings = holdings(data.holdings);
const now = add(byId("timeline"), "path", { id: "now", d: `M0 12V${bottom - 20}` });
let position = 0;
let request = null;

function secondsText(seconds) {
  const units = [["s", 1], ["ms", 1e-3], ["us", 1e-6]];
  const [unit, size] = units.find(([, size]) => seconds >= size) ?? ["ns", 1e-9];
  return `${Number((seconds / size).toPrecision(4))} ${unit}`;
}

function go(to) {
  position = Math.min(Math.max(to, 0), last);
  const stop = Math.floor(position);
  const [since, caught] = stops[stop];
  const time = since + (position - stop) * (stops[Math.min(stop + 1, last)][0] - since);
  const share = data.seconds ? time / data.seconds : position / last;
  drawTraffic(time, position === stop ? caught : []);
  drawHoldings(position ? time : -1);
  now.setAttribute("transform", `translate(${left + (right - left) * share})`);
  byId("slider").value = share * 1000;
  const step = Math.min(Math.max(Math.round(position), 1), last - 1);
  const name = position === 0 ? "Start" : position === last ? "End" : `Step ${step} of ${last - 1}`;
  byId("clock").textContent = `${name}, at ${secondsText(time)}`;
}

function pause() {
  cancelAnimationFrame(request);
  request = null;
  byId("play").textContent = "Play";
}

function play() {
  if (position === last) go(0);
  byId("play").textContent = "Pause";
  let before = null;
  request = requestAnimationFrame(function advance(clock) {
    const stopsASecond = byId("speed").value * Math.max(1, last / 60);
    go(position + (stopsASecond * (clock - (before ?? clock))) / 1000);
    before = clock;
    if (position < last) request = requestAnimationFrame(advance);
    else pause();
  });
}

function jump(to) {
  pause();
  byId("tip").hidden = true;
  go(to);
}

function seek(share) {
  const time = share * data.seconds;
  const next = stops.findIndex(([at]) => at > time);
  if (share <= 0 || next < 0) return jump(share <= 0 ? 0 : last);
  jump(next - (stops[next][0] - time) / (stops[next][0] - stops[next - 1][0]));
}

const keys = {
  ArrowLeft: () => jump(Math.ceil(position) - 1),
  ArrowRight: () => jump(Math.floor(position) + 1),
  Home: () => jump(0),
  End: () => jump(last),
  " ": () => (request === null ? play() : pause()),
};
byId("back").onclick = keys.ArrowLeft;
byId("forward").onclick = keys.ArrowRight;
byId("play").onclick = keys[" "];
byId("slider").oninput = (event) => seek(event.target.value / 1000);
byId("zoom").onchange = (event) => document.body.style.setProperty("--zoom", event.target.value);

byId("timeline").onclick = (event) => {
  const inverse = byId("timeline").getScreenCTM().inverse();
  seek((new DOMPoint(event.x, event.y).matrixTransform(inverse).x - left) / (right - left));
};

document.onkeydown = (event) => {
  const isTaken = event.key === " " && event.target.matches("button, select");
  if (!keys[event.key] || isTaken || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  keys[event.key]();
};

document.onpointermove = (event) => {
  const { tip: text, move } = event.target.closest?.("[data-tip], [data-move]")?.dataset ?? {};
  const tip = byId("tip");
  tip.textContent = (text ?? data.moves[move]?.tip ?? "").replaceAll(" | ", "\n");
  tip.hidden = !tip.textContent;
  tip.style.left = "0";
  tip.style.left = `${Math.max(Math.min(event.x + 14, innerWidth - tip.offsetWidth - 20), 0)}px`;
  const fits = event.y + tip.offsetHeight + 20 < innerHeight;
  tip.style.top = `${fits ? event.y + 16 : event.y - tip.offsetHeight - 10}px`;
};

// A small drawing would otherwise be blown up to fill its column.
for (const svg of document.querySelectorAll("svg")) {
  svg.style.setProperty("--natural", `${svg.viewBox.baseVal.width * 1.4}px`);
}
go(0);
