// The list of sandboxes, a page at a time, and one sandbox.

import { call, get, page } from './api.js'
import { button, code, element, link, pager, repeat, show, size, styled, table, time } from './page.js'
import { terminal } from './terminal.js'

const INTENDED = ['sandbox_deleted', 'sandbox_timeout', 'sandbox_expired']
const route = (id) => `/sandboxes/${encodeURIComponent(id)}`
const labels = (metadata) => Object.entries(metadata).map((pair) => pair.join('=')).join(' ')

export const sandboxLink = (id) => link(['sandboxes', id], code(id))

function act(label, id, action, refresh) {
  return button(label, async () => {
    const reply = await call('POST', `${route(id)}/${action}`, {})
    await refresh()
    // A fork's children fail one by one.
    if (reply?.[0]?.error) throw new Error(reply[0].error.message)
  })
}

function actions({ sandboxID: id, state }, refresh) {
  const remove = () => confirm(`Delete sandbox ${id} and all that is in it?`) && call('DELETE', route(id)).then(refresh)
  const toggle = state === 'running' ? act('Pause', id, 'pause', refresh) : act('Resume', id, 'connect', refresh)
  return [toggle, act('Fork', id, 'fork', refresh), button('Delete', remove)]
}

function liveTable(items, usage, refresh) {
  const row = (item) => [
    sandboxLink(item.sandboxID),
    item.alias ?? item.templateID,
    styled(item.state, item.storage ? `${item.state}, ${item.storage}` : item.state),
    item.state === 'running' && usage.has(item.sandboxID) ? `${size(usage.get(item.sandboxID))} of ${item.memoryMB} MiB` : `${item.memoryMB} MiB`,
    time(item.startedAt),
    labels(item.metadata),
    actions(item, refresh),
  ]
  return table(['ID', 'Template', 'State', 'Memory', 'Started', 'Metadata', ''], items.map(row), 'There are none.')
}

function endedTable(items, refresh) {
  const row = (item) => [
    sandboxLink(item.sandboxID),
    item.template,
    styled(INTENDED.includes(item.code) ? 'quiet' : 'failed', item.cause),
    time(item.endAt),
    labels(item.metadata),
    item.canBeRestored && act('Restore', item.sandboxID, 'restore', refresh),
  ]
  return table(['ID', 'Template', 'Cause', 'Ended', 'Metadata', ''], items.map(row), 'None has ended in the last day.')
}

export function sandboxes(signal) {
  const [list, pages] = [element('div'), pager(() => refresh())]
  const change = () => {
    pages.reset()
    search.disabled = state.value === 'ended'
    refresh()
  }
  const choices = Object.entries({ '': 'Running and paused', running: 'Running', paused: 'Paused', ended: 'Ended' })
  const state = element('select', { onchange: change, ariaLabel: 'State' }, choices.map(([value, text]) => element('option', { value }, text)))
  const search = element('input', { oninput: change, placeholder: 'Start of an ID, or key=value', size: 30, ariaLabel: 'Search' })
  let [usage, latest] = [new Map(), 0]
  const refresh = repeat(signal, 2000, async () => {
    const [turn, isEnded, [, name, value]] = [++latest, state.value === 'ended', search.value.match(/(.+?)=(.*)/) ?? []]
    const filter = name ? { metadata: new URLSearchParams([[name, value].map(encodeURIComponent)]) } : { prefix: search.value.trim() }
    const query = { nextToken: pages.token(), limit: 50 }
    const { items, next } = await (isEnded ? page('/sandboxes-ended', query) : page('/v2/sandboxes', { ...query, ...filter, state: state.value }))
    if (turn !== latest) return
    show(list, isEnded ? endedTable(items, refresh) : liveTable(items, usage, refresh))
    pages.update(next)
  })
  // This one grows with the number of running sandboxes, so it holds nothing up.
  repeat(signal, 10_000, async () => {
    usage = new Map((await get('/usage')).sandboxes.map((each) => [each.sandboxID, each.privateBytes]))
    await refresh()
  })
  return [state, search, list, pages.view]
}

export function sandbox(signal, id) {
  const [details, shell, log] = [element('div'), element('div'), element('pre', { className: 'log' })]
  const refresh = repeat(signal, 2000, async () => {
    const { logs } = await get(`/v2${route(id)}/logs`)
    show(log, logs.map((entry) => `${time(entry.timestamp)}  ${entry.message}\n`))
    try {
      const info = await get(route(id))
      const open = button('Terminal', () => terminal(signal, shell, info))
      show(details, liveTable([info], new Map(), refresh), info.state === 'running' && open, info.parentID && ['Forked from ', sandboxLink(info.parentID)])
    } catch (error) {
      show(details, element('p', { className: 'failed' }, error.message))
    }
  })
  return [details, shell, element('h2', {}, 'Log'), log]
}
