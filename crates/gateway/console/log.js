// A log, with the colours that its escape sequences ask for.

import { element, show } from './dom.js'
import { load } from './libraries.js'
import { styled } from './widgets.js'

const DECORATIONS = ['bold', 'dim', 'italic', 'underline']
/** How near to its end, in pixels, a log still follows new lines. */
const NEAR_END = 8

function coloured(Anser, message) {
  // A progress bar redraws its line after each carriage return.
  const text = message.replace(/^.*\r(?=.)/gm, '')
  if (!Anser || !text.includes('\x1b')) return text
  return Anser.ansiToJson(text, { remove_empty: true }).map(({ content, fg, decorations }) => {
    const names = [fg && 'coloured', ...decorations.filter((name) => DECORATIONS.includes(name))]
    return element('span', { class: names.filter(Boolean).join(' '), style: fg && `--colour: rgb(${fg})` }, content)
  })
}

/** A line has a `prefix`, a `level` and a `message`. */
export function logView() {
  const view = element('div', { class: 'log', role: 'log', tabindex: 0 })
  const library = load('anser.js').then((module) => module.default, () => null)
  const changing = (change) => async (lines) => {
    const Anser = await library
    const row = ({ prefix, level, message }) => element('div', { class: level }, styled('prefix', `${prefix} `), coloured(Anser, message))
    const isAtEnd = view.scrollTop + view.clientHeight >= view.scrollHeight - NEAR_END
    change(lines.map(row))
    if (isAtEnd) view.scrollTop = view.scrollHeight
  }
  return { view, setLines: changing((rows) => show(view, rows)), addLines: changing((rows) => view.append(...rows)) }
}
