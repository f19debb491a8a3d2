// The first page: what runs, how quickly it starts, why it ends, and how short of memory the nodes are.

import { actingTeam, get, seesAllTeams, session } from './api.js'
import { element, show } from './dom.js'
import { counted, endName, isIntended, latency, number, sum } from './format.js'
import { followHistory, historyPlots, memoryLeft, startsOf, totals } from './history.js'
import { nodeList } from './nodes.js'
import { address, badge, bar, card, empty, heading, quiet, repeat, styled, tile } from './widgets.js'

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

function scope() {
  if (seesAllTeams()) return 'All teams, over the last hour'
  if (session.role === 'admin' && !session.team) return 'The last hour'
  return `The last hour. Running, failed and ends count team ${actingTeam()}; the rest counts all teams.`
}

export function overview(signal) {
  const figures = element('div', { class: 'tiles' })
  const ends = element('div', {})
  const nodes = card(null)
  const plots = historyPlots(signal, ['sandboxes', 'starts', 'latency', 'memory', 'overcommit'])
  const readHistory = followHistory()
  repeat(signal, 3000, async () => {
    const [counts, listed, history] = await Promise.all([get('/overview'), get('/nodes'), readHistory()])
    show(figures, tiles(counts, history))
    plots.update(history.samples)
    show(ends, causes(counts.endedInLastHour))
    show(nodes, nodeList(listed, history.nodes))
  })
  const cards = element('div', { class: 'columns thirds' }, plots.views, card('Ends by cause', ends))
  return [heading('Overview', quiet(scope())), figures, cards, nodes]
}
