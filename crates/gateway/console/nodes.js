// The nodes, and plots of one of them or of all, from when the view was opened.

import { get } from './api.js'
import { button, code, element, repeat, show, size, styled, table } from './page.js'

const INTERVAL = 2000
const POINTS = 150

function plot(title) {
  const [canvas, caption, values] = [element('canvas', { width: 640, height: 180, role: 'img', ariaLabel: title }), element('figcaption'), []]
  const add = (value, most, text) => {
    values.splice(0, values.push(value) - POINTS)
    const [pen, top] = [canvas.getContext('2d'), Math.max(most, ...values) || 1]
    const x = (index) => canvas.width * (1 - (values.length - index) / POINTS)
    pen.reset()
    pen.fillStyle = getComputedStyle(canvas).color
    values.forEach((each, index) => pen.fillRect(x(index), canvas.height, canvas.width / POINTS + 1, -2 - (each / top) * (canvas.height - 2)))
    show(caption, styled('quiet', `${title}: `), text)
  }
  return { view: element('figure', {}, caption, canvas), add }
}

export function nodes(signal) {
  const [list, heading, figures] = [element('div'), element('h2'), element('div', { className: 'plots' })]
  let chosen, plots
  const choose = (node) => {
    chosen = node
    plots = ['Memory in use', 'Overcommit', 'Cache'].map(plot)
    figures.replaceChildren(...plots.map((each) => each.view))
    heading.textContent = `${node?.name ?? 'All nodes'}, for up to five minutes`
  }
  choose()
  repeat(signal, INTERVAL, async () => {
    const [[memory, overcommit, cached], node] = [plots, chosen]
    const [listed, cache] = await Promise.all([get('/nodes'), get(node ? `/cache?node=${encodeURIComponent(node.id)}` : '/cache')])
    const row = (each) => [
      each.name, code(each.id), styled(each.status, each.status), each.hypervisor, each.runningSandboxes,
      `${size(each.availableBytes)} of ${size(each.limitBytes)}`,
      listed.length > 1 && button(each.id === node?.id ? 'Plot all' : 'Plot', () => choose(each.id === chosen?.id ? undefined : each)),
    ]
    show(list, table(['Name', 'ID', 'Status', 'Engine', 'Sandboxes', 'Memory available', ''], listed.map(row), 'No node has joined.'))

    const counted = listed.filter((each) => each.status !== 'lost' && (!node || each.id === node.id))
    const [limit, available, configured] = ['limitBytes', 'availableBytes', 'configuredBytes'].map((name) => counted.reduce((sum, each) => sum + each[name], 0))
    const { used = 0, bound = 0, hits = 0, misses = 0 } = cache
    memory.add(limit - available, limit, `${size(limit - available)} of ${size(limit)}`)
    overcommit.add(configured / (limit || 1), 1, `${(configured / (limit || 1)).toFixed(2)} times`)
    cached.add(used, bound, `${size(used)} of ${size(bound)}${hits + misses ? `, ${Math.round((100 * hits) / (hits + misses))}% hits` : ''}`)
  })
  return [heading, figures, list]
}
