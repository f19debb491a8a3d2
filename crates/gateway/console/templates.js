// Templates, their builds, and a build's log as it grows.

import { get, page, route } from './api.js'
import { element, show } from './dom.js'
import { MIB, clock, counted, number, size, time } from './format.js'
import { logView } from './log.js'
import { badge, card, clipped, code, heading, link, ofTeam, pager, quiet, repeat, styled, table } from './widgets.js'

const LOG_PAGE = 1000

const buildLink = (name, id) => link(['templates', name, id], code(id))
const tagList = (tags) => styled('labels', tags.map((tag) => clipped(tag, 'label')))

function templateList(items) {
  return table(items, (template) => template.templateID, [
    ['Name', ({ names: [name] }) => link(['templates', name], clipped(name))],
    ['Tags', (template) => tagList(template.tags)],
    ['Size', (template) => `${counted(template.cpuCount, 'CPU')}, ${size(template.memoryMB * MIB)}`],
    ['Image', (template) => template.imageRef && clipped(template.imageRef.split('@')[0])],
    ['Starts', (template) => number(template.spawnCount), 'number'],
    ['Updated', (template) => time(template.updatedAt)],
  ], 'There are no templates. Make one with “aenv pull”.')
}

function buildList(building, failed) {
  const builds = [
    ...building.map(({ names: [name], buildID }) => ({ name, buildID, status: 'building' })),
    ...failed.map((build) => ({ ...build, status: 'error' })),
  ]
  return builds.length > 0 && card('Running and failed builds', table(builds, (build) => build.buildID, [
    ['Template', ({ name }) => link(['templates', name], clipped(name))],
    ['Status', (build) => badge(build.status)],
    ['Log', ({ name, buildID }) => buildLink(name, buildID)],
    ['Reason', (build) => build.reason && clipped(build.reason.split('\n')[0])],
    ['Failed', (build) => build.finishedAt && time(build.finishedAt)],
  ]))
}

export function templates(signal) {
  const list = card(null)
  const builds = element('div', { class: 'builds' })
  const pages = pager(() => refresh())
  const refresh = repeat(signal, 3000, async () => {
    const query = { limit: 50, nextToken: pages.token() }
    const [building, failed, { items, next }] = await Promise.all([get('/builds'), get('/builds-failed'), page('/v2/templates', { query })])
    show(builds, buildList(building, failed))
    show(list, templateList(items))
    pages.update(next)
  })
  return [heading('Templates', ofTeam()), builds, list, pages.view]
}

export function template(signal, name) {
  const list = card(null)
  const pages = pager(() => refresh())
  const refresh = repeat(signal, 3000, async () => {
    const { items, next } = await page(route`/templates/${name}/builds`, { query: { limit: 50, nextToken: pages.token() } })
    show(list, table(items, (build) => build.buildID, [
      ['Build', (build) => buildLink(name, build.buildID)],
      ['Status', (build) => badge(build.status)],
      ['Tags', (build) => tagList(build.tags)],
      ['Began', (build) => time(build.createdAt)],
    ], 'It has no builds.'))
    pages.update(next)
  })
  return [heading(name, ofTeam()), list, pages.view]
}

export function build(signal, name, id) {
  const header = element('div', {})
  const { view, addLines } = logView()
  let logsOffset = 0
  let isOver = false
  const refresh = repeat(signal, 1000, async () => {
    if (isOver) return
    const { status, reason, logEntries } = await get(route`/templates/${name}/builds/${id}/status`, { query: { logsOffset, limit: LOG_PAGE } })
    await addLines(logEntries.map(({ timestamp, level, message }) => ({ prefix: clock(timestamp), level, message })))
    logsOffset += logEntries.length
    const hasMore = logEntries.length === LOG_PAGE
    isOver = !hasMore && ['ready', 'error'].includes(status)
    const cause = reason && element('p', { class: 'cause bad' }, reason.message.split('\n')[0])
    show(header, heading(link(['templates', name], name), badge(status), quiet('build ', code(id))), cause)
    if (hasMore) refresh()
  })
  return [header, view]
}
