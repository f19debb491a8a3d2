// The nodes, and the last hour of all of them or of one.

import { get } from './api.js'
import { element, show } from './dom.js'
import { number, size } from './format.js'
import { followHistory, historyPlots, memoryLeft, overcommit, totals } from './history.js'
import { badge, bar, card, code, heading, link, quiet, repeat, styled, table, tile } from './widgets.js'

function tiles(now, { used = 0, bound = 0, hits = 0, misses = 0 }) {
  if (!now.pressure) return tile('Memory pressure', '–', 'no node answers')
  const hitRate = hits + misses > 0 ? `, ${number((100 * hits) / (hits + misses))}% hits` : ''
  return [
    tile('Running', number(now.runningSandboxes), `${number(now.queuedStarts)} waiting to start`),
    tile('Memory pressure', badge(now.pressure), memoryLeft(now)),
    tile('Overcommit', overcommit(now), `${size(now.configuredBytes)} configured`),
    tile('Disk', size(now.diskFreeBytes), 'free'),
    tile('Cache', size(used), `of ${size(bound)}${hitRate}`),
  ]
}

/** `present` has the latest sample of each node that has answered. */
export function nodeList(listed, present) {
  const measured = (describe, otherwise = () => '–') => (node) => (present.has(node.id) ? describe(present.get(node.id)) : quiet(otherwise(node)))
  return table(listed, (node) => node.id, [
    ['Node', (node) => link(['nodes', node.id], node.name)],
    ['Status', (node) => badge(node.status)],
    ['Pressure', measured((now) => badge(now.pressure), (node) => (node.status === 'lost' ? '–' : 'no answer'))],
    ['Running', measured((now) => number(now.runningSandboxes)), 'number'],
    ['Builds', (node) => number(node.runningBuilds), 'number'],
    ['Memory', measured((now) => styled('gauge', bar(1 - now.roomBytes / now.limitBytes), memoryLeft(now)))],
    ['Hypervisor', (node) => node.hypervisor],
    ['Version', (node) => node.version],
    ['ID', (node) => code(node.id)],
  ], 'No node has joined.')
}

export function node(signal, id) {
  const title = element('span', {}, id ? 'Node' : 'Nodes')
  const figures = element('div', { class: 'tiles' })
  const rows = card(null)
  const plots = historyPlots(signal, ['memory', 'overcommit', 'disk', 'sandboxes', 'starts', 'latency'])
  const readHistory = followHistory(id)
  repeat(signal, 3000, async () => {
    const [all, history, cache] = await Promise.all([get('/nodes'), readHistory(), get('/cache', { query: { node: id } })])
    const listed = all.filter((each) => !id || each.id === id)
    if (id && listed.length > 0) show(title, `Node ${listed[0].name}`)
    show(figures, tiles(totals(history.nodes), cache))
    show(rows, nodeList(listed, history.nodes))
    plots.update(history.samples)
  })
  return [heading(title), figures, rows, element('div', { class: 'columns thirds' }, plots.views)]
}

export const nodes = (signal) => node(signal, undefined)
