// Figures and times as text.

const SIZE_UNITS = ['B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB', 'EiB']
const TIME_UNITS = [['d', 86_400], ['h', 3600], ['min', 60], ['s', 1]]

export const MIB = 2 ** 20
export const GIB = 2 ** 30

export const number = (value, digits = 0) => value.toLocaleString('en', { maximumFractionDigits: digits })
export const sum = (values) => values.reduce((total, value) => total + value, 0)
export const counted = (count, one, many = `${one}s`) => `${number(count)} ${count === 1 ? one : many}`

export function size(bytes) {
  const power = Math.floor(Math.log2(Math.max(bytes, 1)) / 10)
  const value = bytes / 1024 ** power
  return `${number(value, value < 100 ? 2 : 0)} ${SIZE_UNITS[power]}`
}

/** In its two largest units, such as `2 h 59 min`. */
export function duration(seconds) {
  const index = TIME_UNITS.findIndex(([, length]) => seconds >= length)
  if (index < 0) return '0 s'
  const [[name, length], smaller] = TIME_UNITS.slice(index)
  const rest = smaller ? Math.floor((seconds % length) / smaller[1]) : 0
  return `${Math.floor(seconds / length)} ${name}${rest > 0 ? ` ${rest} ${smaller[0]}` : ''}`
}

export function latency(milliseconds) {
  if (milliseconds < 1000) return `${number(milliseconds)} ms`
  return milliseconds < 60_000 ? `${number(milliseconds / 1000, 1)} s` : duration(milliseconds / 1000)
}

export const clock = (moment) => new Date(moment).toLocaleTimeString([], { hourCycle: 'h23' })

/** With its date, unless that is today's. One of another year has only its date. */
export function time(moment) {
  const date = new Date(moment)
  if (date.toDateString() === new Date().toDateString()) return clock(date)
  if (date.getFullYear() !== new Date().getFullYear()) return date.toLocaleDateString([], { dateStyle: 'medium' })
  return date.toLocaleString([], { month: 'short', day: 'numeric', hour: '2-digit', minute: '2-digit', hourCycle: 'h23' })
}

const INTENDED_ENDS = ['sandbox_deleted', 'sandbox_timeout', 'sandbox_expired']
export const isIntended = (code) => INTENDED_ENDS.includes(code)
/** `sandbox_out_of_memory` is `out of memory`. */
export const endName = (code) => code.replace(/^sandbox_/, '').replaceAll('_', ' ')
