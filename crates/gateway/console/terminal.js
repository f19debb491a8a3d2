// A shell in a sandbox, through the agent's Connect protocol.

import { send } from './api.js'
import { element, showProblem, styled } from './page.js'
import { Screen } from './screen.js'

const SIZE = { cols: 100, rows: 28 }
const SHELL = 'command -v bash >/dev/null && exec bash; exec sh'
const KEYS = new Map(Object.entries({
  Enter: '\r', Backspace: '\x7f', Tab: '\t', Escape: '\x1b', Delete: '\x1b[3~', Home: '\x1b[H', End: '\x1b[F',
  ArrowUp: '\x1b[A', ArrowDown: '\x1b[B', ArrowRight: '\x1b[C', ArrowLeft: '\x1b[D', PageUp: '\x1b[5~', PageDown: '\x1b[6~',
}))
const HEADER = 5

function frame(message) {
  const [body, header] = [new TextEncoder().encode(JSON.stringify(message)), new DataView(new ArrayBuffer(HEADER))]
  header.setUint32(1, body.length)
  return new Blob([header, body])
}

async function* messages(body) {
  let pending = new Uint8Array()
  for (const reader = body.getReader(); ; ) {
    const { value, done } = await reader.read()
    if (done) return
    pending = new Uint8Array(await new Blob([pending, value]).arrayBuffer())
    while (pending.length >= HEADER) {
      const end = HEADER + new DataView(pending.buffer, pending.byteOffset).getUint32(1)
      if (pending.length < end) break
      yield JSON.parse(new TextDecoder().decode(pending.subarray(HEADER, end)))
      pending = pending.subarray(end)
    }
  }
}

function typed({ key, ctrlKey, altKey, metaKey, shiftKey }) {
  // These are left to the browser, for copying and pasting.
  if (metaKey || (ctrlKey && (shiftKey || key === 'v' || (key === 'c' && !getSelection().isCollapsed)))) return undefined
  if (KEYS.has(key) || [...key].length > 1) return KEYS.get(key)
  return ctrlKey && !altKey ? String.fromCharCode(key.charCodeAt(0) & 31) : key
}

/** Runs a shell in `place` until it ends or the view is left. */
export async function terminal(signal, place, { sandboxID, envdAccessToken }) {
  const process = { tag: `console-${Math.random()}` }
  const call = (method, type, body, options) => {
    const headers = { 'Content-Type': type, 'E2b-Sandbox-Id': sandboxID, 'X-Access-Token': envdAccessToken }
    return send(`/process.Process/${method}`, { method: 'POST', headers, body, ...options })
  }
  const tell = (method, message) => call(method, 'application/json', JSON.stringify({ process, ...message }))
  const start = { process: { cmd: '/bin/sh', args: ['-c', SHELL], envs: { TERM: 'vt100' } }, pty: { size: SIZE }, ...process }
  const response = await call('Start', 'application/connect+json', frame(start), { signal })
  signal.addEventListener('abort', () => tell('SendSignal', { signal: 'SIGNAL_SIGHUP' }).catch(() => {}))

  // One request at a time keeps the keys in order.
  let [unsent, sending] = ['', Promise.resolve()]
  const flush = () => {
    const bytes = new TextEncoder().encode(unsent)
    unsent = ''
    return bytes.length > 0 && tell('SendInput', { input: { pty: btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join('')) } })
  }
  const enter = (event, text) => {
    if (!text) return
    event.preventDefault()
    unsent += text
    sending = sending.then(flush).catch(showProblem)
  }
  const view = element('pre', { className: 'screen', tabIndex: 0, ariaLabel: 'Terminal' })
  view.onkeydown = (event) => enter(event, typed(event))
  view.onpaste = (event) => enter(event, event.clipboardData.getData('text'))
  place.replaceChildren(view)
  view.focus()

  const [screen, decoder] = [new Screen(SIZE, view), new TextDecoder()]
  let ending = 'The connection was lost.'
  try {
    for await (const { event, error } of messages(response.body)) {
      if (event?.data) screen.write(decoder.decode(Uint8Array.from(atob(event.data.pty ?? ''), (letter) => letter.charCodeAt(0)), { stream: true }))
      if (event?.end || error) ending = error?.message ?? `The shell ended with ${event.end.status}.`
    }
  } catch {
    // A pause cuts the stream, and so does leaving the view.
  }
  view.onkeydown = view.onpaste = null
  place.append(styled('quiet', ending))
}
