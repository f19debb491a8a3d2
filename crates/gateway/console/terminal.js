// A terminal on a sandbox, drawn by xterm.js.

import { change } from './actions.js'
import { agentOf } from './agent.js'
import { summaryOf } from './api.js'
import { element, show } from './dom.js'
import { load } from './libraries.js'
import { Shell } from './shell.js'
import { button, quiet, repeat, within } from './widgets.js'

const OPTIONS = {
  scrollback: 10_000,
  fontSize: 13,
  fontFamily: 'ui-monospace, "DejaVu Sans Mono", Menlo, Consolas, monospace',
  minimumContrastRatio: 4.5,
  theme: { background: '#0f1318', foreground: '#e2e6ec' },
}
const STATES = {
  connected: 'Connected. The sandbox does not time out while this is open.',
  paused: 'The sandbox is paused. The shell goes on when it is resumed, with what you type meanwhile.',
  reconnecting: 'Reconnecting…',
}
/** A browser lets a hidden tab's timers run once a minute, so the margin is wide. */
const LEAST_SECONDS_LEFT = 240
const EXTENDED_TO_SECONDS = 300

async function holdOffDeadline(id) {
  const sandbox = await summaryOf(id)
  if (sandbox?.state === 'running' && sandbox.secondsLeft < LEAST_SECONDS_LEFT) {
    await change(sandbox, 'refreshes', { duration: EXTENDED_TO_SECONDS })
  }
}

async function openScreen(signal, place) {
  const [{ Terminal }, { FitAddon }] = await Promise.all([load('xterm.js', 'xterm.css'), load('xterm-fit.js')])
  signal.throwIfAborted()
  const screen = new Terminal(OPTIONS)
  const fitter = new FitAddon()
  screen.loadAddon(fitter)
  screen.open(place)
  fitter.fit()
  // Ctrl-V pastes, and Ctrl-C copies while text is selected. The browser does both.
  screen.attachCustomKeyEventHandler(({ ctrlKey, altKey, key }) => {
    return !(ctrlKey && !altKey && (key === 'v' || (key === 'c' && screen.hasSelection())))
  })
  const observer = new ResizeObserver(() => fitter.fit())
  observer.observe(place)
  signal.addEventListener('abort', () => {
    observer.disconnect()
    screen.dispose()
  })
  return screen
}

/** Returns how the shell ended. */
async function runShell(signal, screen, agent, id, onState) {
  const shell = new Shell(agent, id, { cols: screen.cols, rows: screen.rows })
  const running = within(signal)
  running.signal.addEventListener('abort', () => shell.close())
  addEventListener('pagehide', () => running.abort(), { signal: running.signal })
  screen.onData((text) => shell.write(new TextEncoder().encode(text)))
  screen.onBinary((text) => shell.write(Uint8Array.from(text, (letter) => letter.charCodeAt(0))))
  screen.onResize((size) => shell.resize(size))
  repeat(running.signal, 2000, () => holdOffDeadline(id), { whileHidden: true })
  // Waiting until the output is drawn holds back a program that floods the terminal.
  const ending = await shell.run((bytes) => new Promise((resolve) => screen.write(bytes, resolve)), onState)
  running.abort()
  return ending
}

/** `open` starts a shell, unless one runs already. */
export function terminal(signal) {
  const view = element('section', { class: 'card', 'aria-label': 'Terminal', hidden: true })
  let shown = within(signal)
  let liveScreen = null
  const close = () => {
    shown.abort()
    liveScreen = null
    view.hidden = true
  }
  const open = async (sandbox) => {
    if (liveScreen) return liveScreen.focus()
    const agent = await agentOf(sandbox)
    close()
    shown = within(signal)
    const status = quiet('Starting a shell…')
    const place = element('div', { class: 'screen' })
    const bar = element('div', { class: 'heading' }, element('h2', {}, 'Terminal'), status, element('div', { class: 'controls' }, button('Close', close)))
    view.replaceChildren(bar, element('div', { class: 'frame' }, place))
    view.hidden = false
    const screen = await openScreen(shown.signal, place).catch((error) => {
      close()
      throw error
    })
    liveScreen = screen
    screen.focus()
    runShell(shown.signal, screen, agent, sandbox.sandboxID, (state) => show(status, STATES[state])).then((ending) => {
      show(status, ending)
      if (liveScreen === screen) liveScreen = null
    })
  }
  return { view, open }
}
