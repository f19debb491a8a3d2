// The screen of a VT102 with colours: enough for shells, pagers and editors. It has no scroll-back.

import { styled } from './page.js'

// A control sequence, a title, another escape, or one character.
// eslint-disable-next-line no-control-regex
const TOKEN = /\x1b\[([0-?]*)[ -/]*([@-~])|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|\x1b[ -/]*([0-Z\\^-~])|[^\x1b]/uy
const LONGEST_SEQUENCE = 512
const BLANK = [' ', '']

export class Screen {
  x = 0
  y = 0
  style = ''
  saved = [0, 0]
  pending = ''

  constructor({ cols, rows }, view) {
    Object.assign(this, { cols, rows, view, top: 0, bottom: rows - 1 })
    this.lines = this.blankLines(rows)
  }

  blankLines(count) {
    return Array.from({ length: count }, () => Array(this.cols).fill(BLANK))
  }

  write(text) {
    let [at, input] = [0, this.pending + text]
    while (at < input.length) {
      TOKEN.lastIndex = at
      const token = TOKEN.exec(input)
      if (!token && input.length - at < LONGEST_SEQUENCE) break
      at += token?.[0].length ?? 1
      if (token?.[2]) this.sequence(token[2], token[1])
      else if (token?.[3]) this.escape(token[0].slice(1))
      else if (token && token[0][0] !== '\x1b') this.character(token[0])
    }
    this.pending = input.slice(at)
    this.frame ??= requestAnimationFrame(() => this.draw())
  }

  /** Moves the lines from `from` to the bottom margin up, or with a negative count down. */
  scroll(from, count) {
    const lines = this.lines.slice(from, this.bottom + 1)
    const blank = this.blankLines(Math.min(Math.abs(count), lines.length))
    const moved = count > 0 ? [...lines.slice(count), ...blank] : [...blank, ...lines].slice(0, lines.length)
    this.lines.splice(from, lines.length, ...moved)
  }

  move(x, y) {
    this.x = Math.max(0, Math.min(x, this.cols - 1))
    this.y = Math.max(0, Math.min(y, this.rows - 1))
  }

  feed() {
    if (this.y === this.bottom) this.scroll(this.top, 1)
    else this.y = Math.min(this.y + 1, this.rows - 1)
  }

  character(letter) {
    if (letter === '\r') this.x = 0
    else if (letter === '\n') this.feed()
    else if (letter === '\b') this.move(Math.min(this.x, this.cols - 1) - 1, this.y)
    else if (letter === '\t') this.move((this.x | 7) + 1, this.y)
    else if (letter >= ' ') {
      if (this.x === this.cols) this.escape('E')
      this.lines[this.y].splice(this.x++, this.inserts ? 0 : 1, [letter, this.style])
      this.lines[this.y].length = this.cols
    }
  }

  escape(name) {
    if (name === 'E') this.x = 0
    if (name === 'D' || name === 'E') this.feed()
    else if (name === 'M' && this.y === this.top) this.scroll(this.top, -1)
    else if (name === 'M') this.move(this.x, this.y - 1)
    else if (name === '7') this.saved = [this.x, this.y]
    else if (name === '8') this.move(...this.saved)
  }

  sequence(name, text) {
    if (/^[<-?]/.test(text)) return
    const numbers = text.split(';').map((number) => parseInt(number) || 0)
    const [mode, count, { x, y }, line] = [numbers[0], numbers[0] || 1, this, this.lines[this.y]]
    const eraseLine = () => line.fill(BLANK, mode === 0 ? x : 0, mode === 1 ? x + 1 : this.cols)
    const actions = {
      A: () => this.move(x, y - count),
      B: () => this.move(x, y + count),
      C: () => this.move(x + count, y),
      D: () => this.move(x - count, y),
      G: () => this.move(count - 1, y),
      H: () => this.move((numbers[1] || 1) - 1, count - 1),
      J: () => eraseLine() && this.lines.slice(mode === 0 ? y + 1 : 0, mode === 1 ? y : this.rows).forEach((each) => each.fill(BLANK)),
      K: eraseLine,
      L: () => this.scroll(y, -count),
      M: () => this.scroll(y, count),
      P: () => line.push(...line.splice(x, count).fill(BLANK)),
      h: () => (this.inserts ||= mode === 4),
      l: () => (this.inserts &&= mode !== 4),
      m: () => this.restyle(numbers),
      r: () => {
        this.bottom = Math.min(numbers[1] || this.rows, this.rows) - 1
        this.top = Math.min(count - 1, this.bottom)
        this.move(0, 0)
      },
    }
    actions[name]?.()
  }

  restyle(numbers) {
    const without = (name) => (this.style = this.style.replace(new RegExp(` ${name}\\w*`), ''))
    for (const number of numbers) {
      // What follows these is a colour of their own.
      if (number === 38 || number === 48) return
      if (number === 0) this.style = ''
      else if (number === 1 || number === 22) this.style = without('bold') + (number === 1 ? ' bold' : '')
      else if (number === 7 || number === 27) this.style = without('inverse') + (number === 7 ? ' inverse' : '')
      else if ([3, 9].includes(Math.floor(number / 10))) this.style = `${without('color')} color${number % 10}`
    }
  }

  draw() {
    const runs = []
    this.lines.forEach((line, y) => {
      for (const [x, [letter, own]] of [...line, ['\n', '']].entries()) {
        const style = x === Math.min(this.x, this.cols - 1) && y === this.y ? 'inverse' : own
        if (runs.at(-1)?.[0] === style) runs.at(-1)[1] += letter
        else runs.push([style, letter])
      }
    })
    this.view.replaceChildren(...runs.map((run) => styled(...run)))
    this.frame = undefined
  }
}
