// One sandbox in any state: its facts, its deadline, a terminal, and tabs for what it has done.

import { actions, change, timeKept } from './actions.js'
import { get, mayWrite, session, summaryOf } from './api.js'
import { element, show } from './dom.js'
import { files } from './files.js'
import { MIB, counted, duration, isIntended, size, time } from './format.js'
import { commands, log, usage } from './record.js'
import { terminal } from './terminal.js'
import {
  button, card, clipped, code, empty, facts, heading, labels, link, notify, repeat, reportingErrors, sandboxLink, select,
  stateBadge, within,
} from './widgets.js'

const TABS = { Commands: commands, Files: files, Log: log, Usage: usage }
const UNITS = [['60', 'minutes'], ['3600', 'hours'], ['86400', 'days']]

function deadline(sandbox) {
  const { state, secondsLeft, endAt, onTimeout, canBeRestored } = sandbox
  if (state === 'running') return `${onTimeout === 'kill' ? 'Is deleted' : 'Pauses'} in ${duration(secondsLeft)}, at ${time(endAt)}`
  if (state === 'paused') return `${duration(timeKept(sandbox))} after it is resumed`
  return canBeRestored && `${duration(timeKept(sandbox))} after it is restored`
}

function describe(sandbox, nodeNames) {
  const { state, nodeID, metadata } = sandbox
  return facts([
    ['Deadline', deadline(sandbox)],
    ['Template', clipped(sandbox.alias ?? sandbox.templateID)],
    ['Size', sandbox.cpuCount > 0 && `${counted(sandbox.cpuCount, 'CPU')}, ${size(sandbox.memoryMB * MIB)}`],
    ['Started', time(sandbox.startedAt)],
    [state === 'ended' ? 'Ended' : 'Paused', state !== 'running' && time(sandbox.endAt)],
    ['Kept until', sandbox.expiresAt && time(sandbox.expiresAt)],
    ['Node', nodeID && link(['nodes', nodeID], nodeNames.get(nodeID) ?? nodeID)],
    ['Team', session.hasTeams && sandbox.team],
    ['Forked from', sandbox.parentID && sandboxLink(sandbox.parentID)],
    ['Started from snapshot', sandbox.startedFrom && code(sandbox.startedFrom)],
    ['Rolled back to', sandbox.rolledBackTo && code(sandbox.rolledBackTo)],
    ['Metadata', Object.keys(metadata).length > 0 && labels(metadata)],
  ])
}

function deadlineForm(setTimeLeft) {
  const amount = element('input', { type: 'number', min: 1, step: 'any', value: 1, required: true })
  const unit = select('Unit', UNITS, '3600')
  const onsubmit = (event) => {
    event.preventDefault()
    reportingErrors(() => setTimeLeft(Math.round(amount.value * unit.value)))
  }
  const parts = [element('label', {}, 'Move the deadline to ', amount), unit, 'from now', element('button', {}, 'Move')]
  return element('form', { class: 'controls deadline', hidden: true, onsubmit }, parts)
}

/** A tab's view takes a signal and the sandbox. It is made again when the sandbox changes its state. */
function tabs(signal) {
  const bar = element('div', { class: 'tabs', role: 'tablist' })
  const panel = element('div', { role: 'tabpanel' })
  let chosen = 'Commands'
  let shown = { name: '', leave: () => {} }
  const update = (sandbox) => {
    const choose = (name) => () => {
      chosen = name
      update(sandbox)
    }
    show(bar, Object.keys(TABS).map((name) => button(name, choose(name), { role: 'tab', 'aria-selected': String(name === chosen) })))
    const name = `${chosen} ${sandbox.state}`
    if (name === shown.name) return
    shown.leave()
    const controller = within(signal)
    shown = { name, leave: () => controller.abort() }
    panel.replaceChildren(...TABS[chosen](controller.signal, sandbox))
  }
  return { view: card(null, bar, panel), update }
}

export function sandbox(signal, id) {
  const header = element('div', {})
  const details = element('div', {})
  const shell = terminal(signal)
  const record = tabs(signal)
  const form = deadlineForm(async (timeout) => {
    await change(latest, 'timeout', { timeout })
    await refresh()
  })
  let latest
  let nodeNames

  const takeSnapshot = async () => notify(['Saved as snapshot ', code((await change(latest, 'snapshots')).snapshotID)])
  const refresh = repeat(signal, 2000, async () => {
    nodeNames ??= new Map((await get('/nodes')).map((node) => [node.id, node.name]))
    latest = await summaryOf(id)
    const canEnter = latest?.state === 'running' && mayWrite()
    form.hidden = !canEnter
    record.view.hidden = !latest
    if (!latest) {
      show(header, heading(code(id)))
      show(details, empty('There is no such sandbox, or it ended so long ago that the server has forgotten it.'))
      return
    }
    const buttons = [
      canEnter && button('Terminal', () => shell.open(latest), { class: 'primary' }),
      latest.state !== 'ended' && mayWrite() && button('Snapshot', takeSnapshot),
      actions(latest, refresh),
    ]
    const cause = latest.cause && element('p', { class: `cause ${isIntended(latest.code) ? '' : 'bad'}` }, `It ended: ${latest.cause}`)
    show(header, heading(code(id), stateBadge(latest), element('div', { class: 'controls' }, buttons)))
    show(details, cause, describe(latest, nodeNames))
    record.update(latest)
  })
  return [header, card(null, details, form), shell.view, record.view]
}
