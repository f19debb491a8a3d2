// A running sandbox's files: its directories, the start of a file, and downloads.

import { agentOf, joined } from './agent.js'
import { mayWrite } from './api.js'
import { element, show } from './dom.js'
import { counted, size, time } from './format.js'
import { button, code, empty, quiet, reportingErrors, table } from './widgets.js'

const MOST_ENTRIES = 1000
const LONGEST_PREVIEW = 256 * 1024

const isDirectory = (entry) => entry.type === 'FILE_TYPE_DIRECTORY'

async function readStart(response) {
  const reader = response.body.getReader()
  let bytes = new Uint8Array()
  while (bytes.length <= LONGEST_PREVIEW) {
    const { value, done } = await reader.read()
    if (done) break
    bytes = joined(bytes, value)
  }
  await reader.cancel()
  return bytes
}

function preview(bytes) {
  if (bytes.length === 0) return empty('This file is empty.')
  if (bytes.includes(0)) return empty('This is not a text file.')
  const text = new TextDecoder().decode(bytes.subarray(0, LONGEST_PREVIEW))
  return [element('pre', { class: 'log' }, text), bytes.length > LONGEST_PREVIEW && empty(`Only the first ${size(LONGEST_PREVIEW)} are shown.`)]
}

async function save(response, name) {
  // With a type of its own, a file could be opened as a page of the console's origin.
  const href = URL.createObjectURL(new Blob([await response.blob()], { type: 'application/octet-stream' }))
  element('a', { href, download: name }).click()
  URL.revokeObjectURL(href)
}

function crumbs(path, open) {
  const names = path.split('/').filter(Boolean)
  const crumb = (name, index) => button(name, () => open(`/${names.slice(0, index).join('/')}`), { class: 'link' })
  return element('div', { class: 'crumbs' }, ['/', ...names].map((name, index) => [index > 1 && quiet('/'), crumb(name, index)]))
}

function listing(entries, open) {
  const sorted = entries.toSorted((one, other) => isDirectory(other) - isDirectory(one) || one.name.localeCompare(other.name))
  const name = (entry) => [
    button(isDirectory(entry) ? `${entry.name}/` : entry.name, () => open(entry.path), { class: 'link' }),
    entry.symlinkTarget && quiet(` → ${entry.symlinkTarget}`),
  ]
  const list = table(sorted.slice(0, MOST_ENTRIES), (entry) => entry.path, [
    ['Name', name, 'wraps wide'],
    ['Size', (entry) => !isDirectory(entry) && size(Number(entry.size)), 'number'],
    ['Mode', (entry) => code(entry.permissions)],
    ['Owner', (entry) => entry.owner],
    ['Modified', (entry) => time(entry.modifiedTime)],
  ], 'This directory is empty.')
  return [list, entries.length > MOST_ENTRIES && empty(`${counted(entries.length - MOST_ENTRIES, 'more entry is', 'more entries are')} not shown.`)]
}

export function files(signal, sandbox) {
  if (!mayWrite()) return [empty('A read-only key cannot open the files of a sandbox.')]
  if (sandbox.state !== 'running') return [empty('Only the files of a running sandbox can be opened.')]
  const view = element('div', {})
  const connecting = agentOf(sandbox)
  let latestTurn = 0
  const open = async (wanted) => {
    const turn = ++latestTurn
    const agent = await connecting
    const ask = (method, path) => agent.call(`/filesystem.Filesystem/${method}`, { path }, { signal })
    const { entry } = await ask('Stat', wanted)
    const content = isDirectory(entry)
      ? listing((await ask('ListDir', entry.path)).entries ?? [], open)
      : preview(await readStart(await agent.download(entry.path, signal)))
    const download = button('Download', async () => save(await agent.download(entry.path), entry.name))
    const controls = element('div', { class: 'controls' }, !isDirectory(entry) && download, button('Reload', () => open(entry.path)))
    if (turn === latestTurn) show(view, element('div', { class: 'heading' }, crumbs(entry.path, open), controls), content)
  }
  // The user's home may not exist.
  reportingErrors(() => open('~').catch(() => signal.aborted || open('/')))
  return [view]
}
