// The tabs that show what a sandbox has done: its commands, its log and its use of resources.

import { get, route } from './api.js'
import { element, show } from './dom.js'
import { MIB, clock, latency, number, size, time } from './format.js'
import { logView } from './log.js'
import { plot } from './plot.js'
import { badge, code, empty, facts, quiet, repeat, table } from './widgets.js'

const MOST_LOG_ENTRIES = 1000

const recordOf = ({ sandboxID, team }) => get(route`/sandboxes/${sandboxID}/record`, { team })
const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`)

/** The SDKs wrap each command in a shell, which would hide it. */
function commandLine({ argv }) {
  const isWrapped = argv.length === 4 && argv.slice(0, 3).join(' ') === '/bin/bash -l -c'
  return isWrapped ? argv[3] : argv.map(quoted).join(' ')
}

function outcome({ exit, pid }, { state }) {
  if (!exit && pid === null) return badge('not confirmed')
  if (!exit) return state === 'ended' ? badge('no exit seen') : badge(state)
  if (exit.outOfMemory) return badge('out of memory', 'bad')
  return exit.timedOut ? badge('timed out', 'bad') : badge(`exit ${exit.code}`, exit.code === 0 ? 'quiet' : 'bad')
}

function incidents({ refusals, memoryKills }) {
  const byIndex = (_, index) => index
  return [
    refusals.length > 0 && [element('h2', {}, 'Refused connections'), table(refusals, byIndex, [
      ['Time', (refusal) => time(refusal.time)],
      ['Destination', ({ name, destination }) => code(name ? `${name} (${destination})` : destination), 'wraps'],
      ['Protocol', (refusal) => refusal.protocol],
      ['Reason', ({ cause, byPolicy }) => cause ?? (byPolicy ? 'its network policy' : 'closed to all sandboxes'), 'wraps'],
    ])],
    memoryKills.length > 0 && [element('h2', {}, 'Killed for lack of memory'), table(memoryKills, byIndex, [
      ['Time', (kill) => time(kill.time)],
      ['Process', (kill) => code(`${kill.name} (${kill.pid})`)],
      ['Memory', (kill) => size(kill.bytes), 'number'],
    ])],
  ]
}

export function commands(signal, sandbox) {
  const view = element('div', {})
  repeat(signal, 3000, async () => {
    const record = await recordOf(sandbox)
    const list = table(record.commands.toReversed(), (command) => `${command.startedAt} ${command.pid}`, [
      ['Started', (command) => time(command.startedAt)],
      ['Command', (command) => code(commandLine(command)), 'wraps wide'],
      ['User', ({ user, service }) => (service ? `${user} in ${service}` : user)],
      ['Result', (command) => outcome(command, sandbox)],
      ['Took', ({ exit }) => exit && latency(exit.durationMs), 'number'],
    ], 'It has run no commands.')
    show(view, list, record.isTruncated && empty('The record is full, so earlier commands are gone.'), incidents(record))
  })
  return [view]
}

export function log(signal, { sandboxID, team }) {
  const { view, setLines } = logView()
  const line = ({ timestamp, level, message, fields }) => ({ prefix: `${clock(timestamp)} ${fields.service ?? fields.source}`, level, message })
  repeat(signal, 3000, async () => {
    const query = { direction: 'backward', limit: MOST_LOG_ENTRIES }
    const { logs } = await get(route`/v2/sandboxes/${sandboxID}/logs`, { query, team })
    await setLines(logs.toReversed().map(line))
  })
  return [view]
}

const PLOTS = [
  { title: 'CPU', format: (value) => `${number(value, 1)}%`, series: { Used: (sample) => sample.cpuUsedPct } },
  {
    title: 'Memory',
    format: (value) => `${number(value)} MiB`,
    series: { Used: (sample) => sample.memUsed / MIB, Total: (sample) => sample.memTotal / MIB },
  },
]

export function usage(signal, sandbox) {
  const { sandboxID, team, state } = sandbox
  const figures = element('div', {})
  const plots = state === 'running' ? PLOTS.map((definition) => plot(signal, definition)) : []
  repeat(signal, 5000, async () => {
    const { cpuMs, sentBytes, receivedBytes, memoryBytes, diskBytes } = (await recordOf(sandbox)).usage
    const optional = (bytes) => (bytes === null ? quiet('not measured') : size(bytes))
    show(figures, facts([
      ['CPU time', latency(cpuMs)],
      ['Sent', size(sentBytes)],
      ['Received', size(receivedBytes)],
      ['In memory', optional(memoryBytes)],
      ['On disk', optional(diskBytes)],
    ]))
    if (plots.length === 0) return
    const samples = await get(route`/sandboxes/${sandboxID}/metrics`, { team })
    const points = samples.map((sample) => ({ ...sample, time: sample.timestampUnix }))
    for (const { draw } of plots) draw(points, points[0]?.time, points.at(-1)?.time)
  })
  return [figures, element('div', { class: 'columns' }, plots.map(({ view }) => view))]
}
