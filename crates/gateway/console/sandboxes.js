// The list of sandboxes, a page at a time.

import { actions } from './actions.js'
import { get, page, seesAllTeams, summaryOf } from './api.js'
import { element, isInUse, show } from './dom.js'
import { MIB, duration, endName, size, time } from './format.js'
import { address, button, card, clipped, heading, labels, pager, quiet, repeat, sandboxLink, select, stateBadge, table } from './widgets.js'

const PAGE_SIZE = 50
const MOST_LABELS = 4
const STATES = [['', 'Running and paused'], ['running', 'Running'], ['paused', 'Paused'], ['ended', 'Ended']]

/** Reads `key=value` pairs with commas between them, or else one word. */
function readSearch(text) {
  if (!text.includes('=')) return { word: text.trim() }
  const pairs = text.split(/,(?=[^,=]+=)/).map((pair) => pair.split(/=(.*)/, 2).map((side) => encodeURIComponent(side.trim())))
  return { metadata: new URLSearchParams(pairs).toString() }
}

/** A word is the start of an ID or, if it starts none, a template. */
async function find({ search, ...filter }, nextToken) {
  const { word, metadata } = readSearch(search)
  const ask = (more) => page('/sandbox-summaries', { query: { ...filter, metadata, nextToken, limit: PAGE_SIZE, ...more } })
  const found = await ask({ prefix: word?.toLowerCase() })
  return word && found.items.length === 0 ? ask({ template: word }) : found
}

/** The rows that are shown, each in its place and up to date, and then any new ones that fit. */
async function inPlace(shown, found) {
  const latest = new Map(found.map((sandbox) => [sandbox.sandboxID, sandbox]))
  const update = async (old) => {
    const isOver = old.state === 'ended' && !old.canBeRestored
    return latest.get(old.sandboxID) ?? (isOver ? old : await summaryOf(old.sandboxID)) ?? old
  }
  const known = new Set(shown.map((sandbox) => sandbox.sandboxID))
  const added = found.filter((sandbox) => !known.has(sandbox.sandboxID))
  return [...(await Promise.all(shown.map(update))), ...added].slice(0, PAGE_SIZE)
}

function timeLeft({ state, secondsLeft }) {
  if (state === 'ended' || secondsLeft === null) return quiet('–')
  return state === 'running' ? duration(secondsLeft) : quiet(duration(secondsLeft))
}

function list(sandboxes, filter, privateBytes, refresh) {
  const isOfEnded = filter.state === 'ended'
  const memory = ({ sandboxID, state, memoryMB }) => [
    state === 'running' && privateBytes.has(sandboxID) && `${Math.floor(privateBytes.get(sandboxID) / MIB)} MiB of `,
    size(memoryMB * MIB),
  ]
  const nothing = isOfEnded ? 'No ended sandbox is remembered.' : 'There are no sandboxes. Start one with “aenv start”.'
  return table(sandboxes, (sandbox) => sandbox.sandboxID, [
    ['ID', (sandbox) => sandboxLink(sandbox.sandboxID), 'id'],
    ['State', stateBadge, isOfEnded ? 'ending' : 'state'],
    seesAllTeams() && ['Team', (sandbox) => clipped(sandbox.team), 'team'],
    ['Template', (sandbox) => clipped(sandbox.alias ?? sandbox.templateID), 'template'],
    isOfEnded ? ['Cause', (sandbox) => clipped(sandbox.cause ?? '')] : ['Memory', memory, 'memory'],
    isOfEnded ? ['Ended', (sandbox) => time(sandbox.endAt), 'time'] : ['Time left', timeLeft, 'time'],
    ['Metadata', (sandbox) => labels(sandbox.metadata, MOST_LABELS), 'metadata'],
    ['', (sandbox) => actions(sandbox, refresh), isOfEnded ? 'action' : 'actions'],
  ], Object.values(filter).some((value) => value && value !== 'ended') ? 'No sandbox matches.' : nothing)
}

export function sandboxes(signal, query) {
  const filter = { state: query.get('state') ?? '', code: query.get('code') ?? '', search: query.get('search') ?? '' }
  const rows = element('div', { class: 'sandboxes' })
  const cause = element('span', {})
  const pages = pager(() => refresh())
  let shown = { selection: '', sandboxes: [] }
  let privateBytes = new Map()

  const refresh = repeat(signal, 2000, async () => {
    const asked = { ...filter }
    const selection = JSON.stringify([asked, pages.token()])
    const { items, next } = await find(asked, pages.token())
    // A row that moved could put another sandbox's button under the pointer.
    const holdsStill = selection === shown.selection && isInUse(rows)
    shown = { selection, sandboxes: holdsStill ? await inPlace(shown.sandboxes, items) : items }
    show(rows, list(shown.sandboxes, asked, privateBytes, refresh))
    show(cause, asked.code && button(`Cause: ${endName(asked.code)} ✕`, () => choose({ code: '' })))
    pages.update(next)
  })
  // This one grows with the number of running sandboxes, so it holds nothing up.
  repeat(signal, 10_000, async () => {
    privateBytes = new Map((await get('/usage')).sandboxes.map((each) => [each.sandboxID, each.privateBytes]))
    await refresh()
  })

  const choose = (changes) => {
    Object.assign(filter, changes)
    history.replaceState(null, '', address(['sandboxes'], filter))
    pages.reset()
    return refresh()
  }
  const state = select('State', STATES, filter.state, ({ target }) => choose({ state: target.value, code: '' }))
  const search = element('input', {
    type: 'search',
    'aria-label': 'Search',
    placeholder: 'ID, template, or key=value',
    value: filter.search,
    oninput: ({ target }) => choose({ search: target.value }),
  })
  return [heading('Sandboxes', element('div', { class: 'controls' }, cause, state, search)), card(null, rows), pages.view]
}
