// The parts that the views share.

import { actingTeam, session } from './api.js'
import { BUSY, element, show } from './dom.js'
import { endName, isIntended } from './format.js'

const NOTICE_SHOWN_FOR = 8000
const TONES = new Map(Object.entries({
  running: 'good', ready: 'good', ample: 'good',
  paused: 'calm', building: 'calm', waiting: 'calm',
  tight: 'warn', draining: 'warn', drained: 'warn',
  short: 'bad', critical: 'bad', lost: 'bad', error: 'bad',
}))

export const styled = (name, ...children) => element('span', { class: name }, children)
export const quiet = (...children) => styled('quiet', children)
export const code = (text) => element('code', {}, text)
export const badge = (text, tone = TONES.get(text) ?? 'quiet') => styled(`badge ${tone}`, text)
export const empty = (...children) => element('p', { class: 'empty' }, children)
/** One line, which is cut short if it must be. */
export const clipped = (text, name = '') => element('span', { class: `clipped ${name}`, title: text }, text)

export function address(place, query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value))
  return `#${place.map(encodeURIComponent).join('/')}${search.size > 0 ? `?${search}` : ''}`
}

export const link = (place, ...children) => element('a', { href: address(place) }, children)
export const sandboxLink = (id) => link(['sandboxes', id], code(id))

export function labels(metadata, most = Infinity) {
  const pairs = Object.entries(metadata).map((pair) => pair.join('='))
  const rest = pairs.length > most && element('span', { class: 'quiet', title: pairs.slice(most).join('\n') }, `+${pairs.length - most}`)
  return styled('labels', pairs.slice(0, most).map((pair) => clipped(pair, 'label')), rest)
}

export function stateBadge({ state, code }) {
  return state === 'ended' ? badge(endName(code), isIntended(code) ? 'quiet' : 'bad') : badge(state)
}

export const heading = (title, ...rest) => element('div', { class: 'heading' }, element('h1', {}, title), rest)
/** Says whose things a page lists, if there is a choice. */
export const ofTeam = () => session.hasTeams && quiet(`of team ${actingTeam()}`)
export const card = (title, ...children) => element('section', { class: 'card' }, title && element('h2', {}, title), children)

export function tile(title, value, note) {
  const parts = [element('h2', {}, title), element('div', { class: 'value' }, value), quiet(note)]
  return element('section', { class: 'card tile', 'aria-label': title }, parts)
}

export function bar(fraction, tone = '') {
  return styled(`bar ${tone}`, element('span', { style: `width: ${(100 * Math.min(fraction || 0, 1)).toFixed(1)}%` }))
}

/** Takes pairs of a name and a value, and leaves out those with no value. */
export function facts(pairs) {
  const fact = ([name, value]) => element('div', { key: name }, element('dt', {}, name), element('dd', {}, value))
  return element('dl', { class: 'facts' }, pairs.filter(([, value]) => value).map(fact))
}

/** A column is its title, a function that gives an item's cell, and any class. One that is false is left out. */
export function table(items, keyOf, columns, ifEmpty) {
  if (items.length === 0) return empty(ifEmpty)
  const shown = columns.filter(Boolean)
  const head = ([title, , name]) => element('th', { class: name, key: title }, title)
  const cells = (item) => shown.map(([title, cell, name]) => element('td', { class: name, key: title }, cell(item)))
  const rows = items.map((item, index) => element('tr', { key: keyOf(item, index) }, cells(item)))
  const whole = element('table', {}, element('thead', {}, element('tr', {}, shown.map(head))), element('tbody', {}, rows))
  return element('div', { class: 'table' }, whole)
}

export function select(label, choices, chosen, onchange) {
  const option = ([value, text]) => element('option', { value, selected: value === chosen }, text)
  return element('select', { 'aria-label': label, onchange }, choices.map(option))
}

let noticeTimer

/** Shows a message over the page, where it moves nothing. Without one, it hides the last. */
export function notify(message, tone = '') {
  const notice = document.querySelector('#notice')
  clearTimeout(noticeTimer)
  notice.hidden = !message
  notice.className = `toast ${tone}`
  notice.replaceChildren(...(message ? [styled('message', message), button('Dismiss', () => {})] : []))
  if (message && !tone) noticeTimer = setTimeout(notify, NOTICE_SHOWN_FOR)
}

export async function reportingErrors(action) {
  notify(null)
  try {
    await action()
  } catch (error) {
    if (error.status !== 401) notify(error.message, 'bad')
  }
}

export function button(label, action, attributes = {}) {
  const onclick = async ({ currentTarget }) => {
    if (currentTarget.hasAttribute(BUSY)) return
    currentTarget.setAttribute(BUSY, 'true')
    await reportingErrors(action)
    currentTarget.removeAttribute(BUSY)
  }
  return element('button', { type: 'button', key: label, onclick, ...attributes }, label)
}

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds))

/** The errors of the refreshes that failed last time. */
const failures = new Map()

function noteOutcome(refresh, error) {
  if (error) failures.set(refresh, error)
  else failures.delete(refresh)
  const [first] = failures.values()
  const stale = document.querySelector('#stale')
  stale.hidden = !first
  show(stale, first && `This page is out of date: ${first.message}`)
}

/** Runs `refresh` now and then, one run at a time, until `signal` aborts. Returns a function that runs it once more. */
export function repeat(signal, milliseconds, refresh, { whileHidden = false } = {}) {
  let latest = Promise.resolve()
  let isQueued = false
  const run = async () => {
    isQueued = false
    if (signal.aborted) return
    const error = await refresh().then(() => null, (error) => error)
    if (!signal.aborted) noteOutcome(refresh, error)
  }
  const once = () => {
    if (!isQueued) latest = latest.then(run)
    isQueued = true
    return latest
  }
  const loop = async () => {
    while (!signal.aborted) {
      if (whileHidden || !document.hidden) await once()
      await sleep(milliseconds)
    }
  }
  signal.addEventListener('abort', () => noteOutcome(refresh, null))
  document.addEventListener('visibilitychange', () => document.hidden || once(), { signal })
  loop()
  return once
}

/** Buttons that walk a list's pages. `token()` is the current page's, and `update` takes the next one's. */
export function pager(refresh) {
  const tokens = []
  const view = element('div', { class: 'pager' })
  const turn = (label, change) => button(label, () => {
    change()
    return refresh()
  })
  const update = (next) => {
    show(view, tokens.length > 0 && turn('Previous', () => tokens.pop()), next && turn('Next', () => tokens.push(next)))
  }
  return { view, update, token: () => tokens.at(-1), reset: () => tokens.splice(0) }
}

/** A controller that also aborts when `signal` does. */
export function within(signal) {
  const controller = new AbortController()
  if (signal.aborted) controller.abort()
  signal.addEventListener('abort', () => controller.abort(), { signal: controller.signal })
  return controller
}
