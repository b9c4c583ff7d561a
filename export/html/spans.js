// The data that timeline.py packs, as rows of spans with their place on the canvas.

const AXIS_HEIGHT = 28;
const HEADING_HEIGHT = 24;
const LEVEL_HEIGHT = 18;
const MOST_LEVELS = 8;

async function unpack(base64) {
  const bytes = Uint8Array.from(atob(base64), (char) => char.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

function arrange(data, blamed, indexed) {
  const threads = data.threads.map((thread) => ({
    ...thread,
    rows: thread.rows.map((name, index) => ({
      name,
      colour: thread.colours[index],
      blamed: blamed.includes(name),
      indexed: indexed.includes(name),
      spans: [],
      ends: [],
    })),
  }));
  const rows = threads.flatMap((thread) => thread.rows);
  const { row: rowOf, gap, duration } = data.spans;
  for (let index = 0, start = 0; index < gap.length; index++) {
    start += gap[index];
    // Spans of one name overlap when they are async or recursive: each takes the first free level.
    const { spans, ends } = rows[rowOf[index]];
    const end = start + duration[index];
    const free = ends.findIndex((taken) => taken <= start);
    const level = free < 0 ? Math.min(ends.length, MOST_LEVELS - 1) : free;
    ends[level] = Math.max(end, ends[level] ?? 0);
    spans.push({ index, start, end, level });
  }

  let height = AXIS_HEIGHT;
  for (const thread of threads) {
    thread.top = height;
    height += HEADING_HEIGHT;
    for (const row of thread.rows) {
      row.thread = thread;
      row.top = height;
      row.height = Math.max(1, row.ends.length) * LEVEL_HEIGHT;
      height += row.height;
    }
    thread.bottom = height;
    height += 6;
  }
  rows.forEach((row, index) => {
    row.coverage = data.coverage.slice(index * data.binCount, (index + 1) * data.binCount);
  });
  return { ...data, threads, rows, height, complete: gap.length === data.total };
}

// The stretches that would look idle: the journal has dropped their spans, or the page has only
// their density, which says nothing once a bin is wider than a few pixels.
function unkept(model, thread, nsPerPixel) {
  const stretches = thread.keptFrom ? [[0, thread.keptFrom]] : [];
  if (model.complete || model.binWidth < 4 * nsPerPixel) return stretches;
  let from = thread.keptFrom;
  for (const [start, end] of [...model.periods, [model.duration, model.duration]]) {
    if (start > from) stretches.push([from, start]);
    from = Math.max(from, end);
  }
  return stretches;
}

function textOf(model, column, span) {
  const { texts, indices } = model.spans[column];
  return texts[indices[span.index]] ?? null;
}

// `resolution` is the least difference that the digits must show.
function formatTime(ns, resolution = ns / 100) {
  const [unit, size] = [["s", 1e9], ["ms", 1e6], ["µs", 1e3]].find(([, size]) => ns >= size) ?? ["ns", 1];
  const digits = Math.max(0, Math.ceil(Math.log10(size / Math.max(1, resolution)) - 1e-9));
  return ns === 0 ? "0" : `${(ns / size).toFixed(digits)} ${unit}`;
}

// A sample has one name, the same as among the stragglers.
function sampleOf(row, key, item) {
  if (key === null) return { "item of its pass": item };
  if (!row.indexed || !/^[\d,…]+$/.test(key)) return { key };
  return key.includes(",") ? { indices: key } : { index: key };
}

function describe(model, row, span) {
  const number = (column) => model.spans[column][span.index];
  const outcome = textOf(model, "outcome", span);
  const took = span.end - span.start;
  const facts = {
    took: formatTime(took),
    "without the spans inside": (number("self_ns") ?? took) === took ? null : formatTime(number("self_ns")),
    outcome: outcome === "ok" ? null : outcome,
    ...sampleOf(row, textOf(model, "key", span), number("item")),
    step: number("step"),
  };
  for (const column of ["error", "tags", "args"]) facts[column] = textOf(model, column, span);
  const known = Object.entries(facts).filter(([, value]) => value !== null);
  return [row.name, ...known.map(([name, value]) => `${name}: ${value}`)].join("\n");
}
