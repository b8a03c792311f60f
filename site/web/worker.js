// Runs python/bridge.py in Pyodide, off the page's thread. Each request is a method's name and its arguments.

import createPyodideModule from "./pyodide/pyodide.asm.js";
import { loadPyodide } from "./pyodide/pyodide.js";

const beside = (name) => new URL(name, import.meta.url).href;
const plainFetch = fetch;

// Counts what arrives, Pyodide's own files included, and gives WebAssembly the type that some hosts leave out.
globalThis.fetch = async (url, options) => {
  const response = await plainFetch(url, options);
  if (!response.ok) throw new Error(`${url}: ${response.status} ${response.statusText}`);
  const counter = new TransformStream({
    transform(chunk, stream) {
      postMessage({ arrived: chunk.length });
      stream.enqueue(chunk);
    },
  });
  const headers = `${url}`.endsWith(".wasm") ? { "Content-Type": "application/wasm" } : response.headers;
  return new Response(response.body.pipeThrough(counter), { headers });
};

async function start() {
  const archives = ["packages.zip", "gpumodel.zip"].map(async (name) => (await fetch(beside(name))).arrayBuffer());
  const [pyodide, ...contents] = await Promise.all([loadPyodide({ indexURL: beside("pyodide/"), createPyodideModule }), ...archives]);
  for (const content of contents) pyodide.unpackArchive(content, "zip", { extractDir: pyodide.pyimport("site").getsitepackages()[0] });
  pyodide.pyimport("no_ipython");
  return pyodide.pyimport("bridge").Bridge();
}

const bridge = start();

onmessage = async ({ data: [method, ...values] }) => {
  try {
    const result = (await bridge)[method](...values);
    const [answer, buffers] = result.toJs();
    result.destroy();
    postMessage({ answer, buffers });
  } catch (error) {
    postMessage({ failure: `${error.message ?? error}` });
  }
};
