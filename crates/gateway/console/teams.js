// What teams use of their quotas now, and what they have used over a period.

import { get } from './api.js'
import { element, show } from './dom.js'
import { MIB, number, size } from './format.js'
import { HOUR } from './history.js'
import { bar, card, clipped, heading, quiet, repeat, select, styled, table } from './widgets.js'

const PERIODS = [['1', 'Last 24 hours'], ['7', 'Last 7 days'], ['30', 'Last 30 days']]
const NEARLY_FULL = 0.9
const MOST_ROWS = 200

function share(used, limit, format) {
  if (limit === null) return format(used)
  return styled('gauge', bar(used / limit, used >= NEARLY_FULL * limit ? 'warn' : ''), `${format(used)} of ${format(limit)}`)
}

function quotas(teams) {
  return table(teams, (team) => team.name, [
    ['Team', (team) => clipped(team.name)],
    ['Sandboxes', (team) => share(team.sandboxes, team.maxSandboxes, number)],
    ['CPUs', (team) => share(team.cpus, team.maxCpus, number)],
    ['Memory', (team) => share(team.memoryMB, team.maxMemoryMB, (mebibytes) => size(mebibytes * MIB))],
    ['Storage', (team) => share(team.storageBytes, team.maxStorageBytes, size)],
  ])
}

function report(entries, by) {
  const hours = (name) => (entry) => number(entry[name] / HOUR, 2)
  const largest = entries.toSorted((one, other) => other.cpuSeconds - one.cpuSeconds).slice(0, MOST_ROWS)
  const list = table(largest, (entry) => JSON.stringify([entry.team, entry.value]), [
    ['Team', (entry) => clipped(entry.team)],
    by && ['Value', (entry) => (entry.value === null ? quiet('none') : clipped(entry.value))],
    ['Sandbox hours', hours('sandboxSeconds'), 'number'],
    ['CPU hours', hours('cpuSeconds'), 'number'],
    ['GiB hours of memory', hours('memoryGiBSeconds'), 'number'],
    ['Storage', (entry) => size(entry.storageBytes), 'number'],
  ], 'Nothing was used in this period.')
  return [list, entries.length > MOST_ROWS && quiet(`These are the largest ${MOST_ROWS}. “aenv usage” lists all.`)]
}

export function teams(signal) {
  const present = element('div', {})
  const past = element('div', {})
  const onchange = () => refreshReport()
  const period = select('Period', PERIODS, '1', onchange)
  const key = element('input', { type: 'search', 'aria-label': 'Split by', placeholder: 'Split by a metadata key', onchange })
  repeat(signal, 5000, async () => show(present, quotas(await get('/teams'))))
  // The server measures the store for each report, so this one is seldom asked for.
  const refreshReport = repeat(signal, 60_000, async () => {
    const since = new Date(Date.now() - period.value * 24 * HOUR * 1000).toISOString()
    const by = key.value.trim()
    show(past, report(await get('/usage/report', { query: { since, by } }), by))
  })
  const controls = element('div', { class: 'heading' }, element('h2', {}, 'Usage'), element('div', { class: 'controls' }, period, key))
  return [heading('Teams'), card('In use now', present), card(null, controls, past)]
}
