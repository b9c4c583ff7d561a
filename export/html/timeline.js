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
    const notes = [];
    if (!model.complete) {
      const [kept, all] = [model.spans.gap.length, model.total].map((n) => n.toLocaleString("en"));
      notes.push(
        `This page holds ${kept} of ${all} spans: the longest, and every one under the blue marks ` +
          "on the axis. Elsewhere a row's height is the share of time that its spans cover.",
      );
    }
    if (!model.complete || model.threads.some((thread) => thread.keptFrom)) {
      notes.push("In a hatched stretch spans were not kept, so it is not idle.");
    }
    byId("detail").textContent = notes.join(" ");
    this.listen();
    this.draw();
  }

  draw() {
    const { canvas, view } = this;
    // The canvas is no higher than the window, and stays in it while the page scrolls past the rows.
    const extent = byId("extent").getBoundingClientRect();
    view.right = Math.floor(extent.width);
    view.left = Math.round(Math.min(200, view.right / 3));
    view.height = Math.min(this.model.height, innerHeight);
    view.scroll = Math.max(0, Math.min(-extent.top, this.model.height - view.height));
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

  // The chosen span stays in view.
  get centre() {
    const { chosen, start, end } = this.view;
    const middle = chosen && (chosen.start + chosen.end) / 2;
    return chosen && start <= middle && middle <= end ? middle : (start + end) / 2;
  }

  zoom(factor, pivot = this.centre) {
    factor = Math.max(factor, SHORTEST_VIEW_NS / this.width);
    this.show(pivot - (pivot - this.view.start) * factor, this.width * factor);
  }

  pan(pixels) {
    this.show(this.view.start + pixels * this.nsPerPixel, this.width);
  }

  fit(start, duration) {
    this.show(start - duration / 4, duration * 1.5);
  }

  reveal(start, duration, names) {
    const matches = (span) => span.start === start && span.end - start >= duration;
    const rows = this.model.rows.filter((row) => row.spans.some(matches));
    const row = rows.findLast((row) => names.includes(row.name)) ?? rows.at(-1);
    const top = byId("extent").getBoundingClientRect().top + scrollY;
    scrollTo(0, top + Math.max(-90, (row?.top ?? 0) - innerHeight / 2));
    this.canvas.focus({ preventScroll: true });
    const span = row?.spans.find(matches);
    this.choose(row, span);
    if (!span) byId("chosen").textContent = "This span was not kept. This is when it ran.";
    byId("chosen").hidden = false;
    this.fit(start, span ? span.end - start : duration);
  }

  choose(row, span) {
    this.view.chosen = span;
    byId("chosen").hidden = !span;
    if (span) byId("chosen").textContent = describe(this.model, row, span).replaceAll("\n", " · ");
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
    const time = this.timeAt(event.offsetX);
    const lost = row && unkept(this.model, row.thread, this.nsPerPixel).some(([a, b]) => a <= time && time < b);
    const overName = row && event.offsetX < this.view.left;
    tooltip.hidden = !span && !overName && !lost;
    if (tooltip.hidden) return;
    tooltip.textContent = span ? describe(this.model, row, span) : overName ? row.name : "Spans were not kept here.";
    tooltip.style.left = "0"; // so that it is measured with room to spare
    tooltip.style.left = `${Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 20)}px`;
    tooltip.style.top = `${Math.min(event.clientY + 14, innerHeight - tooltip.offsetHeight - 8)}px`;
  }

  wheel(event) {
    // The wheel alone is the page's. A pinch comes as Ctrl and the wheel.
    const sideways = Math.abs(event.deltaX) > Math.abs(event.deltaY);
    if (!sideways && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const speed = event.deltaMode ? 0.1 : Math.abs(event.deltaY) < 30 ? 0.01 : 0.003;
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
      Escape: () => (this.choose(), this.draw()),
      ArrowLeft: () => this.pan(-120),
      ArrowRight: () => this.pan(120),
    };
    byId("zoom-in").onclick = actions["+"];
    byId("zoom-out").onclick = actions["-"];
    byId("zoom-reset").onclick = actions[0];
    byId("timeline").onkeydown = (event) => {
      if (!event.ctrlKey && !event.metaKey && !event.altKey) actions[event.key]?.();
    };
    canvas.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    canvas.onpointerdown = (event) => canvas.setPointerCapture(event.pointerId);
    canvas.onpointermove = (event) => {
      if (!canvas.hasPointerCapture(event.pointerId)) return this.hover(event);
      this.pan(-event.movementX);
    };
    canvas.onpointerleave = () => (byId("tooltip").hidden = true);
    canvas.ondblclick = (event) => {
      const { row, span } = this.hit(event);
      this.choose(row, span);
      if (span) this.fit(span.start, span.end - span.start);
      else this.draw();
    };
    for (const button of document.querySelectorAll("#stragglers button")) {
      const { start, duration, names } = button.dataset;
      button.onclick = () => this.reveal(+start, +duration, JSON.parse(names));
    }
    const draw = () => this.draw();
    addEventListener("scroll", () => this.model.height > innerHeight && draw());
    byId("theme").addEventListener("click", draw);
    darkScheme.addEventListener("change", draw);
    addEventListener("resize", draw);
  }
}

// A browser may refuse a file its storage.
function remembered(action) {
  try {
    return action(localStorage);
  } catch {
    return null;
  }
}

function setTheme(theme) {
  const { dataset } = document.documentElement;
  if (theme === "light" || theme === "dark") dataset.theme = theme;
  const dark = dataset.theme ? dataset.theme === "dark" : darkScheme.matches;
  byId("theme").value = dark ? "light" : "dark";
  byId("theme").textContent = dark ? "Light theme" : "Dark theme";
}

setTheme(remembered((storage) => storage.getItem("pipespan theme")));
darkScheme.addEventListener("change", () => setTheme());
byId("theme").onclick = ({ target: { value } }) => {
  setTheme(value);
  remembered((storage) => storage.setItem("pipespan theme", value));
};

const culprit = document.querySelector(".node.bottleneck");
if (culprit) {
  const scroller = culprit.closest(".scroller");
  scroller.scrollLeft = culprit.offsetLeft + (culprit.offsetWidth - scroller.clientWidth) / 2;
}

if (byId("spans")) {
  const data = await unpack(byId("spans").textContent);
  const { blamed, indexed } = byId("timeline").dataset;
  new Timeline(byId("timeline"), arrange(data, JSON.parse(blamed), JSON.parse(indexed)));
}
document.body.dataset.ready = "true";
