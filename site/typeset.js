// Reads pages as a JSON list, and writes them back with the TeX in each <tex> element typeset. Bad TeX is an error.

import { json } from "node:stream/consumers";
import katex from "katex";

const typeset = (_, block, tex) => katex.renderToString(decodeURIComponent(tex), { displayMode: Boolean(block) });
const pages = await json(process.stdin);
process.stdout.write(JSON.stringify(pages.map((page) => page.replace(/<tex( block)?>(.*?)<\/tex>/g, typeset))));
