// Starts Python in a worker, joins it to the package's own widget (page.js), and keeps the address up to date.

import widget from "./page.js";

const ADDRESS_INTERVAL_MS = 350; // Safari allows 100 changes of the address in 30 s
const STALLED_MS = 30_000;
const BUSY = "Python is still working. What you see does not follow your last change yet.";
const $ = (id) => document.getElementById(id);

// A worker made from a blob is bound by this page's content security policy, so it too can reach no other host.
const source = new Blob([`import ${JSON.stringify(new URL("worker.js", import.meta.url))}`], { type: "text/javascript" });
const worker = new Worker(URL.createObjectURL(source), { type: "module" });
const waiting = []; // for Python's answers, which come in order

function ask(...request) {
  worker.postMessage(request);
  waiting.push(Promise.withResolvers());
  return waiting.at(-1).promise;
}

function fail(reason) {
  if (!$("failure").hidden) return; // the first failure is the cause of the others
  worker.terminate();
  $("failure-words").textContent = $("loading").hidden ? "Python has stopped." : "Python could not be downloaded or started.";
  $("failure-reason").textContent = reason;
  $("failure").hidden = false;
  $("loading").hidden = $("controls").disabled = true;
  $("failure").scrollIntoView();
}

// What page.js needs of a widget's model.
const channel = {
  state: JSON.parse($("stored").textContent),
  listeners: {},
  get: (name) => channel.state[name],
  on: (event, listener) => (channel.listeners[event] = listener),
  send: (message, _, buffers) => ask("receive", JSON.stringify(message), ...buffers),
};

let link; // to the present state: its fragment, or the problem that prevents one
let addressTimer;

// The timer keeps changes apart. A state too large for a link clears the address, which would otherwise mislead.
function showAddress() {
  const hash = link.fragment ? `#${link.fragment}` : "";
  if (addressTimer || link.refused || hash === location.hash) return;
  history.replaceState(null, "", location.pathname + location.search + hash);
  addressTimer = setTimeout(() => {
    addressTimer = null;
    if (!waiting.length) showAddress();
  }, ADDRESS_INTERVAL_MS);
}

function take(answer, buffers) {
  if (answer.link.fragment !== link?.fragment) $("copied").replaceChildren();
  link = { ...answer.link, refused: answer.refused };
  $("refused").hidden = !answer.refused;
  for (const { method, state, content } of answer.messages) {
    if (method === "update") Object.assign(channel.state, state);
    if (method === "update") channel.listeners.change?.();
    else channel.listeners["msg:custom"](content, buffers);
  }
  waiting.shift().resolve(answer);
  if (!waiting.length) showAddress();
}

let stall;

function showProgress(bytes) {
  clearTimeout(stall);
  const isAllHere = $("progress").position < 0 || ($("progress").value += bytes) >= $("progress").max;
  $("doing").textContent = isAllHere ? "Starting Python" : "Loading Python";
  if (isAllHere) $("progress").removeAttribute("value");
  else stall = setTimeout(() => ($("doing").textContent = "The download has stalled. Try loading this page again."), STALLED_MS);
}

showProgress(0);
worker.onerror = (event) => fail(event.message ?? "Its files could not be loaded.");
worker.onmessage = ({ data: { arrived, failure, answer, buffers } }) => {
  if (failure) fail(failure);
  else if (answer) take(JSON.parse(answer), buffers);
  else showProgress(arrived);
};

$("copy").onclick = async () => {
  while (waiting.length) await waiting[0].promise; // a number that was just typed belongs in the link
  if (link.problem) return $("copied").replaceChildren(link.problem);
  const value = new URL(`#${link.fragment}`, location).href;
  try {
    await navigator.clipboard.writeText(value);
    $("copied").replaceChildren("Copied, with the settings, your rig and your comparison.");
  } catch {
    const box = Object.assign(document.createElement("input"), { value, readOnly: true, ariaLabel: "Link" });
    $("copied").replaceChildren("This browser keeps its clipboard closed. Copy the link from here:", box);
    box.focus();
    box.select();
  }
};

const openLink = (address) => ask("open_link", new URL(address).hash.slice(1));
addEventListener("hashchange", (event) => openLink(event.newURL)); // by now, showAddress may have changed it again
$("for-link").hidden = !location.hash;
globalThis.gpumodelPlotly = import("./plotly.js").then(() => window.Plotly, (error) => fail(error.message));

const opened = openLink(location.href);

// The stored answer is drawn as soon as plotly is here. Its controls wake once Python is.
await globalThis.gpumodelPlotly;
const model = { get: () => ({ limit: channel.state.limit, silence: BUSY }), widget_manager: { get_model: () => channel } };
await widget.render({ model, el: $("explorer") });
$("picture").remove();
$("explorer").querySelector("[data-link]").append($("link"));
await opened;
$("loading").hidden = $("for-link").hidden = true;
$("controls").disabled = false;
