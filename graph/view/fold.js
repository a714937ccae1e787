// Makes each picture on the page fold. `draw`, `shape` and `spread` are those of drawing.py.
(() => {
  const GAP = 16, PADDING = 14, INSET = 16, SMALLEST = 0.7;
  const half = (number) => Math.floor(number / 2);
  const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), numbers[0] ?? 0);

  // `toggles` collects the boxes that can fold, in the order in which the SVG has them.
  function draw(level, toggles) {
    const { items, links } = level;
    const shapes = items.map((item) => shape(item, toggles));
    let xs = spread(items, shapes);
    const start = -largest(xs.map((x, n) => shapes[n].left - x));
    xs = xs.map((x) => x - start);
    const lefts = xs.map((x, n) => x - shapes[n].left);

    const attach = (n, towards, port) => {
      if (shapes[n].ports) return lefts[n] + shapes[n].ports[port];
      if (!items[n].style) return xs[n];
      const reach = Math.max(half(shapes[n].width) - INSET, 0);
      return Math.min(Math.max(towards, xs[n] - reach), xs[n] + reach);
    };
    const ends = links.map(([a, b, out, into]) => [attach(a, xs[b], out), attach(b, xs[a], into)]);
    const rows = largest(items.map((item) => item.row)) + 1;
    const heights = Array(rows).fill(0), gaps = Array(rows).fill(0);
    items.forEach(({ row }, n) => {
      heights[row] = Math.max(heights[row], shapes[n].height);
      gaps[row] = 5;
    });
    links.forEach(([a, b], n) => {
      const travel = Math.floor(Math.sqrt(4 * Math.abs(ends[n][1] - ends[n][0])));
      const room = (items[b].style ? 10 : 5) + Math.min(travel, 28);
      gaps[items[a].row] = Math.max(gaps[items[a].row], room);
    });
    const tops = [0];
    heights.forEach((height, row) => tops.push(tops[row] + height + gaps[row]));
    const ys = items.map(({ row }, n) => tops[row] + half(heights[row] - shapes[n].height));

    let wires = "", arrows = "";
    links.forEach(([a, b], n) => {
      const [x0, x1] = ends[n];
      const arrow = items[b].style && !shapes[b].ports ? 5 : 0;
      const y0 = tops[items[a].row] + heights[items[a].row], y1 = tops[items[b].row] - arrow;
      const middle = half(y0 + y1);
      const bend = x0 === x1 ? "" : `V${y0}C${x0} ${middle} ${x1} ${middle} ${x1} ${y1}`;
      wires += `M${x0} ${ys[a] + shapes[a].height}${bend}V${ys[b] - arrow}`;
      if (arrow) arrows += `M${x1} ${ys[b]}l-3.5 -6h7z`;
    });
    let svg = `<path class="wire" d="${wires}"/><path class="arrow" d="${arrows}"/>`;
    items.forEach(({ style }, n) => {
      const place = `transform="translate(${lefts[n]} ${ys[n]})"`;
      if (shapes[n].svg) svg += `<g class="${style || "label"}" ${place}>${shapes[n].svg}</g>`;
    });
    const width = largest(lefts.map((left, n) => left + shapes[n].width));
    return { svg, width, height: tops[rows] - gaps[rows - 1], xs };
  }

  function shape(item, toggles) {
    let [svg, width, height] = item.face;
    if (!item.level) return { svg, left: half(width), width, height };
    toggles.push(item);
    if (!item.is_open) return { svg: `<g class="toggle">${svg}</g>`, left: half(width), width, height };
    const { level } = item, inner = draw(level, toggles), [head, headWidth, headHeight] = item.head;
    width = Math.max(inner.width + 2 * PADDING, headWidth);
    const x = half(width - inner.width);
    const y = headHeight + (level.inlets.length ? 0 : PADDING);
    height = y + inner.height + (level.outlets.length ? 0 : PADDING);
    const band = `M0 ${headHeight}V8q0 -8 8 -8H${width - 8}q8 0 8 8V${headHeight}z`;
    svg = `<rect class="frame" width="${width}" height="${height}" rx="8"/>`
      + `<g class="toggle"><path class="band" d="${band}"/>${head}</g>`
      + `<g transform="translate(${x} ${y})">${inner.svg}</g>`;
    const ports = inner.xs.map((column) => x + column);
    return { svg, left: level.spine < 0 ? half(width) : ports[level.spine], width, height, ports };
  }

  function spread(items, shapes) {
    const columns = new Map(), edges = new Map(), xs = [];
    items.forEach(({ x }, n) => columns.set(x, [...(columns.get(x) ?? []), n]));
    let shift = 0;
    for (const x of [...columns.keys()].sort((a, b) => a - b)) {
      for (const n of columns.get(x)) {
        if (edges.has(items[n].row)) shift = Math.max(shift, edges.get(items[n].row) + shapes[n].left - x);
      }
      for (const n of columns.get(x)) {
        xs[n] = x + shift;
        edges.set(items[n].row, xs[n] - shapes[n].left + shapes[n].width + GAP - 2);
      }
    }
    return xs;
  }

  function render(holder, picture, focused) {
    const toggles = [], { svg, width, height } = draw(picture.level, toggles);
    const [title, titleWidth, titleHeight] = picture.title;
    const whole = [Math.max(width, titleWidth) + 2 * PADDING, height + titleHeight + 2 * PADDING];
    // In a narrow cell it shrinks while it stays legible, and then scrolls. A notebook's own style
    // would cut it off.
    const fit = `display: block; max-width: 100%; min-width: ${Math.ceil(SMALLEST * whole[0])}px; height: auto`;
    holder.innerHTML = `<svg class="eagertrace" width="${whole[0]}" height="${whole[1]}"`
      + ` viewBox="0 0 ${whole[0]} ${whole[1]}" style="${fit}">`
      + `<style>${picture.css}</style>${title}`
      + `<g transform="translate(${half(whole[0] - width)} ${titleHeight + PADDING})">${svg}</g></svg>`;
    holder.querySelectorAll(".toggle").forEach((element, n) => {
      const item = toggles[n];
      const flip = (event) => {
        event.preventDefault();
        event.stopPropagation();  // A notebook would take the key for one of its own commands.
        item.is_open = !item.is_open;
        render(holder, picture, item);
      };
      element.setAttribute("role", "button");
      element.setAttribute("tabindex", "0");
      element.setAttribute("aria-expanded", item.is_open);
      element.addEventListener("click", flip);
      element.addEventListener("keydown", (event) => ["Enter", " "].includes(event.key) && flip(event));
      if (item === focused) {
        element.focus({ preventScroll: true });
        element.querySelector(".title").scrollIntoView({ block: "nearest", inline: "center" });
      }
    });
  }

  for (const holder of document.querySelectorAll("[data-eagertrace]")) {
    const picture = JSON.parse(holder.dataset.eagertrace);
    delete holder.dataset.eagertrace;  // The script of a later cell leaves this one as it is.
    render(holder, picture);
  }
})();
