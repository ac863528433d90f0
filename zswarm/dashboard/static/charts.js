// Draws curves by global step, with uPlot.
"use strict";

class Chart {
  // `readout` is the element that tells the point under the pointer.
  constructor(parent, readout) {
    Object.assign(this, { parent, readout, plot: null, logarithmic: false });
    this.observer = new ResizeObserver(() => parent.clientWidth && this.plot?.setSize(this.size()));
    this.observer.observe(parent);
  }

  size() {
    return { width: this.parent.clientWidth, height: this.parent.clientHeight };
  }

  draw(curve, logarithmic = false) {
    if (!this.plot || logarithmic !== this.logarithmic) {
      this.plot?.destroy();
      this.logarithmic = logarithmic;
      this.plot = new uPlot(this.options(), [[], []], this.parent);
    }
    this.plot.setData([curve.map(([step]) => step), curve.map(([, value]) => value)]);
  }

  remove() {
    this.observer.disconnect();
    this.plot?.destroy();
  }

  options() {
    const colour = (name) => () => getComputedStyle(document.body).getPropertyValue(name);
    const axis = { stroke: colour("--quiet"), grid: { stroke: colour("--line"), width: 1 }, ticks: { show: false } };
    const read = ({ cursor: { idx }, data }) => {
      this.readout.textContent = idx == null ? "" : `step ${count(data[0][idx])}: ${number(data[1][idx], 4)}`;
    };
    const labels = (_, ticks) => ticks.map((tick) => (tick == null ? "" : number(tick, 4)));
    const steps = Array.from({ length: 19 }, (_, power) => [1, 2, 5].map((n) => n * 10 ** power)).flat();
    return {
      ...this.size(),
      legend: { show: false }, cursor: { y: false, drag: { x: false } },
      scales: { x: { time: false }, y: { distr: this.logarithmic ? 3 : 1 } },
      axes: [{ ...axis, size: 30, incrs: steps }, { ...axis, size: 64, values: labels }],
      series: [{}, { stroke: colour("--accent"), width: 2, fill: "#5b6cf018" }],
      hooks: { setCursor: [read] },
    };
  }
}
