// The nodes' last hour, and the plots that are made of it.

import { get } from './api.js'
import { GIB, latency, number, size, sum } from './format.js'
import { plot } from './plot.js'

export const HOUR = 3600
const MINUTE = 60
/** The latest samples still change, so they are asked for again. */
const UNSETTLED_SECONDS = 30
const PRESSURES = ['ample', 'tight', 'short', 'critical']

/** Returns a function that gives the samples of one node or of all, and each node's present figures. */
export function followHistory(node) {
  let samples = []
  return async () => {
    const since = samples.length > 0 && samples.at(-1).time - UNSETTLED_SECONDS
    const { samples: latest, nodes } = await get('/node-history', { query: { node, since } })
    if (latest.length > 0) {
      const isKept = ({ time }) => time < latest[0].time && time >= latest.at(-1).time - HOUR
      samples = [...samples.filter(isKept), ...latest]
    }
    return { samples, nodes: new Map(Object.entries(nodes)) }
  }
}

/** The sums of the nodes' present figures, and the worst of their pressures. */
export function totals(nodes) {
  const all = [...nodes.values()]
  const names = ['limitBytes', 'roomBytes', 'configuredBytes', 'diskFreeBytes', 'queuedStarts', 'runningSandboxes']
  const sums = Object.fromEntries(names.map((name) => [name, sum(all.map((node) => node[name]))]))
  return { ...sums, pressure: PRESSURES.findLast((level) => all.some((node) => node.pressure === level)) }
}

// These two are worded as in `aenv top`.
export const memoryLeft = ({ roomBytes, limitBytes }) => `${size(roomBytes)} of ${size(limitBytes)} left`
export const overcommit = ({ configuredBytes, limitBytes }) => `${(configuredBytes / (limitBytes || 1)).toFixed(2)}x`

/** How many starts the samples have, and percentiles of their milliseconds, which are null without any. */
export function startsOf(samples) {
  const pairs = samples.flatMap((sample) => Object.entries(sample.starts)).sort(([one], [other]) => one - other)
  const count = sum(pairs.map(([, starts]) => starts))
  const percentile = (fraction) => {
    let seen = 0
    const found = pairs.find(([, starts]) => (seen += starts) >= fraction * count)
    return found ? Number(found[0]) : null
  }
  return { count, median: percentile(0.5), p95: percentile(0.95) }
}

function byMinute(samples) {
  const groups = Map.groupBy(samples, ({ time }) => time - (time % MINUTE))
  return [...groups].map(([time, group]) => ({ time, ...startsOf(group) }))
}

const asCount = { format: (value) => number(value), isWhole: true }
const asGibibytes = { format: (value) => `${number(value, 2)} GiB` }

const PLOTS = {
  sandboxes: {
    title: 'Sandboxes',
    ...asCount,
    series: { Running: (sample) => sample.runningSandboxes, Queued: (sample) => sample.queuedStarts },
  },
  starts: { title: 'Starts per minute', ...asCount, group: byMinute, shape: 'bars', series: { Starts: (minute) => minute.count } },
  latency: {
    title: 'Start latency',
    format: latency,
    isWhole: true,
    group: byMinute,
    shape: 'points',
    series: { Median: (minute) => minute.median, '95%': (minute) => minute.p95 },
  },
  memory: {
    title: 'Memory',
    ...asGibibytes,
    series: { Used: (sample) => (sample.limitBytes - sample.roomBytes) / GIB, Limit: (sample) => sample.limitBytes / GIB },
  },
  overcommit: {
    title: 'Overcommit',
    format: (value) => `${value.toFixed(2)}x`,
    series: { 'Configured / limit': (sample) => sample.configuredBytes / (sample.limitBytes || 1) },
  },
  disk: { title: 'Disk', ...asGibibytes, series: { Free: (sample) => sample.diskFreeBytes / GIB } },
}

export function historyPlots(signal, names) {
  const plots = names.map((name) => ({ group: PLOTS[name].group, ...plot(signal, PLOTS[name]) }))
  const update = (samples) => {
    for (const { group, draw } of plots) draw(group?.(samples) ?? samples, samples[0]?.time, samples.at(-1)?.time)
  }
  return { views: plots.map(({ view }) => view), update }
}
