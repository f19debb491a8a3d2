// Templates, their builds, and a build's log as it grows.

import { get, page } from './api.js'
import { code, element, link, pager, repeat, show, styled, table, time } from './page.js'

const route = (name) => `/templates/${encodeURIComponent(name)}`
const buildLink = (name, id) => link(['templates', name, id], code(id))

export function templates(signal) {
  const [list, pages] = [element('div'), pager(() => refresh())]
  const refresh = repeat(signal, 2000, async () => {
    const [building, { items, next }] = await Promise.all([get('/builds'), page('/v2/templates', { limit: 50, nextToken: pages.token() })])
    const row = ({ names: [name], tags, cpuCount, memoryMB, imageRef, updatedAt }) => [
      link(['templates', name], name), tags.join(' '), cpuCount, `${memoryMB} MiB`, imageRef?.split('@')[0], time(updatedAt),
    ]
    show(
      list,
      building.length > 0 && table(['Building', 'Log'], building.map(({ names: [name], buildID }) => [name, buildLink(name, buildID)])),
      table(['Name', 'Tags', 'CPUs', 'Memory', 'Image', 'Updated'], items.map(row), 'There are none yet. `aenv pull` makes one.'),
    )
    pages.update(next)
  })
  return [list, pages.view]
}

export function template(signal, name) {
  const list = element('div')
  repeat(signal, 2000, async () => {
    const row = ({ buildID, status, tags, createdAt }) => [buildLink(name, buildID), styled(status, status), tags.join(' '), time(createdAt)]
    show(list, table(['Build', 'Status', 'Tags', 'Began'], (await get(`${route(name)}/builds`)).map(row), 'It has no builds.'))
  })
  return [element('h2', {}, name), list]
}

export function build(signal, name, id) {
  const [heading, log] = [element('h2'), element('pre', { className: 'log' })]
  let [offset, isOver] = [0, false]
  repeat(signal, 500, async () => {
    if (isOver) return
    const { status, logEntries } = await get(`${route(name)}/builds/${encodeURIComponent(id)}/status?logsOffset=${offset}&limit=1000`)
    const isAtEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 4
    log.append(...logEntries.map((entry) => styled(entry.level, `${entry.message}\n`)))
    if (isAtEnd) log.scrollTop = log.scrollHeight
    offset += logEntries.length
    isOver = logEntries.length === 0 && ['ready', 'error'].includes(status)
    show(heading, `${name}: `, styled(status, status))
  })
  return [heading, log]
}
