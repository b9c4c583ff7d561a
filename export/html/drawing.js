// Paints the part of the timeline that is in view.

const INK = "#101318"; // on a bar, whose colour is the same in both themes
const NARROWEST_BAR = 3;

// A canvas cannot read light-dark(), so an element resolves each colour.
function palette(element) {
  const resolve = (value) => {
    element.style.color = value;
    return getComputedStyle(element).color;
  };
  const names = ["card", "band", "line", "text", "muted", "red", "blue", "edge", "focus"];
  return {
    ...Object.fromEntries(names.map((name) => [name, resolve(`var(--${name})`)])),
    font: getComputedStyle(element).fontFamily,
  };
}

class Painter {
  // `view` has the times at the plot's edges, its pixels from `left` to `right`, and `scroll`.
  constructor(context, colours, model, view) {
    Object.assign(this, { context, colours, model, view });
    this.scale = (view.right - view.left) / (view.end - view.start);
  }

  x(time) {
    const { left, right, start } = this.view;
    return Math.max(left, Math.min(right, left + (time - start) * this.scale));
  }

  box(colour, x, y, width, height, opacity = 1) {
    this.context.fillStyle = colour;
    this.context.globalAlpha = opacity;
    this.context.fillRect(x, y, width, height);
    this.context.globalAlpha = 1;
  }

  // Returns the width that it took.
  label(text, colour, x, y, room, weight = 400) {
    const { context } = this;
    context.font = `${weight} 12px ${this.colours.font}`;
    let fitted = text;
    for (let kept = Math.min(text.length, room >> 2); kept > 0; kept--) {
      if (context.measureText(fitted).width <= room) break;
      fitted = `${text.slice(0, kept)}…`;
    }
    context.fillStyle = colour;
    context.textBaseline = "middle";
    context.fillText(fitted, x, y, Math.max(1, room));
    return context.measureText(fitted).width;
  }

  paint() {
    const { colours, model, view } = this;
    const visible = (top, height) => top + height > view.scroll && top < view.scroll + view.height;
    const [step, ticks] = this.ticks();
    this.box(colours.card, 0, 0, view.right, view.height);
    for (const time of ticks) this.box(colours.line, Math.round(this.x(time)), 0, 1, view.height);
    for (const thread of model.threads) {
      if (visible(thread.top, HEADING_HEIGHT)) this.heading(thread, thread.top - view.scroll);
    }
    for (const row of model.rows) {
      if (visible(row.top, row.height)) this.row(row, row.top - view.scroll);
    }
    for (const thread of model.threads) {
      if (!visible(thread.top, thread.bottom - thread.top)) continue;
      for (const [start, end] of unkept(model, thread, 1 / this.scale)) this.hatch(thread, start, end);
    }
    if (view.chosen) this.outline(view.chosen);
    this.axis(step, ticks);
  }

  hatch(thread, start, end) {
    const { context, colours, view } = this;
    const [left, right] = [this.x(start), this.x(end)];
    const top = Math.max(0, thread.top + HEADING_HEIGHT - view.scroll);
    const height = Math.min(view.height, thread.bottom - view.scroll) - top;
    if (right - left < 1) return;
    context.save();
    context.beginPath();
    context.rect(left, top, right - left, height);
    context.clip();
    context.beginPath();
    for (let x = left - height; x < right; x += 9) {
      context.moveTo(x, top + height);
      context.lineTo(x + height, top);
    }
    context.strokeStyle = colours.edge;
    context.globalAlpha = 0.55;
    context.stroke();
    context.restore();
    if (right - left < 130) return;
    this.box(colours.card, left + 6, top + 1, 92, LEVEL_HEIGHT - 2);
    this.label("spans not kept", colours.muted, left + 10, top + LEVEL_HEIGHT / 2, 86);
  }

  outline(span) {
    const { context, colours, model, view } = this;
    const row = model.rows.find((row) => row.spans.includes(span));
    const y = row.top - view.scroll + span.level * LEVEL_HEIGHT;
    if (span.end < view.start || span.start > view.end) return;
    const [left, right] = [this.x(span.start), this.x(span.end)];
    this.box(colours.focus, 0, y, view.right, LEVEL_HEIGHT, 0.14);
    context.strokeStyle = colours.focus;
    context.lineWidth = 3;
    context.strokeRect(left - 1, y - 1, right - left + 1, LEVEL_HEIGHT + 2);
  }

  ticks() {
    const least = Math.max(1, 110 / this.scale);
    const power = 10 ** Math.floor(Math.log10(least));
    const step = power * [1, 2, 5, 10].find((factor) => factor * power >= least);
    const first = Math.ceil(this.view.start / step);
    const length = Math.floor(this.view.end / step) - first + 1;
    return [step, Array.from({ length }, (_, index) => (first + index) * step)];
  }

  axis(step, ticks) {
    const { colours, model, view } = this;
    this.box(colours.card, 0, 0, view.right, AXIS_HEIGHT);
    for (const time of ticks) {
      const x = Math.round(this.x(time));
      this.box(colours.line, x, 4, 1, AXIS_HEIGHT - 4);
      if (x < view.right - 60) this.label(formatTime(time, step), colours.muted, x + 4, 12, 105);
    }
    for (const [start, end] of model.complete ? [] : model.periods) {
      if (end < view.start || start > view.end) continue;
      const width = Math.max(3, this.x(end) - this.x(start));
      this.box(colours.blue, Math.min(this.x(start), view.right - width), AXIS_HEIGHT - 6, width, 4);
    }
  }

  heading(thread, y) {
    const { colours, view } = this;
    this.box(colours.band, 0, y, view.right, HEADING_HEIGHT - 3);
    const width = this.label(thread.name, colours.text, 6, y + 11, view.right / 2, 600);
    this.label(thread.process, colours.muted, width + 16, y + 11, view.right - width - 22);
  }

  row(row, y) {
    const { colours, model, view } = this;
    const { colour } = row;
    if (row.blamed) this.box(colours.red, 0, y, view.right, row.height, 0.14);
    const nameColour = row.blamed ? colours.red : colours.text;
    this.label(row.name, nameColour, 14, y + LEVEL_HEIGHT / 2, view.left - 22, row.blamed ? 600 : 400);

    const bars = [];
    const shares = new Float32Array(view.right + 1);
    for (const span of row.spans) {
      if (span.start > view.end) break;
      if (span.end < view.start) continue;
      if ((span.end - span.start) * this.scale >= NARROWEST_BAR) bars.push(span);
      else this.cover(shares, span.start, span.end, 1);
    }
    if (!model.complete) this.coverFromBins(shares, row);
    // Time too fine for bars is a column in each pixel, as high as the share that spans cover.
    const full = LEVEL_HEIGHT - 2;
    shares.forEach((share, x) => {
      const height = Math.max(3, full * Math.min(1, share));
      if (share > 0) this.box(colour, x, y + 1 + full - height, 1, height, 0.8);
    });
    for (const span of bars) this.bar(row, span, colour, y + span.level * LEVEL_HEIGHT + 1);
  }

  cover(shares, start, end, weight) {
    const [from, to] = [this.x(start), this.x(end)];
    for (let x = Math.floor(from); x === Math.floor(from) || x < to; x++) {
      shares[x] += weight * Math.max(1e-6, Math.min(to, x + 1) - Math.max(from, x));
    }
  }

  // Outside the periods that have every span, only the bins tell the truth.
  coverFromBins(shares, row) {
    const { binWidth, periods } = this.model;
    const binned = new Float32Array(shares.length);
    const last = Math.min(row.coverage.length - 1, Math.floor(this.view.end / binWidth));
    for (let bin = Math.floor(this.view.start / binWidth); bin <= last; bin++) {
      const share = row.coverage[bin] / 100;
      if (share) this.cover(binned, bin * binWidth, (bin + 1) * binWidth, share);
    }
    for (const [start, end] of periods) {
      const [from, to] = [Math.ceil(this.x(start)), Math.floor(this.x(end))];
      binned.set(shares.subarray(from, to), from);
    }
    shares.set(binned);
  }

  bar(row, span, colour, y) {
    const { colours, model } = this;
    const x = this.x(span.start);
    const width = Math.max(1, this.x(span.end) - x - 1);
    const outcome = textOf(model, "outcome", span);
    this.box(colour, x, y, width, LEVEL_HEIGHT - 2, outcome === "open" ? 0.6 : 1);
    if (outcome === "error") this.box(colours.text, x, y + LEVEL_HEIGHT - 5, width, 3);
    if (width < 56) return;
    const remark = outcome === "ok" ? textOf(model, "key", span) : outcome;
    const text = [formatTime(span.end - span.start), (width > 150 || outcome !== "ok") && remark].filter(Boolean).join("  ");
    this.label(text, INK, x + 4, y + 8.5, width - 8);
  }
}
