// A shell in a sandbox, which outlasts pauses and cut connections.
//
// Input and output are both counted in bytes, so after a cut each goes on where it stopped, with nothing lost or repeated.

import { change } from './actions.js'
import { joined } from './agent.js'
import { summaryOf } from './api.js'
import { sleep } from './widgets.js'

const SERVICE = '/process.Process'
const PROCESS = {
  cmd: '/bin/sh',
  args: ['-c', 'export LANG=${LANG:-C.UTF-8}; command -v bash >/dev/null && exec bash; exec sh'],
  envs: { TERM: 'xterm-256color', COLORTERM: 'truecolor' },
}
const LONGEST_INPUT = 16_384
const RETRY_AFTER = 1000
/** What the agent answers if it has no such shell, or only an earlier state of it. */
const LOST_CODES = ['not_found', 'invalid_argument']

/** A sandbox is listed as running until its pause is over. An extension by nothing waits for that pause, and is then refused. */
const staysRunning = (sandbox) => change(sandbox, 'refreshes', { duration: 0 }).then(() => true, () => false)

export class Shell {
  #agent
  #sandboxID
  #process = { tag: `console-${crypto.getRandomValues(new Uint32Array(2)).join('')}` }
  #size
  #closing = new AbortController()
  #hasStarted = false
  #isConnected = false
  #hasExited = false
  #received = 0
  #sent = 0
  #unsent = new Uint8Array()
  #isSending = false
  #resizing = Promise.resolve()

  constructor(agent, sandboxID, size) {
    this.#agent = agent
    this.#sandboxID = sandboxID
    this.#size = size
  }

  /** Starts it, and returns how it ended. `onState` hears of `connected`, `paused` and `reconnecting`. */
  async run(onOutput, onState) {
    while (!this.#closing.signal.aborted) {
      try {
        const end = await this.#follow(onOutput, onState)
        if (end) return `The shell ended with ${end.status}.`
      } catch (error) {
        if (!this.#hasStarted) return `The shell did not start: ${error.message}`
        const isLost = !this.#isConnected && LOST_CODES.includes(error.code)
        if (isLost) return 'The shell is gone, since the sandbox was rolled back or started again.'
      } finally {
        this.#isConnected = false
      }
      onState('reconnecting')
      if (!(await this.#untilRunning(this.#closing.signal, () => onState('paused')))) return 'The sandbox has ended.'
    }
    return 'The shell was closed.'
  }

  async #follow(onOutput, onState) {
    const [method, request] = this.#hasStarted
      ? ['Connect', { process: this.#process, offset: this.#received }]
      : ['Start', { process: PROCESS, pty: { size: this.#size }, ...this.#process }]
    for await (const { event } of this.#agent.stream(`${SERVICE}/${method}`, request, this.#closing.signal)) {
      if (event?.start) {
        this.#hasStarted = true
        this.#isConnected = true
        onState('connected')
        this.resize(this.#size)
        this.#sendInput()
      } else if (event?.data) {
        const bytes = Uint8Array.from(atob(event.data.pty ?? ''), (letter) => letter.charCodeAt(0))
        this.#received = event.data.offset + (event.data.lost ?? bytes.length)
        await onOutput(bytes)
      } else if (event?.end) {
        this.#hasExited = true
        return event.end
      }
    }
    return null
  }

  /** Says whether the sandbox runs again. This asks the API, since a call to the agent could wake a paused sandbox. */
  async #untilRunning(signal, onPaused) {
    while (!signal?.aborted) {
      await sleep(RETRY_AFTER)
      const sandbox = await summaryOf(this.#sandboxID).catch((error) => (error.status === 401 ? null : {}))
      if (sandbox === null || sandbox.state === 'ended') return false
      if (sandbox.state === 'running' && (await staysRunning(sandbox))) return true
      if (sandbox.state === 'paused') onPaused?.()
    }
    return false
  }

  #call(method, message, options) {
    return this.#agent.call(`${SERVICE}/${method}`, { process: this.#process, ...message }, options)
  }

  write(bytes) {
    this.#unsent = joined(this.#unsent, bytes)
    this.#sendInput()
  }

  /** One request at a time keeps the keys in order. */
  async #sendInput() {
    if (this.#isSending) return
    this.#isSending = true
    while (this.#isConnected && this.#unsent.length > 0) {
      const bytes = this.#unsent.subarray(0, LONGEST_INPUT)
      try {
        await this.#call('SendInput', { input: { pty: btoa(String.fromCharCode(...bytes)) }, offset: this.#sent })
        this.#sent += bytes.length
        this.#unsent = this.#unsent.subarray(bytes.length)
      } catch {
        await sleep(RETRY_AFTER)
      }
    }
    this.#isSending = false
  }

  /** If this fails the connection is cut, and the size is sent again with the next one. */
  resize(size) {
    this.#size = size
    const send = () => this.#isConnected && this.#call('Update', { pty: { size: this.#size } })
    this.#resizing = this.#resizing.then(send).catch(() => {})
  }

  /** Hangs up. In a paused sandbox that waits for its resume, for as long as the page stays open. */
  async close() {
    if (this.#closing.signal.aborted) return
    const wasConnected = this.#isConnected
    this.#closing.abort()
    if (this.#hasExited || !(wasConnected || (await this.#untilRunning()))) return
    // With `keepalive` the request outlives the page. A shell that is gone already needs nothing more.
    await this.#call('SendSignal', { signal: 'SIGNAL_SIGHUP' }, { keepalive: true }).catch(() => {})
  }
}
