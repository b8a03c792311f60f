// Runs python/bridge.py in Pyodide, off the page's thread. Each request is a method's name and its arguments.

import createPyodideModule from "./pyodide/pyodide.asm.js";
import { loadPyodide } from "./pyodide/pyodide.js";

const beside = (name) => new URL(name, import.meta.url).href;
const plainFetch = fetch;

// Counts what arrives, Pyodide's own files included, says if a download fails, and gives WebAssembly the type
// that some hosts leave out.
globalThis.fetch = async (url, options) => {
  const report = (error) => postMessage({ failure: `${url}: ${error.message}` }) ?? Promise.reject(error);
  const response = await plainFetch(url, options).catch(report);
  if (!response.ok) await report(new Error(`${response.status} ${response.statusText}`));
  const counter = new TransformStream({
    transform(chunk, stream) {
      postMessage({ arrived: chunk.length });
      stream.enqueue(chunk);
    },
  });
  const headers = `${url}`.endsWith(".wasm") ? { "Content-Type": "application/wasm" } : response.headers;
  response.body.pipeTo(counter.writable).catch(report);
  return new Response(counter.readable, { headers });
};

// Pyodide only logs a failure to fetch or compile its WebAssembly, and would then wait for ever.
const instantiate = WebAssembly.instantiateStreaming;
WebAssembly.instantiateStreaming = (...given) =>
  instantiate(...given).catch((error) => {
    postMessage({ failure: `pyodide.asm.wasm: ${error.message}` });
    throw error;
  });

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
