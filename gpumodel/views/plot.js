// The browser's half of plot.py. plotly's own widget draws the figure; this file shares one copy of its 5 MB of code
// among all figures on the page, keeps each as wide as its container, and redraws it when the kernel replaces it.

async function importPlotlyWidget(model) {
  const holder = await model.widget_manager.get_model(model.get("_code_model_id"));
  return import(URL.createObjectURL(new Blob([holder.get("value")], { type: "text/javascript" })));
}

// anywidget drops every message to a widget that took over 2 s to start, as a figure may while the page is busy loading
// plotly's code. If an empty message is refused, take messages as a plain widget does, and ask for what was missed.
async function keepListening(model) {
  const find = (name) => model.widget_manager.get_model(model.get(name));
  const [figure, plain] = await Promise.all([find("_own_model_id"), find("_code_model_id")]);
  try {
    await figure._handle_comm_msg({ content: { data: {} } });
  } catch {
    figure.comm.on_msg(plain._handle_comm_msg.bind(figure));
    figure.comm.send({ method: "request_state" }, {});
  }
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
  keepListening(model);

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
