// What each rank has: a row of chunks, and a ring around the rank. Returns a function of time.

function holdings(rows) {
  const svg = byId("holdings");
  const all = rows.flat();
  const columns = all.reduce((most, cell) => Math.max(most, cell.column + 1), 1);
  const hasNames = columns <= 32;
  const width = all.reduce((most, cell) => Math.max(most, hasNames ? chipWidth(cell.name) : 0), 18);
  const [left, across, down] = [62, width + 3, CHIP_HEIGHT + 3];
  svg.setAttribute("viewBox", `0 0 ${left + columns * across} ${rows.length * down}`);

  const vertices = byId("stage").querySelector(".vertices").children;
  const rings = rows.map((cells, rank) => {
    const y = (rank + 0.5) * down;
    add(svg, "text", { class: "row", x: left - 8, y: y + 4 }, `rank ${rank}`);
    for (const cell of cells) {
      cell.chip = addChip(svg, hasNames ? cell.name : "", cell.colour, width);
      cell.chip.setAttribute("transform", `translate(${left + (cell.column + 0.5) * across} ${y})`);
      cell.chip.classList.toggle("wanted", cell.wanted);
    }
    const ring = vertices[rank].appendChild(vertices[rank].firstChild.cloneNode());
    ring.setAttribute("class", "done");
    ring.setAttribute("pathLength", 1);
    ring.setAttribute("transform", `rotate(-90 ${ring.cx.baseVal.value} ${ring.cy.baseVal.value})`);
    return ring;
  });

  const nothing = [0, 0, false, "not here yet"];
  return (time) => rows.forEach((cells, rank) => {
    let [had, wanted] = [0, 0];
    for (const cell of cells) {
      const state = cell.history.findLast(([since]) => since <= time) ?? nothing;
      const [, share, isPartial, text] = state;
      if (cell.wanted) [had, wanted] = [had + share, wanted + 1];
      if (state === cell.state) continue;
      cell.state = state;
      fillChip(cell.chip, share, isPartial);
      cell.chip.dataset.tip = `chunk ${cell.name} at rank ${rank} | ${text}`;
    }
    rings[rank].setAttribute("stroke-dasharray", `${had / (wanted || 1)} 1`);
  });
}
