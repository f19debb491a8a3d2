// The first page: what runs, how quickly it starts, why it ends, and how short of memory the nodes are.

import { actingTeam, get, seesAllTeams, session } from './api.js'
import { element, show } from './dom.js'
import { counted, endName, isIntended, latency, number, sum } from './format.js'
import { followHistory, historyPlots, memoryLeft, startsOf, totals } from './history.js'
import { memoryUse, nodeLink, pressureBadge } from './nodes.js'
import { address, badge, bar, card, empty, heading, quiet, repeat, styled, table, tile } from './widgets.js'

function tiles(counts, { samples, nodes }) {
  const now = totals(nodes)
  const starts = startsOf(samples)
  const ends = Object.entries(counts.endedInLastHour)
  const failed = sum(ends.filter(([code]) => !isIntended(code)).map(([, count]) => count))
  const queued = now.queuedStarts > 0 ? styled('warn', `${number(now.queuedStarts)} queued now`) : 'none queued now'
  return [
    tile('Running', number(counts.running), `${number(counts.paused)} paused`),
    tile('Starts', number(starts.count), queued),
    starts.count > 0
      ? tile('Median start', latency(starts.median), `95% within ${latency(starts.p95)}`)
      : tile('Median start', '–', 'no starts'),
    tile('Failed', styled(failed > 0 ? 'bad' : '', number(failed)), `of ${counted(sum(ends.map(([, count]) => count)), 'end')}`),
    now.pressure ? tile('Memory pressure', badge(now.pressure), memoryLeft(now)) : tile('Memory pressure', '–', 'no node answers'),
  ]
}

function causes(ended) {
  const ends = Object.entries(ended).sort(([, one], [, other]) => other - one)
  if (ends.length === 0) return empty('No sandbox has ended in the last hour.')
  const row = ([code, count]) => {
    const parts = [styled('', endName(code)), bar(count / ends[0][1], isIntended(code) ? '' : 'bad'), styled('number', number(count))]
    return element('a', { key: code, href: address(['sandboxes'], { state: 'ended', code }) }, parts)
  }
  return element('div', { class: 'causes' }, ends.map(row))
}

function nodeList(listed, present) {
  return table(listed, (node) => node.id, [
    ['Name', nodeLink],
    ['Status', (node) => badge(node.status)],
    ['Pressure', (node) => pressureBadge(node, present.get(node.id))],
    ['Running', (node) => number(present.get(node.id)?.runningSandboxes ?? node.runningSandboxes), 'number'],
    ['Memory', (node) => memoryUse(present.get(node.id))],
  ], 'No node has joined.')
}

function scope() {
  if (seesAllTeams()) return 'All teams, over the last hour'
  if (session.role === 'admin' && !session.team) return 'The last hour'
  return `The last hour. Running, failed and ends count team ${actingTeam()}; the rest counts all teams.`
}

export function overview(signal) {
  const figures = element('div', { class: 'tiles' })
  const lists = element('div', { class: 'columns lists' })
  const plots = historyPlots(signal, ['sandboxes', 'memory', 'starts', 'latency'])
  const readHistory = followHistory()
  repeat(signal, 3000, async () => {
    const [counts, listed, history] = await Promise.all([get('/overview'), get('/nodes'), readHistory()])
    show(figures, tiles(counts, history))
    plots.update(history.samples)
    show(lists, card('Ends by cause', causes(counts.endedInLastHour)), card('Nodes', nodeList(listed, history.nodes)))
  })
  return [heading('Overview', quiet(scope())), figures, element('div', { class: 'columns' }, plots.views), lists]
}
