// Calls to a running sandbox's agent, which speaks the Connect protocol.

import { get, route, send } from './api.js'

/** A message of a stream has a byte of flags and four of length before it. */
const HEADER = 5

function frame(message) {
  const body = new TextEncoder().encode(JSON.stringify(message))
  const header = new DataView(new ArrayBuffer(HEADER))
  header.setUint32(1, body.length)
  return new Blob([header, body])
}

export function joined(first, second) {
  const bytes = new Uint8Array(first.length + second.length)
  bytes.set(first)
  bytes.set(second, first.length)
  return bytes
}

async function* messages(body) {
  const reader = body.getReader()
  let pending = new Uint8Array()
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    pending = joined(pending, piece.value)
    while (pending.length >= HEADER) {
      const end = HEADER + new DataView(pending.buffer, pending.byteOffset).getUint32(1)
      if (pending.length < end) break
      const message = JSON.parse(new TextDecoder().decode(pending.subarray(HEADER, end)))
      if (message.error) throw Object.assign(new Error(message.error.message), { code: message.error.code })
      yield message
      pending = pending.subarray(end)
    }
  }
}

export async function agentOf({ sandboxID, team }) {
  const { envdAccessToken } = await get(route`/sandboxes/${sandboxID}`, { team })
  const headers = { 'E2b-Sandbox-Id': sandboxID, 'X-Access-Token': envdAccessToken }
  const post = (path, type, options) => send(path, { method: 'POST', headers: { ...headers, 'Content-Type': type }, ...options })
  return {
    async call(path, message, options) {
      return (await post(path, 'application/json', { body: JSON.stringify(message), ...options })).json()
    },
    async *stream(path, message, signal) {
      yield* messages((await post(path, 'application/connect+json', { body: frame(message), signal })).body)
    },
    // The address is the same in every sandbox, so no cache may keep the reply.
    download: (path, signal) => send(`/files?${new URLSearchParams({ path })}`, { method: 'GET', headers, signal, cache: 'no-store' }),
  }
}
