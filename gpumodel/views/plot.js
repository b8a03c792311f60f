// The browser's half of plot.py. plotly's own widget draws the figure; this file shares one copy of its 5 MB of code
// among all figures on the page, keeps each as wide as its container, and redraws it when the kernel replaces it.

async function importPlotlyWidget(model) {
  const holder = await model.widget_manager.get_model(model.get("_code_model_id"));
  return import(URL.createObjectURL(new Blob([holder.get("value")], { type: "text/javascript" })));
}

async function render({ model, el }) {
  globalThis.gpumodelPlotly ??= importPlotlyWidget(model).then((module) => [module.default, window.Plotly]);
  const [createWidget, Plotly] = await globalThis.gpumodelPlotly;
  const plot = el.appendChild(document.createElement("div"));
  el.classList.add("gpumodel-plot");

  const widget = createWidget();
  widget.initialize({ model });
  widget.render({ el: plot });

  let frame; // several changes between two frames cost one redraw
  const copy = (name) => structuredClone(model.get(name)); // plotly writes into what it is given
  const redraw = () => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(() => Plotly.react(plot, copy("_widget_data"), copy("_widget_layout"), copy("_config")));
  };
  model.on("change:_widget_data", redraw);
  model.on("change:_widget_layout", redraw);

  const resizes = new ResizeObserver(() => {
    if (plot.clientWidth && plot.clientWidth !== plot._fullLayout?.width) Plotly.Plots.resize(plot);
  });
  resizes.observe(el);

  return () => {
    cancelAnimationFrame(frame);
    resizes.disconnect();
    Plotly.purge(plot);
  };
}

export default { render };
