// Requests to the server that this page came from.

let key = ''

export function useKey(given) {
  key = given.trim()
}

export async function send(path, options) {
  const response = await fetch(`..${path}`, options)
  if (response.ok) return response
  const body = await response.json().catch(() => ({}))
  throw new Error(body.message ?? `the server answered ${response.status}`)
}

function request(method, path, body) {
  return send(path, { method, headers: { 'X-API-Key': key }, body: body && JSON.stringify(body) })
}

export async function call(method, path, body) {
  const response = await request(method, path, body)
  return response.status === 204 ? null : response.json()
}

export const get = (path) => call('GET', path)

/** One page of a list, and the token of the next if there is one. */
export async function page(path, query) {
  const given = Object.entries(query).filter(([, value]) => value)
  const response = await request('GET', `${path}?${new URLSearchParams(given)}`)
  return { items: await response.json(), next: response.headers.get('x-next-token') }
}

/** The first `most` entries of a list, and whether it has more. */
export async function some(path, most) {
  let [items, next] = [[], null]
  do {
    const found = await page(path, { limit: 1000, nextToken: next })
    items = items.concat(found.items)
    next = found.next
  } while (next && items.length < most)
  return { items, hasMore: Boolean(next) }
}
