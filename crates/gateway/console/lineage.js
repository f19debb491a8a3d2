// What came from what: templates, the sandboxes started from them, their forks and their snapshots.
//
// Every link is an ID that the server recorded when the child was made. Names are only labels, since they move.

import { actingTeam, firstOf, summaryOf } from './api.js'
import { element, show } from './dom.js'
import { number, time } from './format.js'
import { button, card, clipped, code, empty, heading, labels, ofTeam, quiet, repeat, sandboxLink, stateBadge, styled } from './widgets.js'

const MOST = 10_000
const SHOWN_AT_ONCE = 50
/** How many ended ancestors one refresh looks up. */
const MOST_LOOKUPS = 100
const MOST_LABELS = 2
const OPEN_DEPTH = 8

/** Adds the ancestors that have ended. `ended` keeps them between refreshes, with null for those that are forgotten. */
async function withAncestors(live, snapshots, ended) {
  const sandboxes = new Map(live.map((sandbox) => [sandbox.sandboxID, sandbox]))
  for (const id of sandboxes.keys()) ended.delete(id)
  const wanted = new Set([...snapshots.map((snapshot) => snapshot.sandboxID), ...live.map((sandbox) => sandbox.parentID)])
  let lookups = 0
  // A set's iteration also visits what is added meanwhile.
  for (const id of wanted) {
    if (!id || sandboxes.has(id)) continue
    if (!ended.has(id) && lookups++ < MOST_LOOKUPS) ended.set(id, await summaryOf(id))
    const ancestor = ended.get(id)
    if (!ancestor) continue
    sandboxes.set(id, ancestor)
    wanted.add(ancestor.parentID)
  }
  return [...sandboxes.values()]
}

const kind = (name) => styled('kind', name)
const snapshotName = ({ names, snapshotID }) => (names.length > 0 ? clipped(names.join(' '), 'name') : code(snapshotID))

/** Returns the entries that have no parent. Each has an `id`, a `label` function and `children`. */
function arrange(sandboxes, snapshots) {
  const entries = new Map()
  const entry = (id, label) => {
    if (!entries.has(id)) entries.set(id, { id, label, children: [] })
    return entries.get(id)
  }
  const byID = new Map(snapshots.map((snapshot) => [snapshot.snapshotID, snapshot]))
  const sandboxEntry = (id) => entry(id, () => [kind('sandbox'), sandboxLink(id), quiet('gone')])
  const snapshotEntry = (id) => entry(id, () => [kind('snapshot'), code(id), quiet('gone')])
  const parentOf = ({ parentID, startedFrom, templateID, alias }) => {
    if (parentID) return sandboxEntry(parentID)
    if (startedFrom || byID.has(templateID)) return snapshotEntry(startedFrom ?? templateID)
    return entry(`${templateID} ${alias}`, () => [kind('template'), clipped(alias ?? templateID, 'name')])
  }
  for (const snapshot of snapshots) {
    const label = () => [kind('snapshot'), snapshotName(snapshot), quiet(time(snapshot.createdAt))]
    Object.assign(snapshotEntry(snapshot.snapshotID), { label, parent: sandboxEntry(snapshot.sandboxID) })
  }
  for (const sandbox of sandboxes) {
    const { sandboxID, parentID, rolledBackTo, metadata } = sandbox
    const label = () => [
      kind(parentID ? 'fork' : 'sandbox'),
      sandboxLink(sandboxID),
      stateBadge(sandbox),
      rolledBackTo && quiet('rolled back to ', byID.has(rolledBackTo) ? snapshotName(byID.get(rolledBackTo)) : code(rolledBackTo)),
      labels(metadata, MOST_LABELS),
    ]
    Object.assign(sandboxEntry(sandboxID), { label, parent: parentOf(sandbox) })
  }
  const roots = []
  for (const each of entries.values()) (each.parent?.children ?? roots).push(each)
  return roots
}

/** Makes elements only for what is open. `choices` has what the user has opened, closed or extended. */
function branches(entries, parentID, depth, choices) {
  const count = choices.counts.get(parentID) ?? SHOWN_AT_ONCE
  const choose = (map, id, value) => () => {
    map.set(id, value)
    choices.draw()
  }
  const branch = ({ id, label, children }) => {
    const isOpen = children.length > 0 && (choices.open.get(id) ?? (depth === 0 || (depth < OPEN_DEPTH && children.length < 10)))
    const attributes = { key: 'toggle', class: 'twisty', 'aria-expanded': String(isOpen), 'aria-label': 'Descendants' }
    const twisty = children.length > 0 ? button(isOpen ? '▾' : '▸', choose(choices.open, id, !isOpen), attributes) : styled('twisty')
    const line = element('div', {}, twisty, label(), children.length > 0 && !isOpen && quiet(`${number(children.length)} below`))
    return element('li', { key: id }, line, isOpen && branches(children, id, depth + 1, choices))
  }
  // This order changes with no pause or resume, and puts those with descendants first.
  const sorted = entries.toSorted((one, other) => Math.sign(other.children.length) - Math.sign(one.children.length) || (one.id < other.id ? -1 : 1))
  const extend = choose(choices.counts, parentID, count + SHOWN_AT_ONCE)
  const more = entries.length > count && element('li', {}, button(`${number(entries.length - count)} more`, extend))
  return element('ul', {}, sorted.slice(0, count).map(branch), more)
}

export function lineage(signal) {
  const view = element('div', { class: 'tree' }, empty('Loading…'))
  const ended = new Map()
  const choices = { open: new Map(), counts: new Map(), draw: () => {} }
  repeat(signal, 5000, async () => {
    const [live, snapshots] = await Promise.all(['/sandbox-summaries', '/snapshots'].map((path) => firstOf(path, MOST, actingTeam())))
    const roots = arrange(await withAncestors(live.items, snapshots.items, ended), snapshots.items)
    const note = () => (live.hasMore || snapshots.hasMore) && empty(`Only the newest ${number(MOST)} sandboxes and snapshots are shown.`)
    choices.draw = () => show(view, roots.length > 0 ? branches(roots, '', 0, choices) : empty('There are no sandboxes and no snapshots.'), note())
    choices.draw()
  })
  return [heading('Lineage', ofTeam()), card(null, view)]
}
