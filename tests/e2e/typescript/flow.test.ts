// The unmodified SDK, told nothing but the server's address and a key.

import assert from 'node:assert/strict'
import { createHash, randomBytes } from 'node:crypto'
import { test } from 'node:test'
import { setTimeout as sleep } from 'node:timers/promises'

import { AuthenticationError, CommandExitError, FileNotFoundError, FileType, Sandbox, Secret, Volume } from 'e2b'

// Without this the SDK would turn to E2B's own service.
assert.ok(process.env.E2B_API_URL, 'run the suite with scripts/test')

const PATIENCE_MS = 180_000

async function scenario(name: string, body: (sandbox: Sandbox) => Promise<void>) {
  await test(name, { timeout: PATIENCE_MS }, async () => {
    const sandbox = await Sandbox.create({ metadata: { scenario: name }, envs: { GREETING: 'hello' } })
    try {
      await body(sandbox)
    } finally {
      await sandbox.kill()
    }
  })
}

async function run(sandbox: Sandbox, command: string) {
  return (await sandbox.commands.run(command)).stdout.trim()
}

async function waitFor(condition: () => boolean | Promise<boolean>) {
  const deadline = Date.now() + PATIENCE_MS
  while (!(await condition())) {
    assert.ok(Date.now() < deadline, `waited in vain for ${condition.toString()}`)
    await sleep(50)
  }
}

function exitedWith(code: number) {
  return (error: unknown) => error instanceof CommandExitError && error.exitCode === code
}

await scenario('commands', async (sandbox) => {
  const result = await sandbox.commands.run('echo $GREETING $(whoami) $PWD; echo warning >&2')
  assert.deepEqual([result.stdout, result.stderr, result.exitCode], ['hello user /home/user\n', 'warning\n', 0])
  await assert.rejects(run(sandbox, 'exit 42'), exitedWith(42))
  const numbers = Array.from({ length: 300_000 }, (_, index) => index + 1).join('\n')
  assert.ok((await run(sandbox, 'seq 300000')) === numbers)
})

await scenario('input and reconnecting', async (sandbox) => {
  const command = await sandbox.commands.run('tr a-z A-Z', { background: true, stdin: true })
  await command.disconnect()
  const again = await sandbox.commands.connect(command.pid)
  await sandbox.commands.sendStdin(command.pid, 'quiet')
  await sandbox.commands.closeStdin(command.pid)
  assert.equal((await again.wait()).stdout, 'QUIET')
})

await scenario('killing a process tree', async (sandbox) => {
  const sleepers = () => run(sandbox, 'pgrep -cx sleep || true')
  const command = await sandbox.commands.run('sleep 7001 & sleep 7002 & wait', { background: true })
  await waitFor(async () => (await sleepers()) === '2')
  assert.ok(await command.kill())
  await assert.rejects(command.wait(), CommandExitError)
  await waitFor(async () => (await sleepers()) === '0')
})

await scenario('files', async (sandbox) => {
  const data = new Uint8Array(randomBytes(3 << 20))
  const written = await sandbox.files.write('new/a b.bin', data.buffer)
  assert.equal(written.path, '/home/user/new/a b.bin')
  assert.equal(await run(sandbox, 'sha256sum <new/*'), `${createHash('sha256').update(data).digest('hex')}  -`)
  await sandbox.files.rename(written.path, 'new/moved')
  assert.equal(Buffer.compare(await sandbox.files.read('new/moved', { format: 'bytes' }), data), 0)
  const listed = (await sandbox.files.list('new')).map((entry) => [entry.name, entry.type, entry.size])
  assert.deepEqual(listed, [['moved', FileType.FILE, data.length]])
  await sandbox.files.remove('new')
  await assert.rejects(sandbox.files.read('new/moved'), FileNotFoundError)
})

await scenario('watching', async (sandbox) => {
  const events: string[] = []
  const watch = await sandbox.files.watchDir('/home/user', (event) => void events.push(`${event.type} ${event.name}`))
  await run(sandbox, 'echo text >note; rm note')
  await waitFor(() => events.includes('remove note'))
  await watch.stop()
  assert.deepEqual([...new Set(events)], ['create note', 'write note', 'remove note'])
})

await scenario('a terminal', async (sandbox) => {
  let screen = ''
  const onData = (data: Uint8Array) => void (screen += Buffer.from(data).toString())
  const terminal = await sandbox.pty.create({ rows: 24, cols: 80, onData })
  const enter = (line: string) => sandbox.pty.sendInput(terminal.pid, Buffer.from(`${line}\n`))
  await enter('stty size')
  await waitFor(() => screen.includes('24 80'))
  await sandbox.pty.resize(terminal.pid, { rows: 50, cols: 132 })
  await enter('stty size; exit 5')
  await assert.rejects(terminal.wait(), exitedWith(5))
  assert.match(screen, /50 132/)
})

await scenario('pausing with a process that remembers', async (sandbox) => {
  const script = 'read secret; touch /tmp/heard; read; echo $secret'
  const command = await sandbox.commands.run(script, { background: true, stdin: true, timeoutMs: 0 })
  await sandbox.commands.sendStdin(command.pid, 'only-in-memory\n')
  await waitFor(() => sandbox.files.exists('/tmp/heard'))
  await command.disconnect()

  assert.ok(await sandbox.pause())
  assert.equal((await sandbox.getInfo()).state, 'paused')
  assert.equal(await sandbox.isRunning(), false)

  const resumed = await Sandbox.connect(sandbox.sandboxId)
  const again = await resumed.commands.connect(command.pid)
  await resumed.commands.sendStdin(command.pid, '\n')
  assert.equal((await again.wait()).stdout, 'only-in-memory\n')
})

await scenario('listing & killing', async (sandbox) => {
  const listed = async () => {
    const page = await Sandbox.list({ query: { metadata: { scenario: 'listing & killing' } } }).nextItems()
    return page.map((info) => info.sandboxId)
  }
  assert.deepEqual(await listed(), [sandbox.sandboxId])
  await assert.rejects(Sandbox.create({ apiKey: `e2b_${'0'.repeat(40)}` }), AuthenticationError)
  await sandbox.kill()
  assert.equal(await sandbox.isRunning(), false)
  assert.deepEqual(await listed(), [])
})

await test('a volume', { timeout: PATIENCE_MS }, async () => {
  const volume = await Volume.create('typescript')
  const sandbox = await Sandbox.create({ volumeMounts: { '/data': volume } })
  await volume.writeFile('/question', new Blob(['6 * ', '7']).stream())
  await run(sandbox, 'echo $(($(</data/question))) >/data/answer')
  await sandbox.kill()

  assert.equal(await volume.readFile('/answer'), '42\n')
  await volume.remove('/question')
  assert.equal(await volume.exists('/question'), false)
  const listed = (await volume.list('/')).map((entry) => [entry.path, entry.size])
  assert.deepEqual(listed, [['/answer', 3]])
  assert.ok(await Volume.destroy(volume.volumeId))
})

await test('a secret', async () => {
  const created = await Secret.create('typescript', 'first')
  const updated = await Secret.update('typescript', 'second')
  assert.deepEqual([created.version, updated.version], [1, 2])
  assert.ok(await Secret.destroy('typescript'))
  assert.equal(await Secret.exists('typescript'), false)
})
