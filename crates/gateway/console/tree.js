// What came from what: templates, the sandboxes started from them, their forks and their snapshots.

import { some } from './api.js'
import { button, code, element, showProblem, styled } from './page.js'
import { sandboxLink } from './sandboxes.js'

const MOST = 10_000
const SHOWN_AT_ONCE = 50

/** Gives each entry its children, and returns those that have no parent. */
function arrange(sandboxes, snapshots) {
  const [entries, roots] = [new Map(), []]
  const entry = (id) => entries.get(id) ?? entries.set(id, { label: () => [code(id), styled('quiet', ' (gone)')], children: [] }).get(id)
  const named = new Map(snapshots.flatMap((snapshot) => snapshot.names.map((name) => [name.split(':')[0], snapshot])))
  for (const { snapshotID, sandboxID, names } of snapshots) {
    Object.assign(entry(snapshotID), { parent: entry(sandboxID), label: () => ['snapshot ', code(names.join(' ') || snapshotID)] })
  }
  for (const { sandboxID, templateID, parentID, alias, state, startedAt } of sandboxes) {
    // A name may have moved on to a later snapshot.
    const snapshot = new Date(named.get(alias)?.createdAt) < new Date(startedAt) ? named.get(alias) : undefined
    const parent = entry(parentID ?? snapshot?.snapshotID ?? templateID)
    if (!parentID && !snapshot && alias) parent.label = () => ['template ', element('strong', {}, alias)]
    Object.assign(entry(sandboxID), { parent, label: () => [parentID && 'fork ', sandboxLink(sandboxID), ' ', styled(state, state)] })
  }
  // A resume moves a sandbox's start past the snapshots that descend from it.
  for (const each of entries.values()) {
    const above = new Set()
    for (let at = each.parent; at && !above.has(at); at = at.parent) above.add(at)
    if (above.has(each)) each.parent = undefined
  }
  for (const each of entries.values()) (each.parent?.children ?? roots).push(each)
  return roots
}

/** Makes elements only for what is open. */
function list(entries, depth) {
  const made = element('ul')
  const extend = (from) => {
    made.append(...entries.slice(from, from + SHOWN_AT_ONCE).map((entry) => element('li', {}, branch(entry, depth))))
    const left = entries.length - from - SHOWN_AT_ONCE
    const more = element('li', {}, button(`${left} more`, () => {
      more.remove()
      extend(from + SHOWN_AT_ONCE)
    }))
    if (left > 0) made.append(more)
  }
  extend(0)
  return made
}

function branch({ label, children }, depth) {
  if (children.length === 0) return label()
  children.sort((one, other) => other.children.length - one.children.length)
  const fill = () => made.children.length === 1 && made.append(list(children, depth + 1))
  const made = element('details', { ontoggle: fill, open: depth === 0 || (depth < 6 && children.length < 10) }, element('summary', {}, label()))
  return made
}

export function tree() {
  const view = element('div', { className: 'tree' }, styled('quiet', 'Loading'))
  const load = async () => {
    const [sandboxes, snapshots] = await Promise.all([some('/v2/sandboxes', MOST), some('/snapshots', MOST)])
    const roots = arrange(sandboxes.items, snapshots.items)
    const note = sandboxes.hasMore || snapshots.hasMore ? `Only the newest ${MOST} of each are shown.` : roots.length ? '' : 'There are none.'
    view.replaceChildren(styled('quiet', note), list(roots, 0))
  }
  load().catch(showProblem)
  return [view]
}
