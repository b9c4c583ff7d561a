// The page's controls: the theme, and the timeline's zoom, pan and tooltip.

const SHORTEST_VIEW_NS = 100;
const darkScheme = matchMedia("(prefers-color-scheme: dark)");
const byId = (id) => document.getElementById(id);

class Timeline {
  constructor(section, model) {
    this.model = model;
    this.canvas = section.querySelector("canvas");
    this.length = Math.max(SHORTEST_VIEW_NS, model.duration);
    this.view = { start: 0, end: this.length };
    byId("extent").style.height = `${model.height}px`;
    if (!model.complete) {
      const [kept, all] = [model.spans.gap.length, model.total].map((n) => n.toLocaleString("en"));
      byId("detail").textContent =
        `This page holds ${kept} of ${all} spans: the longest, and every one under the blue marks ` +
        "on the axis. Elsewhere a row's height is the share of time that its spans cover.";
    }
    this.listen();
    this.draw();
  }

  draw() {
    const { canvas, view } = this;
    const viewport = byId("viewport");
    view.right = viewport.clientWidth;
    view.left = Math.round(Math.min(200, view.right / 3));
    view.height = viewport.clientHeight;
    view.scroll = viewport.scrollTop;
    if (!view.right) return;
    canvas.style.height = `${view.height}px`;
    canvas.width = view.right * devicePixelRatio;
    canvas.height = view.height * devicePixelRatio;
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    new Painter(context, palette(canvas), this.model, view).paint();
    const [start, end] = [view.start, view.end].map((ns) => formatTime(ns, this.width / 100));
    byId("range").value = `${start} – ${end}`;
    Object.assign(canvas.dataset, { start: view.start, end: view.end });
  }

  get width() {
    return this.view.end - this.view.start;
  }

  get nsPerPixel() {
    return this.width / (this.view.right - this.view.left);
  }

  timeAt(x) {
    return this.view.start + (x - this.view.left) * this.nsPerPixel;
  }

  show(start, width) {
    width = Math.max(SHORTEST_VIEW_NS, Math.min(this.length, width));
    this.view.start = Math.max(0, Math.min(this.length - width, start));
    this.view.end = this.view.start + width;
    byId("tooltip").hidden = true;
    this.draw();
  }

  zoom(factor, pivot = this.view.start + this.width / 2) {
    factor = Math.max(factor, SHORTEST_VIEW_NS / this.width);
    this.show(pivot - (pivot - this.view.start) * factor, this.width * factor);
  }

  pan(pixels) {
    this.show(this.view.start + pixels * this.nsPerPixel, this.width);
  }

  fit(start, duration) {
    this.show(start - duration / 4, duration * 1.5);
  }

  reveal(start, duration) {
    const matches = (span) => span.start === start && span.end - start >= duration;
    const row = this.model.rows.findLast((row) => row.spans.some(matches));
    byId("timeline").scrollIntoView({ block: "nearest" });
    if (row) byId("viewport").scrollTop = row.top - this.view.height / 2;
    this.fit(start, duration);
  }

  // The row under the pointer, and the span that is nearest within two pixels.
  hit({ offsetX: x, offsetY }) {
    const y = offsetY < AXIS_HEIGHT ? -1 : offsetY + this.view.scroll;
    const row = this.model.rows.find((row) => row.top <= y && y < row.top + row.height);
    if (!row || x < this.view.left) return { row };
    const [time, level] = [this.timeAt(x), Math.floor((y - row.top) / LEVEL_HEIGHT)];
    let [span, least] = [undefined, 2 * this.nsPerPixel];
    for (const each of row.spans) {
      const gap = Math.max(each.start - time, time - each.end);
      if (each.level === level && gap < least) [span, least] = [each, gap];
    }
    return { row, span };
  }

  hover(event) {
    const { row, span } = this.hit(event);
    const tooltip = byId("tooltip");
    tooltip.hidden = !span && !(row && event.offsetX < this.view.left);
    if (tooltip.hidden) return;
    tooltip.textContent = span ? describe(this.model, row, span) : row.name;
    tooltip.style.left = "0"; // so that it is measured with room to spare
    tooltip.style.left = `${Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 20)}px`;
    tooltip.style.top = `${Math.min(event.clientY + 14, innerHeight - tooltip.offsetHeight - 8)}px`;
  }

  wheel(event) {
    // Over the names, or with nothing left to zoom out to, the wheel scrolls as usual.
    const sideways = Math.abs(event.deltaX) > Math.abs(event.deltaY);
    const spent = !sideways && event.deltaY > 0 && this.width >= this.length;
    if (event.offsetX < this.view.left || spent) return;
    event.preventDefault();
    const speed = event.deltaMode ? 0.1 : event.ctrlKey ? 0.01 : 0.003;
    if (sideways) this.pan(event.deltaX);
    else this.zoom(Math.exp(event.deltaY * speed), this.timeAt(event.offsetX));
  }

  listen() {
    const { canvas } = this;
    const actions = {
      "+": () => this.zoom(0.5),
      "=": () => this.zoom(0.5),
      "-": () => this.zoom(2),
      0: () => this.show(0, this.length),
      ArrowLeft: () => this.pan(-120),
      ArrowRight: () => this.pan(120),
    };
    byId("zoom-in").onclick = actions["+"];
    byId("zoom-out").onclick = actions["-"];
    byId("zoom-reset").onclick = actions[0];
    canvas.onkeydown = (event) => {
      if (!event.ctrlKey && !event.metaKey && !event.altKey) actions[event.key]?.();
    };
    canvas.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    canvas.onpointerdown = (event) => canvas.setPointerCapture(event.pointerId);
    canvas.onpointermove = (event) => {
      if (!canvas.hasPointerCapture(event.pointerId)) return this.hover(event);
      byId("viewport").scrollTop -= event.movementY;
      this.pan(-event.movementX);
    };
    canvas.onpointerleave = () => (byId("tooltip").hidden = true);
    canvas.ondblclick = (event) => {
      const { span } = this.hit(event);
      if (span) this.fit(span.start, span.end - span.start);
    };
    for (const button of document.querySelectorAll("#stragglers button")) {
      button.onclick = () => this.reveal(+button.dataset.start, +button.dataset.duration);
    }
    const draw = () => this.draw();
    byId("viewport").onscroll = draw;
    byId("theme").addEventListener("click", draw);
    darkScheme.addEventListener("change", draw);
    addEventListener("resize", draw);
  }
}

byId("theme").onclick = () => {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : darkScheme.matches;
  dataset.theme = dark ? "light" : "dark";
};

const culprit = document.querySelector(".node.bottleneck");
if (culprit) {
  const scroller = culprit.closest(".scroller");
  scroller.scrollLeft = culprit.offsetLeft + (culprit.offsetWidth - scroller.clientWidth) / 2;
  scroller.scrollTop = culprit.offsetTop + (culprit.offsetHeight - scroller.clientHeight) / 2;
}

if (byId("spans")) {
  const data = await unpack(byId("spans").textContent);
  new Timeline(byId("timeline"), arrange(data, JSON.parse(byId("timeline").dataset.blamed)));
}
document.body.dataset.ready = "true";
