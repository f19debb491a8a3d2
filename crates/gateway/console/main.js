// Asks for the key, and then shows the view that the address names.

import { get, useKey } from './api.js'
import { nodes } from './nodes.js'
import { showProblem } from './page.js'
import { sandbox, sandboxes } from './sandboxes.js'
import { build, template, templates } from './templates.js'
import { tree } from './tree.js'

// By the number of names that follow.
const views = new Map(Object.entries({ sandboxes: [sandboxes, sandbox], templates: [templates, template, build], tree: [tree], nodes: [nodes] }))
let leaving = new AbortController()

function navigate() {
  const [section, ...names] = (location.hash.slice(1) || 'sandboxes').split('/').map(decodeURIComponent)
  leaving.abort()
  leaving = new AbortController()
  showProblem(null)
  for (const link of document.querySelectorAll('nav a')) link.ariaCurrent = link.hash === `#${section}` ? 'page' : null
  const view = views.get(section)?.[names.length] ?? sandboxes
  document.querySelector('main').replaceChildren(...view(leaving.signal, ...names))
}

document.querySelector('#login').onsubmit = async (event) => {
  event.preventDefault()
  useKey(event.target.querySelector('input').value)
  try {
    await get('/nodes')
  } catch (error) {
    return showProblem(error)
  }
  event.target.remove()
  document.querySelector('nav').hidden = false
  addEventListener('hashchange', navigate)
  navigate()
}
