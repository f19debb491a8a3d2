// A plot over time, drawn by uPlot.

import { element } from './dom.js'
import { clock } from './format.js'
import { load } from './libraries.js'
import { card, empty } from './widgets.js'

const HEIGHT = 150
const SHORTEST_SPAN = 300
// A canvas does not follow the colour scheme, so these suit both.
const COLOURS = ['#3b82f6', '#d97706']
const AXIS = { stroke: '#7c8594', font: '11px system-ui, sans-serif', grid: { stroke: '#80808026', width: 1 }, ticks: { show: false } }
const WHOLE_STEPS = [0, 1, 2, 3, 4, 5, 6].flatMap((power) => [1, 2, 5].map((step) => step * 10 ** power))
const MINUTE_STEPS = [1, 2, 5, 10, 15, 30, 60, 180, 720].map((minutes) => minutes * 60)

function options(uPlot, { series, format, isWhole, shape }, range) {
  // Away from the pointer, the legend has the latest value.
  const legend = (describe) => (chart, pointed, column, index) => {
    const value = index === null ? chart.data[column]?.findLast((each) => each !== null) : pointed
    return value == null ? '–' : describe(value)
  }
  const line = (label, index) => ({
    label,
    value: legend(format),
    stroke: COLOURS[index],
    width: 1.5,
    fill: index === 0 && shape !== 'points' ? `${COLOURS[index]}${shape === 'bars' ? '99' : '22'}` : undefined,
    paths: shape === 'bars' ? uPlot.paths.bars({ size: [0.7, 24] }) : undefined,
    points: { show: (chart) => shape === 'points' || (!shape && chart.data[0].length < 3), fill: COLOURS[index], size: 5 },
  })
  return {
    width: 0,
    height: HEIGHT,
    padding: [8, 16, 0, 0],
    cursor: { y: false, drag: { x: false } },
    scales: { x: { range }, y: { range: (_chart, _least, most) => [0, most > 0 ? most * 1.15 : 1] } },
    axes: [
      { ...AXIS, size: 24, space: 70, incrs: MINUTE_STEPS, values: (_chart, times) => times.map(minuteOf) },
      { ...AXIS, size: (_chart, labels) => widthOf(labels ?? []), space: 28, values: (_chart, values) => values.map(format), ...(isWhole && { incrs: WHOLE_STEPS }) },
    ],
    series: [{ label: 'At', value: legend((time) => clock(time * 1000)) }, ...Object.keys(series).map(line)],
  }
}

const widthOf = (labels) => 12 + 7 * Math.max(0, ...labels.map((label) => label.length))
const minuteOf = (time) => new Date(time * 1000).toLocaleTimeString([], { timeStyle: 'short', hourCycle: 'h23' })

/**
 * `series` has a function for each line, which gives a point's value. `shape` may be `bars` or `points`.
 * `draw` takes the points, each with its `time` in Unix seconds, and the first and the last time to show.
 */
export function plot(signal, definition) {
  const place = element('div', { class: 'plot', role: 'group', 'aria-label': `Plot: ${definition.title}` })
  let chart
  let data = [[], ...Object.values(definition.series).map(() => [])]
  let range = [0, SHORTEST_SPAN]
  const draw = (points, from, until = Date.now() / 1000) => {
    data = [(point) => point.time, ...Object.values(definition.series)].map((value) => points.map(value))
    range = [Math.min(from ?? until, points[0]?.time ?? until, until - SHORTEST_SPAN), until]
    chart?.setData(data)
    chart?.setLegend({ idx: chart.cursor.idx })
  }
  const begin = ({ default: uPlot }) => {
    if (signal.aborted) return
    chart = new uPlot({ ...options(uPlot, definition, () => range), width: place.clientWidth }, data, place)
    const observer = new ResizeObserver(() => chart.setSize({ width: place.clientWidth, height: HEIGHT }))
    observer.observe(place)
    signal.addEventListener('abort', () => {
      observer.disconnect()
      chart.destroy()
      chart = undefined
    })
  }
  load('uplot.js', 'uplot.css').then(begin, (error) => place.append(empty(error.message)))
  return { view: card(definition.title, place), draw }
}
