// Requests to the server that this page came from.

const READ_WITHIN = 30_000

/** `team` is the one that an administrator has chosen, and is empty for all teams. */
export const session = { key: '', role: '', ownTeam: '', team: '', hasTeams: false, onRefusal: () => {} }

export const mayWrite = () => session.role !== 'read-only'
/** Templates, snapshots and volumes are always listed for one team. */
export const actingTeam = () => session.team || session.ownTeam
export const seesAllTeams = () => session.hasTeams && !session.team

/** Makes a path of a template literal, with each value as one segment. */
export const route = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent))

/** An error that it throws has the reply's `status`, and the `code` in its body. */
export async function send(path, options) {
  const attempt = () => fetch(`..${path}`, options)
  // Chromium drops requests whenever its host's addresses change, which they do on a node. A read is safe to repeat.
  const response = await (options.method === 'GET' ? attempt().catch(attempt) : attempt()).catch((cause) => {
    throw new Error('the server does not answer', { cause })
  })
  if (response.ok) return response
  const { message, code } = await response.json().catch(() => ({}))
  throw Object.assign(new Error(message ?? `the server answered ${response.status}`), { status: response.status, code })
}

async function request(method, path, { query = {}, body, team = session.team } = {}) {
  const { key } = session
  if (!key) throw Object.assign(new Error('you are signed out'), { status: 401 })
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value))
  try {
    return await send(search.size > 0 ? `${path}?${search}` : path, {
      method,
      headers: { 'X-API-Key': key, ...(team && { 'aenv-team': team }) },
      body: body && JSON.stringify(body),
      signal: method === 'GET' ? AbortSignal.timeout(READ_WITHIN) : null,
    })
  } catch (error) {
    if (error.status === 401 && key === session.key) session.onRefusal(error)
    throw error
  }
}

export async function call(method, path, options) {
  const response = await request(method, path, options)
  return response.status === 204 ? null : response.json()
}

export const get = (path, options) => call('GET', path, options)

/** A sandbox in any state, and of any team that the key may see. Null if the server does not remember it. */
export async function summaryOf(id) {
  try {
    return await get(route`/sandboxes/${id}/summary`, { team: '' })
  } catch (error) {
    if (error.status === 404) return null
    throw error
  }
}

/** One page of a list, and the token of the next if there is one. */
export async function page(path, options) {
  const response = await request('GET', path, options)
  return { items: await response.json(), next: response.headers.get('x-next-token') }
}

/** The first `most` entries of a list, and whether it has more. */
export async function firstOf(path, most, team) {
  const items = []
  let next = null
  do {
    const found = await page(path, { query: { limit: 1000, nextToken: next }, team })
    items.push(...found.items)
    next = found.next
  } while (next && items.length < most)
  return { items, hasMore: Boolean(next) }
}
