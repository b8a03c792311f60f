// The browser's half of page.py. It shows Python's HTML and figures, and sends back what the reader does.

const CHUNK_BYTES = 4_000_000;
const PATIENCE_MS = 4000;
const REST_MS = 150; // after which a slider counts as let go
const NARROW_PX = 400;
const PLOT_CONFIG = { displaylogo: false, modeBarButtons: [["resetScale2d", "toImage"]] };

// Make `old`'s children like `fresh`'s, in place, so that the focus, a drag, open folds and half-typed text survive.
function morph(old, fresh, waiting) {
  const wanted = [...fresh.childNodes];
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
  wanted.forEach((want, index) => {
    const node = old.childNodes[index];
    if (!node) old.append(want);
    else if (node.nodeName !== want.nodeName || node.dataset?.key !== want.dataset?.key || node.dataset?.figure !== want.dataset?.figure) node.replaceWith(want);
    else if (node.nodeType === Node.ELEMENT_NODE) update(node, want, waiting);
    else if (node.data !== want.data) node.data = want.data;
  });
}

function update(node, want, waiting) {
  const isField = node.matches("input, select");
  if (node.matches("textarea") || (isField && (waiting || node.typing))) return; // the reader is ahead of Python
  const { value, checked } = want;
  if (!node.isEqualNode(want)) {
    for (const name of node.getAttributeNames()) if (!want.hasAttribute(name) && name !== "open") node.removeAttribute(name);
    for (const { name, value } of want.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  } else if (isField) want = node; // a long list is not worth walking
  if (want !== node && !node.matches("[data-figure], [data-keep], [data-link]")) morph(node, want, waiting);
  if (isField && node.value !== value) node.value = value;
  if (node.type === "checkbox") node.checked = checked;
}

async function loadPlotly(manager, id) {
  const code = (await manager.get_model(id)).get("value");
  await import(URL.createObjectURL(new Blob([code], { type: "text/javascript" })));
  return window.Plotly;
}

function save(name, content) {
  const href = URL.createObjectURL(new Blob([content]));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// Sends one message at a time. Of a slider's moves that wait their turn, only the last is sent.
class Outbox {
  queue = [];

  constructor(channel, listeners) {
    Object.assign(this, { channel }, listeners);
  }

  get isBusy() {
    return this.queue.length > 0 || Boolean(this.resting);
  }

  add(message, blob) {
    this.resting = clearTimeout(this.resting);
    const last = this.queue.length > 1 && this.queue.at(-1).message;
    if (message.moving && last?.moving && last.name === message.name) this.queue.pop();
    this.queue.push({ message: { ...message, id: Math.random().toString(36) }, blob });
    if (this.queue.length === 1) this.sendFirst();
  }

  addFiles(message, files, limit) {
    let end = 0;
    const listed = files.map((file) => {
      const start = end;
      for (let at = 0; at < file.size && file.size <= limit; at += CHUNK_BYTES) {
        this.add({ chunk: end++ }, file.slice(at, at + CHUNK_BYTES));
      }
      return { name: file.name, size: file.size, start, end };
    });
    this.add({ ...message, files: listed });
  }

  async sendFirst() {
    const { message, blob } = this.queue[0];
    this.onWait();
    this.timer = setTimeout(this.onSilence, PATIENCE_MS);
    const unreadable = () => new ArrayBuffer(0); // a folder, for one: Python refuses it as empty
    this.channel.send(message, undefined, blob ? [await blob.arrayBuffer().catch(unreadable)] : []);
  }

  receive = (reply, buffers) => {
    if (reply.done !== this.queue[0]?.message.id) return; // it is for another view of this page
    clearTimeout(this.timer);
    const { message } = this.queue.shift();
    if (reply.download) save(reply.download, buffers[0]);
    if (this.queue.length) this.sendFirst();
    else if (message.moving) this.resting = setTimeout(() => this.add({ rest: true }), REST_MS);
    this.onAnswer();
  };
}

function listen(root, outbox, limit, signal) {
  const nameOf = (element) => element.getAttribute("name") ?? element.closest("[data-named-by-list]")?.querySelector("select").value ?? "";
  const about = (element) => ({ action: element.dataset.action, name: nameOf(element) });
  const on = (type, selector, handle) =>
    root.addEventListener(type, (event) => {
      const element = event.target.closest(selector);
      if (element) handle(element, event);
    });

  // The second click of a double one may land on whatever took the first one's place. Undo is the exception.
  on("click", "button[data-action]", (button, event) => {
    if (event.detail < 2 || button.dataset.action === "undo") outbox.add({ ...about(button), value: button.value });
    if (button.dataset.action === "example") root.scrollIntoView({ behavior: "smooth" });
  });
  on("focusin", "input[type=text]", (box) => box.select());
  const closeMenus = ({ target, key }) =>
    root.querySelectorAll(".gpumodel-share[open]").forEach((menu) => (menu.open = key !== "Escape" && menu.contains(target)));
  on("pointerdown", "*", (_, event) => closeMenus(event));
  on("keydown", "*", (_, event) => closeMenus(event));
  on("input", "textarea", (area) => (root.draft = { key: area.dataset.key, text: area.value }));
  on("input", "input[type=text]", (box) => (box.typing = true));
  on("focusout", "input[type=text]", (box) => (box.typing = false));
  on("input", "input[type=range]", (slider) => {
    const value = JSON.parse(slider.dataset.stops)[slider.value];
    slider.ariaValueText = value;
    outbox.add({ ...about(slider), value, moving: true });
  });
  on("change", "select, input:not([type=range])", (field) => {
    field.typing = false;
    if (field.type !== "file") return outbox.add({ ...about(field), value: field.type === "checkbox" ? field.checked : field.value });
    if (field.files.length) outbox.addFiles(about(field), [...field.files], limit);
    field.value = ""; // so that the same file can be opened again
  });
  on("submit", "form", (form, event) => {
    event.preventDefault();
    const { value, dataset } = form.querySelector("textarea");
    outbox.addFiles(about(form), value.trim() ? [new File([value], dataset.file)] : [], limit);
  });
  // In a notebook, files are dropped on the widget. In the app and on the site, anywhere in the window.
  for (const type of ["dragenter", "dragover", "dragleave", "drop"]) {
    const take = (event) => {
      const area = root.querySelector("[data-drop]");
      const isOurs = root.contains(event.target) || root.querySelector(".gpumodel-app");
      if (!area || !isOurs || !event.dataTransfer?.types.includes("Files")) return;
      event.preventDefault();
      event.stopPropagation();
      root.classList.toggle("gpumodel-dragging", type === "dragover");
      if (type === "drop") outbox.addFiles({ action: area.dataset.drop, name: "" }, [...event.dataTransfer.files], limit);
    };
    document.addEventListener(type, take, { capture: true, signal });
  }
  // JupyterLab would take Enter and the arrows for its own shortcuts
  on("keydown", "*", (_, event) => event.ctrlKey || event.metaKey || event.altKey || event.stopPropagation());
  on("keydown", "[role=tab]", (tab, event) => {
    const tabs = [...tab.parentNode.children];
    const at = tabs.indexOf(tab);
    const next = tabs.at({ ArrowLeft: at - 1, ArrowRight: (at + 1) % tabs.length, Home: 0, End: -1 }[event.key] ?? at);
    if (next === tab) return;
    event.preventDefault();
    next.focus();
    next.click();
  });
}

async function render({ model, el }) {
  const setup = model.get("setup");
  const channel = await model.widget_manager.get_model(setup.channel);
  const add = (parent, tag, properties) => parent.appendChild(Object.assign(document.createElement(tag), properties));
  const root = add(el, "div", { className: "gpumodel-page" });
  const silence = add(root, "div", { className: "gpumodel-silence", role: "alert", hidden: true });
  const content = add(root, "div");

  const isAskew = (plot) => plot.data && plot.clientWidth && Math.abs(plot.clientWidth - plot.querySelector("svg")?.clientWidth) > 1;
  const resizes = new ResizeObserver((changes) => {
    for (const { target } of changes) if (isAskew(target)) drawFigure(Object.assign(target.parentNode, { shown: null }));
  });

  async function drawFigure(holder) {
    const Plotly = await (globalThis.gpumodelPlotly ??= loadPlotly(model.widget_manager, setup.plotly));
    const text = JSON.stringify(channel.get("figures")[holder.dataset.figure]);
    if (!holder.firstChild) {
      add(holder, "figcaption");
      resizes.observe(add(holder, "div", { className: "gpumodel-plot" }));
    }
    // A figure of an earlier setting would mislead. Hidden and not removed, it keeps the page from jumping.
    for (const part of holder.children) part.style.visibility = text ? "" : "hidden";
    if (!text || text === holder.shown) return;
    const { caption, data, layout } = JSON.parse((holder.shown = text)); // a copy: plotly writes into what it is given
    holder.firstChild.textContent = caption;
    layout.height = parseFloat(getComputedStyle(holder).getPropertyValue("--height")) || layout.height;
    if (holder.clientWidth < NARROW_PX && layout.showlegend !== false) {
      layout.height += 50; // for a legend that wraps
      layout.xaxis = { ...layout.xaxis, automargin: true };
    }
    layout.width = holder.clientWidth || undefined;
    holder.lastChild.style.height = `${layout.height}px`;
    Plotly.react(holder.lastChild, data, layout, layout.dragmode === false ? { displayModeBar: false } : PLOT_CONFIG);
  }

  function draw() {
    const fresh = Object.assign(document.createElement("template"), { innerHTML: channel.get("html") });
    const waiting = outbox.queue.length > 0;
    const region = content.contains(document.activeElement) && document.activeElement.closest("[data-refocus]");
    const plots = [...content.querySelectorAll(".js-plotly-plot")];
    morph(content, fresh.content, waiting);
    for (const plot of plots.filter((one) => !content.contains(one))) {
      resizes.unobserve(plot);
      window.Plotly.purge(plot);
    }
    const area = content.querySelector("textarea"); // what was pasted outlives a visit to another tab
    if (area && !area.value && area.dataset.key === root.draft?.key) area.value = root.draft.text;
    content.ariaBusy = outbox.isBusy;
    content.querySelectorAll("[data-figure]:not([data-keep] *)").forEach(drawFigure);
    if (region && !region.contains(document.activeElement)) region.focus({ preventScroll: true }); // its button is gone
  }

  const outbox = new Outbox(channel, {
    onWait: () => (content.ariaBusy = true),
    onSilence() {
      Object.assign(silence, { hidden: false, textContent: setup.silence }).scrollIntoView({ block: "nearest" });
    },
    onAnswer() {
      silence.hidden = true;
      draw();
      content.querySelector(".gpumodel-problem [role=alert]")?.scrollIntoView({ block: "nearest" });
    },
  });
  const changed = () => outbox.queue.length || draw(); // an answer's own reply follows, and draws it
  channel.on("change", changed);
  channel.on("msg:custom", outbox.receive);
  const removal = new AbortController();
  listen(root, outbox, setup.limit, removal.signal);
  draw();

  return () => {
    channel.off("change", changed);
    channel.off("msg:custom", outbox.receive);
    removal.abort();
    resizes.disconnect();
    content.querySelectorAll(".js-plotly-plot").forEach((plot) => window.Plotly.purge(plot));
  };
}

export default { render };
