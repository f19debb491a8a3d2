// The buttons that change a sandbox.

import { call, mayWrite, route, summaryOf } from './api.js'
import { button, notify, sandboxLink } from './widgets.js'

/** A sandbox that paused at its deadline has no time left, and would pause again at once. */
const LEAST_SECONDS = 300
/** For a sandbox that an earlier release stopped, which did not record its deadline. */
const SECONDS_IF_UNKNOWN = 3600

/** The time that a resume, a restore or a fork gives. The API's own default would cut it to five minutes. */
export const timeKept = ({ secondsLeft }) => Math.max(secondsLeft ?? SECONDS_IF_UNKNOWN, LEAST_SECONDS)

export function change({ sandboxID, team }, action, body = {}) {
  return call('POST', route`/sandboxes/${sandboxID}/${action}`, { body, team })
}

async function keepingTime(sandbox, action) {
  // The row may be older than a change of the deadline.
  const present = (await summaryOf(sandbox.sandboxID)) ?? sandbox
  return change(sandbox, action, { timeout: timeKept(present) })
}

async function fork(sandbox) {
  const [child] = await keepingTime(sandbox, 'fork')
  if (child.error) throw new Error(child.error.message)
  notify(['Forked as ', sandboxLink(child.sandbox.sandboxID)])
}

async function remove({ sandboxID, team }) {
  if (confirm(`Delete sandbox ${sandboxID} and all that is in it?`)) await call('DELETE', route`/sandboxes/${sandboxID}`, { team })
}

export function actions(sandbox, refresh) {
  if (!mayWrite()) return []
  const action = (label, run, attributes) => button(label, () => run().finally(refresh), attributes)
  if (sandbox.state === 'ended') {
    return sandbox.canBeRestored ? [action('Restore', () => keepingTime(sandbox, 'restore'), { class: 'primary' })] : []
  }
  // Under one key, the button stays busy while it turns into the other.
  const toggle = { key: 'toggle', class: 'toggle' }
  return [
    sandbox.state === 'running'
      ? action('Pause', () => change(sandbox, 'pause'), toggle)
      : action('Resume', () => keepingTime(sandbox, 'connect'), toggle),
    action('Fork', () => fork(sandbox)),
    action('Delete', () => remove(sandbox), { class: 'danger' }),
  ]
}
