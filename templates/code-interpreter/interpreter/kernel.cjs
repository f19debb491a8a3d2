// The kernel of JavaScript and, with --typescript, of TypeScript. piped_kernels.py describes what it reads and reports.
//
// V8's inspector runs the cells as it does for a browser's console, which allows `await` at the top level, and lets a
// cell declare again what an earlier one has declared.

const fs = require('node:fs')
const inspector = require('node:inspector')
const Module = require('node:module')
const net = require('node:net')
const path = require('node:path')
const readline = require('node:readline')
const timers = require('node:timers/promises')
const util = require('node:util')
const vm = require('node:vm')

const isTypeScript = process.argv.includes('--typescript')
const reports = fs.openSync(process.env.AENV_KERNEL_REPORTS, 'w')
delete process.env.AENV_KERNEL_REPORTS

const session = new inspector.Session()
session.connect()

// What code that V8 runs for us, in the global scope, needs of this module.
const bridge = {}
Object.defineProperty(globalThis, '__kernel', { value: bridge })

/** Makes cells find packages as a file in the context's directory would. */
function provideModules() {
  const file = path.resolve('cell.js')
  globalThis.require = Module.createRequire(file)
  const importer = new Module(file)
  importer._compile('module.exports = (name, options) => import(name, options)', file)
  bridge.import = importer.exports
}

/** Moves the requests away from standard input, so that a cell that reads it gets none of them. */
function takeRequests() {
  const fd = fs.openSync('/dev/stdin', 'r')
  fs.closeSync(0)
  fs.openSync('/dev/null', 'r')
  return readline.createInterface({ input: new net.Socket({ fd, writable: false }) })
}

function toScript(code) {
  // The compiler is slow to load, so plain JavaScript does without it.
  const needsCompiler = isTypeScript ? code !== '' : /\b(import|export)\b/.test(code)
  return needsCompiler ? require('./compile.cjs')(code, isTypeScript) : code
}

/** The value that the inspector describes as `remote`. */
function valueOf({ objectId, unserializableValue, value }) {
  session.post('Runtime.evaluate', { expression: '__kernel', objectGroup: 'cell' }, (_, { result }) => {
    session.post('Runtime.callFunctionOn', {
      objectId: result.objectId,
      functionDeclaration: 'function (value) { this.value = value }',
      arguments: [{ objectId, unserializableValue, value }],
    })
  })
  return bridge.value
}

/** Settles as the script does. A promise that it ends with, as in `main()`, is waited for. */
function evaluate(script, cell) {
  const expression = `${script}\n//# sourceURL=cell-${cell}`
  return new Promise((resolve, reject) => {
    session.post('Runtime.evaluate', { expression, replMode: true, objectGroup: 'cell' }, (error, reply) => {
      if (error) reject(error)
      else if (reply.exceptionDetails) reject(valueOf(reply.exceptionDetails.exception))
      else resolve(valueOf(reply.result))
    })
  })
}

/** SIGINT stops a script before its first `await`. After that it only ends the wait, as in Node's own REPL. */
function evaluateUntilInterrupted(script, cell) {
  return new Promise((resolve, reject) => {
    bridge.interrupt = () => reject(new Error('the cell was interrupted'))
    bridge.begin = () => {
      report(cell, { type: 'begun' })
      evaluate(script, cell).then(resolve, reject)
    }
    vm.runInThisContext('__kernel.begin()', { breakOnSigint: true })
  })
}

function report(cell, event) {
  fs.writeFileSync(reports, `${JSON.stringify({ cell, ...event })}\n`)
}

/** An object or an array, if JSON can hold it unchanged. */
function plainJson(value) {
  try {
    const copy = JSON.parse(JSON.stringify(value))
    return typeof value === 'object' && util.isDeepStrictEqual(copy, value) ? copy : undefined
  } catch {
    return undefined
  }
}

function result(value) {
  const text = typeof value === 'string' ? value : util.inspect(value)
  return { type: 'result', is_main_result: true, text, json: plainJson(value) }
}

function failure(thrown) {
  if (!(thrown instanceof Error)) return { type: 'error', name: 'Error', value: util.format(thrown), traceback: '' }
  const lines = String(thrown.stack).split('\n')
  const isOurs = (line) => /^\s+at /.test(line) && (line.includes(__dirname) || line.includes('node:inspector'))
  const end = lines.findIndex(isOurs)
  const traceback = lines.slice(0, end < 0 ? undefined : end).join('\n')
  return { type: 'error', name: String(thrown.name), value: String(thrown.message), traceback }
}

async function run({ cell, code, lasting, passing }) {
  // An interrupt that came too late for the last cell must be handled before this one begins.
  await timers.setImmediate()
  Object.assign(process.env, lasting)
  const before = Object.keys(passing).map((name) => [name, process.env[name]])
  Object.assign(process.env, passing)
  try {
    const value = await evaluateUntilInterrupted(toScript(code), cell)
    if (value !== undefined) report(cell, result(value))
  } catch (thrown) {
    report(cell, failure(thrown))
  }
  for (const [name, value] of before) {
    if (value === undefined) delete process.env[name]
    else process.env[name] = value
  }
  session.post('Runtime.releaseObjectGroup', { objectGroup: 'cell' })
  // What the cell has left for the next turn of the event loop, such as an unhandled rejection, is still its output.
  await timers.setImmediate()
  report(cell, { type: 'ended' })
}

provideModules()
// Node would queue what a full pipe does not take, and write it after the cell has ended.
for (const output of [process.stdout, process.stderr]) output._handle.setBlocking(true)
process.on('SIGINT', () => bridge.interrupt?.())
// An error in a callback would end the process, and lose the context's variables.
process.on('uncaughtException', (error) => console.error('Uncaught', error))
takeRequests()
  .on('line', (line) => run(JSON.parse(line)))
  .on('close', () => process.exit())
