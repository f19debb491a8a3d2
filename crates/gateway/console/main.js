// Signing in and out, and showing the view that the address names.

import { get, session } from './api.js'
import { element, show } from './dom.js'
import { MISSING, areMissing } from './libraries.js'
import { lineage } from './lineage.js'
import { node, nodes } from './nodes.js'
import { overview } from './overview.js'
import { sandbox } from './sandbox.js'
import { sandboxes } from './sandboxes.js'
import { teams } from './teams.js'
import { build, template, templates } from './templates.js'
import { volumes } from './volumes.js'
import { empty, notify, repeat, within } from './widgets.js'

/** Each section's views, by the number of names that follow it. A view takes a signal, those names and the query. */
const VIEWS = new Map(Object.entries({
  overview: [overview],
  sandboxes: [sandboxes, sandbox],
  lineage: [lineage],
  templates: [templates, template, build],
  volumes: [volumes],
  teams: [teams],
  nodes: [nodes, node],
}))

const find = (selector) => document.querySelector(selector)
let signedIn = new AbortController()
let shown = new AbortController()

function readAddress() {
  const [path, query] = (location.hash.slice(1) || 'overview').split('?')
  try {
    return { names: path.split('/').map(decodeURIComponent), query: new URLSearchParams(query) }
  } catch {
    return { names: [] }
  }
}

function navigate() {
  const { names: [section, ...names], query } = readAddress()
  shown.abort()
  shown = within(signedIn.signal)
  notify(null)
  for (const link of document.querySelectorAll('nav a')) link.ariaCurrent = link.hash === `#${section}` ? 'page' : null
  const view = VIEWS.get(section)?.[names.length] ?? (() => [empty('The console has no such page.')])
  find('main').replaceChildren(...view(shown.signal, ...names, query))
  document.title = [names.at(-1) ?? find('nav a[aria-current]')?.textContent, 'aenv'].filter(Boolean).join(' · ')
}

function showSignedIn(isSignedIn) {
  find('#sign-in').hidden = isSignedIn
  find('nav').hidden = !isSignedIn
  find('#account').hidden = !isSignedIn
}

/** This also finds out that the key has been revoked, whatever the view does. */
async function offerTeams() {
  const names = (await get('/teams', { team: '' })).map((team) => team.name)
  if (session.team && !names.includes(session.team)) chooseTeam('')
  const option = (value) => element('option', { value, key: value }, value || 'All teams')
  session.hasTeams = names.length > 1
  show(find('#team'), ['', ...names].map(option))
  find('#team').value = session.team
  find('#team').hidden = !session.hasTeams
}

function chooseTeam(name) {
  session.team = name
  navigate()
}

async function signIn(key) {
  if (!/^[ -~]+$/.test(key)) throw new Error('an API key has only ASCII characters; check what was pasted')
  Object.assign(session, { key, team: '' })
  const { role, team } = await get('/overview')
  Object.assign(session, { role, ownTeam: team })
  await offerTeams()
  signedIn.abort()
  signedIn = new AbortController()
  find('#role').textContent = role === 'admin' ? role : `${team}, ${role}`
  showSignedIn(true)
  repeat(signedIn.signal, 10_000, offerTeams)
  addEventListener('hashchange', navigate, { signal: signedIn.signal })
  navigate()
}

function signOut(error) {
  signedIn.abort()
  session.key = ''
  notify(null)
  for (const place of ['main', '#team', '#role']) find(place).replaceChildren()
  showSignedIn(false)
  document.title = 'aenv'
  find('#refusal').textContent = error?.message ?? ''
  find('#sign-in input').focus()
}

session.onRefusal = signOut
find('#sign-out').onclick = () => signOut(null)
find('#team').onchange = ({ target }) => chooseTeam(target.value)
find('#sign-in').onsubmit = (event) => {
  event.preventDefault()
  const key = find('#sign-in input').value.trim()
  event.target.reset()
  signIn(key).catch(signOut)
}
signOut(null)

if (await areMissing()) {
  Object.assign(find('#incomplete'), { hidden: false, textContent: MISSING })
  find('footer').hidden = true
}
