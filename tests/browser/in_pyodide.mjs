// Prints what every_preset.py gives in the built site's Python: node in_pyodide.mjs SITE SCRIPT
import { readFileSync } from "node:fs";
import { loadPyodide } from "../../site/node_modules/pyodide/pyodide.mjs";

const [site, script] = process.argv.slice(2);
const pyodide = await loadPyodide();
const extractDir = pyodide.pyimport("site").getsitepackages()[0];
for (const name of ["packages.zip", "gpumodel.zip"]) {
  pyodide.unpackArchive(new Uint8Array(readFileSync(`${site}/${name}`)), "zip", { extractDir });
}
pyodide.pyimport("no_ipython");
process.stdout.write(pyodide.runPython(`${readFileSync(script, "utf8")}\neverything()`));
